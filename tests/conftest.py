import gc

pytest_plugins = ["tests.support.postgres"]


def pytest_collection_finish():
    """A full collection of all that the suite imports stops every thread for 0.4 s, the fake servers' too."""
    gc.collect()
    gc.freeze()

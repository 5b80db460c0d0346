import pytest

from tests.support.server import Server


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def server(request, tmp_path_factory):
    """One process for a module's tests, with the `folder` in which its agents leave notes."""
    folder = tmp_path_factory.mktemp("e2e")
    on_sqlite = request.param == "sqlite"
    store = f"sqlite:///{folder}/store.db" if on_sqlite else request.getfixturevalue("postgres").create_database()
    with Server("tests.e2e.app:agents", store, env={"E2E_FOLDER": str(folder)}) as server:
        server.folder = folder
        yield server

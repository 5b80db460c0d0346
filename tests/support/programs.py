"""Programs that some tests need. A missing one skips the test, and fails it in CI."""

import os

import pytest


def missing(program, how_to_install):
    message = f"needs {program}: {how_to_install}"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)

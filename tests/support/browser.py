"""Real Chromium, driven by Playwright."""

import shutil

import pytest

from tests.support.programs import missing

NAMES = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture
def page():
    """A page in a new browser. An exception that its scripts do not catch fails the test."""
    from playwright.sync_api import expect, sync_playwright

    program = next(filter(None, map(shutil.which, NAMES)), None)
    if program is None:
        missing("Chromium", "apt install chromium, or put google-chrome on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        with playwright.chromium.launch(executable_path=program, args=flags) as browser:
            page, errors = browser.new_page(viewport={"width": 900, "height": 600}), []
            page.on("pageerror", lambda error: errors.append(error.stack))
            yield page
    assert not errors

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "put chromium on PATH, or its path in $CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a file offline. Any other request or console message fails."""
    contexts, violations = [], []

    def open_page(path, width=1280, **options):
        viewport, clipboard = {"width": width, "height": 800}, ["clipboard-read", "clipboard-write"]
        context = browser.new_context(
            offline=True, viewport=viewport, permissions=clipboard, **options
        )
        contexts.append(context)
        page = context.new_page()
        allowed_prefixes = ("data:", path.as_uri())
        page.on(
            "request",
            lambda request: request.url.startswith(allowed_prefixes) or violations.append(request),
        )
        page.on("console", lambda message: violations.append(message.text))
        page.on("pageerror", lambda error: violations.append(error))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert violations == []

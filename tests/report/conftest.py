import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


# Per module, since Playwright's event loop would get in the way of later tests' own.
@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    found = os.environ.get("SINKLENS_CHROMIUM") or next(
        filter(None, map(shutil.which, names)), None
    )
    if not found:
        pytest.skip("Chromium is not on PATH: install it, or set SINKLENS_CHROMIUM to its path.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def open_page(browser):
    """Opens a file offline, and fails the test on any request, script error or injected script."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    page, problems = context.new_page(), []

    def open_file(path):
        def check(request):
            if request.url != path.as_uri() and not request.url.startswith(("blob:", "data:")):
                problems.append(request.url)

        page.on("request", check)
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(path.as_uri())
        return page

    yield open_file
    injected = [frame.evaluate("window.injected") for frame in page.frames]
    context.close()
    assert not problems and not any(injected)

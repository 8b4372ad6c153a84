"""The largest report of `make analyses` in Chromium: its size, and how soon it draws."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.measuring import Figure, seconds

# The page tells, since a question put to it would wait until the next figure is drawn too.
ANNOUNCE_DRAWING = """new MutationObserver(() => console.log("drawn"))
  .observe(document, { subtree: true, attributeFilter: ["data-drawn"] })"""


def run() -> Iterator[Figure]:
    reports = list(Path("results").glob("*/report.html"))
    browser_path = os.environ.get("SINKLENS_CHROMIUM") or shutil.which("chromium")
    if not reports or not browser_path:
        print("Report: skipped. It needs Chromium, and the results of `make analyses`.")
        return
    report = max(reports, key=lambda path: path.stat().st_size)
    yield Figure("Report, MB", report.stat().st_size / 1e6, str(report), at_most=20)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page(offline=True)
        page.add_init_script(ANNOUNCE_DRAWING)

        def first_figure() -> None:
            with page.expect_console_message(lambda message: message.text == "drawn"):
                page.goto(report.resolve().as_uri(), wait_until="commit")

        def head_page() -> None:
            page.evaluate("location.hash = 'layer=1&head=2'")
            page.wait_for_selector("#head[data-shown] canvas")

        yield Figure("First figure, seconds", seconds(first_figure), "from opening", at_most=3)
        page.wait_for_load_state("networkidle")
        yield Figure("Head page, seconds", seconds(head_page), "from choosing it", at_most=3)

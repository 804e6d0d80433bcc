import shutil

import numpy as np
import pytest

from tandemfit import SharedRidge
from tandemfit.report import write_report

# Without these, Chromium itself reaches for the network as it starts.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture
def tab():
    playwright = pytest.importorskip(
        "playwright.sync_api", reason="playwright is not installed (the 'browser' extra)"
    )
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("there is no chromium on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=FLAGS)
        yield browser.new_page(offline=True)
        browser.close()


def test_the_page_works_offline_at_desktop_and_phone_widths(tab, make_rows, tmp_path):
    labels = [MARKUP, "W" * 60, *(f"store {number}" for number in range(28))]
    rows = make_rows(labels).rename(columns={"sales": "W" * 60})
    # One task has 100 rows and the others 12, which text would sort the wrong way round.
    rows = rows.iloc[np.r_[np.arange(len(rows)), np.resize(np.arange(24, 36), 88)]]
    model, path = SharedRidge(task="store").fit(rows, "W" * 60), tmp_path / "report.html"
    write_report(model, path, data=rows, notes=["W" * 200])

    problems, requests = [], []
    for event in "console", "pageerror", "dialog":
        tab.on(event, lambda problem: problems.append(problem))
    tab.on("request", lambda request: requests.append(request.url))
    tab.goto(path.as_uri())
    table = tab.locator("#tasks")

    def column(number):
        return table.locator(f"tbody td:nth-child({number})").all_text_contents()

    def press(name):
        table.get_by_role("button", name=name).click()

    press("Rows")
    assert column(2)[:2] == ["100", "12"]
    worst_first = [label[:45] for label in model.tasks_[np.argsort(-model.risk_.test)]]
    press("Error")
    assert [label[:45] for label in column(1)] == worst_first[:12]
    press("Next page")
    assert [label[:45] for label in column(1)] == worst_first[12:24]
    press("Error")
    assert [label[:45] for label in column(1)] == worst_first[::-1][:12]
    table.get_by_role("searchbox").fill("<IMG")
    assert column(1) == [MARKUP]
    table.get_by_role("searchbox").fill("")

    for width in 1280, 360:
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        hidden = "[...document.querySelectorAll('.scroll')].map(e => e.scrollWidth - e.clientWidth)"
        assert width > 1000 or not any(tab.evaluate(hidden))
    assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]

"""Sort, filter and expand the rows of an interactive table."""

import csv

import numpy as np
import pytest
from playwright.sync_api import expect

from tbp_verify.core.formatting import format_percent
from tbp_verify.rendering.document import Column, Command, Document, InteractiveTable
from tbp_verify.rendering.output import open_output_directory

ROWS = range(10_000)
MARKUP = "</script><i>=1"
ERRORS = [
    None if n % 7 == 0 else e
    for n, e in enumerate(np.random.default_rng(0).exponential(size=len(ROWS)))
]
KINDS = [("sparse", "periodic", MARKUP)[n % 3] for n in ROWS]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    columns = [
        Column("case", [f"case-{n}" for n in ROWS]),
        Column("error", ERRORS, format_percent),
        Column("input", KINDS),
        Column("steps", [n % 64 for n in ROWS], is_detail=True),
    ]
    table = InteractiveTable(
        "cases", "Cases.", columns, [Command("echo", f"case {n}") for n in ROWS]
    )
    with open_output_directory(tmp_path_factory.mktemp("out"), "report", ["cases"]) as output:
        return output.write_page(Document("title", "headline", [table], []), {}, {})


def get_visible_rows(page):
    cells = page.locator("tbody > tr:first-child > td:first-child").all_inner_texts()
    return [int(cell.removeprefix("case-")) for cell in cells]


def test_column_sorts_by_value_with_missing_last(open_page, path):
    page = open_page(path)
    ordered = sorted((n for n in ROWS if ERRORS[n] is not None), key=ERRORS.__getitem__)
    for expected in (ordered, ordered[::-1]):
        page.get_by_role("button", name="error").click()
        assert get_visible_rows(page) == expected[:20]
    page.get_by_role("button", name="Next").click()
    assert get_visible_rows(page) == ordered[::-1][20:40]
    page.locator("th").first.click()
    assert get_visible_rows(page) == list(ROWS[:20])


def test_filters_and_search_combine(open_page, path):
    page = open_page(path)
    page.get_by_text("Filter by column").click()
    page.get_by_label("error from").fill("150")
    page.get_by_label("steps to").fill("9")
    page.get_by_label("input", exact=True).select_option(MARKUP)
    matching = [n for n in ROWS if (ERRORS[n] or 0) >= 1.5 and n % 64 <= 9 and KINDS[n] == MARKUP]
    assert get_visible_rows(page) == matching[:20]
    assert f"the {len(matching)} that match" in page.get_by_role("status").inner_text()
    assert page.locator("i").count() == 0
    page.get_by_role("searchbox").fill("CASE-2 script")
    assert get_visible_rows(page) == [n for n in matching if str(n).startswith("2")][:20]
    page.get_by_role("searchbox").fill("no such thing")
    assert page.get_by_role("status").inner_text() == "No row matches."
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("status")).to_have_text("Rows 1 to 20 of 10,000.")


def test_row_expands_to_details_and_command(open_page, path):
    page = open_page(path, 390)
    page.get_by_role("searchbox").fill("case-9999")
    page.get_by_role("button", name="case-9999").press("Enter")
    assert page.locator("dl").inner_text().split() == ["steps", str(9999 % 64)]
    page.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "echo 'case 9999'"
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_dom_holds_only_current_page(open_page, path):
    assert open_page(path).locator("*").count() < 300


def test_first_page_and_csv_work_without_scripts(open_page, path):
    page = open_page(path, java_script_enabled=False)
    assert get_visible_rows(page) == list(ROWS[:20])
    assert page.locator("button:visible, input:visible").count() == 0
    page.get_by_text("Details").nth(5).click()
    assert page.locator("code:visible").all_inner_texts() == ["echo 'case 5'"]
    with page.expect_download() as download:
        page.get_by_text("Download all rows").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [row["input"] for row in rows] == KINDS
    assert float(rows[-1]["error"]) == pytest.approx(ERRORS[-1], rel=1e-11)


def test_content_security_policy_blocks_injected_script(browser, path):
    injected_path = path.with_name("injected.html")
    script = "<script>document.title = 'injected'</script></body>"
    injected_path.write_text(path.read_text(encoding="utf-8").replace("</body>", script), "utf-8")
    page = browser.new_page(offline=True)
    page.goto(injected_path.as_uri())
    assert page.title() == "title"

"""Render every kind of page in a browser, at desktop and phone widths."""

import csv
import io
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from commands import COMMAND, OWN_SUITE, RUNS, prepare_run, run_command
from matplotlib.image import imread

from tbp_verify import audit, measurement, reporting, testing

JOBS = {"audit": audit, "measure": measurement, "pytest": testing, "report": reporting}
PHONE_WIDTH = 390
MIN_FONT_SIZE = 11  # pixels

# The height in pixels of the smallest text in the page and in its figures, and any text that
# runs over the edge of its panel.
MEASURE_TEXT_JS = """() => {
    const sizes = [], clipped = [];
    for (const element of document.querySelectorAll("body *"))
        if (element.checkVisibility() && element.textContent.trim())
            sizes.push(parseFloat(getComputedStyle(element).fontSize));
    for (const image of document.images) {
        const bytes = Uint8Array.from(atob(image.src.split(",")[1]), (c) => c.charCodeAt(0));
        const source = new TextDecoder().decode(bytes);
        const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
        const scale = image.width / svg.viewBox.baseVal.width;
        document.body.append(svg);
        const panel = svg.getBoundingClientRect();
        for (const text of svg.querySelectorAll("text")) {
            sizes.push(scale * parseFloat(getComputedStyle(text).fontSize));
            const box = text.getBoundingClientRect();
            const over = [panel.left - box.left, box.right - panel.right,
                          panel.top - box.top, box.bottom - panel.bottom];
            if (Math.max(...over) > 2) clipped.push(text.textContent);
        }
        svg.remove();
    }
    return [Math.min(...sizes), clipped];
}"""

# What the reader sees of a table after scrolling it as far as it goes.
MEASURE_TABLE_JS = """scroller => {
    scroller.scrollLeft = scroller.scrollWidth;
    const view = scroller.getBoundingClientRect();
    const first = scroller.querySelector("th").getBoundingClientRect();
    const hint = scroller.querySelector(".more-columns").getBoundingClientRect();
    return {
        hidesColumns: scroller.scrollLeft > 1,
        showsHint: hint.width > 200 && hint.left >= view.left - 1 && hint.right <= view.right + 1,
        firstColumnInView: Math.abs(first.left - view.left) < 1,
        remainingWidth: (view.right - first.right) / view.width,
    };
}"""


@pytest.fixture(scope="module", params=[*RUNS, "pytest"])
def generated_page(request, tmp_path_factory):
    """Return a command's name, its working directory and the path of its page."""
    directory = tmp_path_factory.mktemp("work")
    if request.param == "pytest":
        (directory / "test_mine.py").write_text(OWN_SUITE)
        plugin = ["-p", "tbp_verify.testing.plugin", "-p", "no:tbp_verify"]
        command = [sys.executable, "-m", "pytest", *plugin, "--tbp-report=suite"]
        subprocess.run(command, cwd=directory, check=True)
        return "pytest", directory, directory / "suite" / "report.html"
    arguments, path = prepare_run(directory, request.param)
    process = run_command(*arguments, cwd=directory)
    assert process.returncode == 0, process.stderr
    return arguments[0], directory, path


def capture_brightness(target):
    return imread(io.BytesIO(target.screenshot()))[..., :3].mean(axis=-1)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_figures_follow_color_scheme(open_page, generated_page, scheme):
    page = open_page(generated_page[2], color_scheme=scheme, java_script_enabled=False)
    assert page.locator("i").count() == 0  # users' names hold this tag
    background = np.median(capture_brightness(page))
    assert (background < 0.2) == (scheme == "dark")
    images = page.locator("img").all()
    assert images
    for image in map(capture_brightness, images):
        assert np.median(image[1]) == pytest.approx(background, abs=0.02)
        assert np.mean(abs(image - background) > 0.3) > 0.003


@pytest.mark.parametrize("width", [PHONE_WIDTH, 700, 820, 1280])
def test_text_is_legible_and_does_not_overflow(open_page, generated_page, width):
    page = open_page(
        generated_page[2], width, bypass_csp=True
    )  # to measure the figures' text in place
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    smallest, clipped = page.evaluate(MEASURE_TEXT_JS)
    assert smallest >= MIN_FONT_SIZE
    assert clipped == []


@pytest.mark.parametrize("scripts", [True, False])
def test_narrow_table_keeps_first_column_and_shows_scroll_hint(open_page, generated_page, scripts):
    page = open_page(generated_page[2], PHONE_WIDTH, java_script_enabled=scripts)
    tables = [table.evaluate(MEASURE_TABLE_JS) for table in page.locator(".scroll").all()]
    assert len(tables) == page.locator("table").count() > 0
    for table in tables:
        assert table["showsHint"] == table["hidesColumns"]
        assert table["firstColumnInView"]
        assert table["remainingWidth"] > 0.5


def test_downloads_match_files_in_output_directory(open_page, generated_page):
    command, _, path = generated_page
    page, downloaded = open_page(path, java_script_enabled=False), set()
    for figure in page.locator("figure").all():
        assert figure.locator("a").all_inner_texts() == ["SVG", "CSV"]
    for link in page.locator("a[download]").all():
        with page.expect_download() as download:
            link.click()
        name, content = Path(download.value.suggested_filename), download.value.path().read_bytes()
        downloaded.add(file := f"{path.stem}-{name}")
        assert name.stem in JOBS[command].FIGURE_NAMES
        assert content == (path.parent / "figures" / file).read_bytes()
        assert f"(figures/{file})" in path.with_suffix(".md").read_text(encoding="utf-8")
        if name.suffix == ".svg":
            assert ElementTree.fromstring(content).findall(".//{*}text")
        else:
            assert list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
        page.wait_for_timeout(120)  # Chromium drops downloads past ten in a second
    assert downloaded == {file.name for file in (path.parent / "figures").iterdir()}


def test_copied_commands_run_in_working_directory(open_page, generated_page):
    command, directory, path = generated_page
    page, copied = open_page(path), []
    for table in page.locator(".interactive-table").all():
        for toggle in table.locator("[aria-expanded]").all()[:2]:
            toggle.click()
    for button in page.get_by_role("button", name="Copy").element_handles():
        button.click()
        copied.append(page.evaluate("navigator.clipboard.readText()"))
    assert copied == page.locator(".command code").all_text_contents()
    assert copied or command != "report"
    search_path = os.pathsep.join([str(Path(COMMAND).parent), os.environ["PATH"]])
    for line in dict.fromkeys(copied):
        options = {"cwd": directory, "env": os.environ | {"PATH": search_path}, "text": True}
        process = subprocess.run(["bash", "-c", line], capture_output=True, **options)
        assert process.returncode == 0, f"{line}\n{process.stdout}{process.stderr}"

"""A figure's CSV holds the plotted data, and a user's text is escaped in every format."""

import csv
import io
import os
import re
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

from tbp_verify.rendering import formats, plots
from tbp_verify.rendering.document import (
    Bullets,
    Code,
    Column,
    Command,
    Document,
    InteractiveTable,
    Lines,
    Paragraph,
    Table,
)

NAMES = ["=1+1", "$\\frac$ <i>&", "</script>```", "@数\n\x1b", "_private"]


def read_csv_rows(block):
    text = formats.render_attachments(Document("", "", [block], []))[f"{block.name}.csv"]
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def find_svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def test_csv_holds_data_of_each_plot_function():
    def draw(panels):
        lines, bars, cells = panels
        plots.plot_band(lines, [1, 2], [0.1, None], [0.2, None], [0.4, None], label="tbp")
        plots.plot_horizontal_line(lines, 0.05, label="tolerance")
        lines.set(title="curve", xlabel="length", ylabel="error")
        plots.set_log_x(lines, [1, 2])
        plots.set_percent_format(lines.yaxis)
        plots.plot_histogram(bars, [0.5, 1.5, 1.7], [0, 1, 2])
        plots.plot_line(bars, [5], [6], label="dot")
        plots.plot_heatmap(cells, [[1, 2], [3, None]], ["in", "out"], ["-3", "x"], str)

    figure = plots.render_figure("f", "", draw, columns=3)
    curve = {"panel": "curve", "x axis": "length", "y axis": "error"}
    assert [{column: v for column, v in row.items() if v} for row in read_csv_rows(figure)] == [
        curve | {"series": "tbp", "x": "1", "y": "0.2", "y from": "0.1", "y to": "0.4"},
        curve | {"series": "tbp", "x": "2"},
        curve | {"series": "tolerance", "y": "0.05"},
        {"x from": "0", "x to": "1", "y": "1"},
        {"x from": "1", "x to": "2", "y": "2"},
        {"series": "dot", "x": "5", "y": "6"},
        {"x": "-3", "y": "in", "value": "1"},
        {"x": "x", "y": "in", "value": "2"},
        {"x": "-3", "y": "out", "value": "3"},
        {"x": "x", "y": "out"},
    ]
    assert "20%" in find_svg_texts(figure.panels[0].svg)
    assert find_svg_texts(figure.svg) == [
        text for p in figure.panels for text in find_svg_texts(p.svg)
    ]
    assert plots.render_figure("f", "", draw, columns=3).svg == figure.svg


def test_csv_holds_numbers_at_labeled_ticks():
    def draw(panels):
        plots.plot_line(panels[0], [0, 1], [1, 1e-4])
        panels[0].set(yscale="log", yticks=[1e-4, 1])

    assert [float(row["y"]) for row in read_csv_rows(plots.render_figure("f", "", draw))] == [
        1,
        1e-4,
    ]


def test_shared_axis_is_labeled_in_each_panel():
    def draw(panels):
        for axes in panels:
            axes.plot([0, 1], [1e-9, 1])
        plots.set_log_y(panels[0])
        panels[0].set_ylabel("norm")

    for panel in plots.render_figure("f", "", draw, columns=2, sharey=True).panels:
        assert {"norm", "10⁻⁸", "1"} <= set(find_svg_texts(panel.svg))


def test_names_are_escaped_in_svg_and_csv():
    def draw(panels):
        plots.plot_heatmap(panels[0], -np.arange(5.0)[:, None], NAMES, ["a"], str)
        for name in NAMES:
            plots.plot_line(panels[1], [0], [0], label=name)
        panels[1].legend()

    figure = plots.render_figure("f", "", draw, columns=2)
    for panel in figure.panels:
        assert {*NAMES[:3], "@数", "\\x1b", NAMES[4]} <= set(find_svg_texts(panel.svg))
    escaped = ["'=1+1", *NAMES[1:3], "'@数\\n\\x1b", NAMES[4]]
    rows = read_csv_rows(figure)
    assert [row["y"] for row in rows[:5]] == [row["series"] for row in rows[5:]] == escaped
    assert rows[1]["value"] == "-1"  # a negative number is not escaped as a formula


def test_long_labels_are_shortened_in_svg_only():
    names = [f"{'encoder.layers.' * 20}{n}" for n in range(2)]

    def draw(panels):
        plots.plot_heatmap(panels[0], [[1], [2]], names, ["a"], str)
        panels[0].set(title=names[0], xlabel=names[0], ylabel=names[0])

    figure = plots.render_figure("f", "", draw)  # matplotlib warns if it does not fit
    assert sum(text.endswith("layers.1") for text in find_svg_texts(figure.svg)) == 1
    assert [row["y"] for row in read_csv_rows(figure)] == names


def test_names_are_escaped_in_html_and_markdown():
    columns = [Column(NAMES[1], NAMES), Column(NAMES[2], NAMES, is_detail=True)]
    table = InteractiveTable("rows", NAMES[1], columns, [Command("echo", name) for name in NAMES])
    blocks = [
        Bullets(Paragraph(*NAMES, *map(Code, NAMES))),
        Table(NAMES, [NAMES]),
        Lines(*NAMES),
        Command(*NAMES),
        table,
    ]
    page = Document(NAMES[1], NAMES[1], blocks, [])
    html, markdown = (
        formats.render_html(page, "generator"),
        formats.render_markdown(page, "generator", ""),
    )
    assert "<i>" not in html
    assert html.count("</script>") == 2  # ours: the table's data, and the page's script
    outside_code = re.sub(r"(?ms)^````\w+\n.*?^````$|(?<!\\)`[^`\n]*`", "", markdown)
    assert not re.search(r"(?<!\\)(<i>|\$|`)", outside_code)
    assert "\x1b" not in html + markdown + page.format_summary()
    assert read_csv_rows(table)[0] == {NAMES[1]: "'=1+1", NAMES[2]: "'=1+1", "command": "echo =1+1"}


@pytest.mark.skipif(os.name == "nt", reason="needs bash")
def test_command_quoting_round_trips_through_bash():
    arguments = [*NAMES, "two words", "it's", "$HOME", "*", ""]
    echoed = subprocess.check_output(["bash", "-c", str(Command("printf", "%s\\0", *arguments))])
    assert os.fsdecode(echoed).split("\0")[:-1] == arguments

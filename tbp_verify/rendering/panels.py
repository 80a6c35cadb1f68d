"""Lay out a figure's panels, each on its own canvas, and render them as SVG."""

import io
import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryLocator
from matplotlib.figure import Figure as Canvas
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.legend import Legend
from matplotlib.ticker import AutoLocator, FixedLocator, LogFormatter, LogLocator, NullLocator

from tbp_verify.core.formatting import escape_unprintable
from tbp_verify.rendering.document import Panel

_MAX_PANEL_WIDTH = 3.7  # inches; on a phone, its 9-point text is then 12 pixels high
_PAGE_WIDTH = 8.4  # inches
_POINTS_PER_INCH = 72
_CHARACTERS_PER_INCH = 14
_SVG_NAMESPACE = "http://www.w3.org/2000/svg"
_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_DEFAULT_LABEL = re.compile(r"_(child|container)\d+|_nolegend_?")  # matplotlib assigns these
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class _PanelAxes(Axes):
    """Axes whose legend includes a label that starts with an underscore, as a user's name may."""

    def legend(self, *args: Any, **options: Any) -> Legend:
        artists: list[Any] = [*self.get_children(), *self.containers]
        for artist in artists:
            label = str(artist.get_label())
            if label.startswith("_") and not _DEFAULT_LABEL.fullmatch(label):
                artist.set_label(f" {label}")
        return super().legend(*args, **options)


def create_panels(rows: int, columns: int, height: float, sharey: bool) -> list[Axes]:
    """Return empty panels in row-major order, each on its own canvas."""
    size = (min(_MAX_PANEL_WIDTH, _PAGE_WIDTH / columns), height)
    panels: list[Axes] = []
    for _ in range(rows * columns):
        canvas = Canvas(size, dpi=_POINTS_PER_INCH)
        shared_axes = panels[0] if sharey and panels else None
        panels.append(canvas.add_subplot(axes_class=_PanelAxes, sharey=shared_axes))
    return panels


def share_labels(panels: Sequence[Axes]) -> None:
    """Copy the label of a shared y axis to each panel, because a panel may be viewed alone."""
    for axes in panels:
        siblings = axes.get_shared_y_axes().get_siblings(axes)
        axes.yaxis.label.set_text(axes.get_ylabel() or max(map(Axes.get_ylabel, siblings)))


def render_panels(panels: Sequence[Axes], columns: int) -> list[Panel]:
    """Render each panel as SVG, with its text wrapped and the axes of each row aligned."""
    canvases = [axes.figure.figure for axes in panels]
    titles = [axes.get_title("left") for axes in panels]
    for axes, canvas in zip(panels, canvases, strict=True):
        width, height = canvas.get_size_inches()
        _configure_ticks(axes.xaxis, round(1.7 * width))
        _configure_ticks(axes.yaxis, round(2.2 * height))
        _fit_text(axes, width, height)
        TightLayoutEngine(pad=0.6).execute(canvas)
    for start in range(0, len(canvases), columns):
        row = canvases[start : start + columns]
        bottom = max(canvas.subplotpars.bottom for canvas in row)
        top = min(canvas.subplotpars.top for canvas in row)
        for canvas in row:
            canvas.subplots_adjust(bottom=bottom, top=top)
    size = canvases[0].get_size_inches() * _POINTS_PER_INCH
    return [
        Panel(_render_svg(canvas, salt=str(index)), title, *size)
        for index, (canvas, title) in enumerate(zip(canvases, titles, strict=True))
    ]


def _configure_ticks(axis: Axis, max_ticks: int) -> None:
    """Use plain-text tick labels, and a tick count that is independent of the margins."""
    locator, (low, high) = axis.get_major_locator(), sorted(axis.get_view_interval())
    if isinstance(locator, AutoLocator):
        locator.set_params(nbins=max_ticks)
    elif isinstance(locator, LogLocator) and high < 100 * low:
        locator.set_params(subs=(1, 2, 5), numticks=9)
    elif isinstance(locator, LogLocator):
        locator.set_params(numticks=max_ticks + 1)
    if isinstance(axis.get_major_formatter(), LogFormatter):  # its labels are mathtext
        axis.set_major_formatter(lambda value, _: _format_log_tick(value))
    axis.set_minor_locator(NullLocator())


def _format_log_tick(value: float) -> str:
    if value == 0 or 1e-3 <= abs(value) <= 1e4:
        return f"{value:,g}".replace("-", "−")
    digit, exponent = f"{value:.0e}".split("e")
    return f"{digit}×10".removeprefix("1×") + str(int(exponent)).translate(_SUPERSCRIPTS)


def _fit_text(axes: Axes, width: float, height: float) -> None:
    """Wrap the title, the labels and the legend to the panel's size, which is in inches."""
    if axes.axison:
        _wrap_tick_labels(axes.yaxis, 0.42 * width)
        longest = max((len(label.get_text()) for label in axes.get_yticklabels()), default=0)
        width -= 0.3 + min(longest / _CHARACTERS_PER_INCH, 0.42 * width)
        _wrap_tick_labels(axes.xaxis, max(width / max(len(axes.get_xticks()), 1), 0.9))
    axes.set_title(_wrap_text(axes.get_title("left"), 0.88 * width, 3))  # bold letters are wider
    axes.xaxis.label.set_text(_wrap_text(axes.get_xlabel(), width, 3))
    axes.yaxis.label.set_text(_wrap_text(axes.get_ylabel(), height - 0.4, 2))
    if legend := axes.get_legend():
        for text in legend.get_texts():
            text.set_text(_wrap_text(text.get_text(), width - 0.4, 2))


def _wrap_tick_labels(axis: Axis, inches: float) -> None:
    if isinstance(axis.get_major_locator(), FixedLocator | StrCategoryLocator):
        ticks = list(axis.get_majorticklocs())
        labels = dict(zip(ticks, axis.get_major_formatter().format_ticks(ticks), strict=True))
        axis.set_major_formatter(lambda tick, _: _wrap_text(labels.get(tick, ""), inches, 2))


def _wrap_text(text: str, inches: float, max_lines: int) -> str:
    width = max(int(inches * _CHARACTERS_PER_INCH), 8)
    lines = [
        line
        for part in text.strip().split("\n")
        for line in textwrap.wrap(escape_unprintable(part), width)
    ]
    if len(lines) > max_lines:  # keep the end, where similar names differ
        lines[max_lines - 1 :] = ["…" + escape_unprintable(text.replace("\n", " "))[1 - width :]]
    return "\n".join(lines)


def _render_svg(canvas: Canvas, salt: str) -> str:
    """Return compact SVG. `salt` makes its IDs reproducible, and unique among the panels."""
    buffer = io.StringIO()
    matplotlib.rcParams["svg.hashsalt"] = salt
    canvas.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    root = ElementTree.fromstring(
        _INVALID_XML_CHARACTER.sub(lambda match: escape_unprintable(match[0]), buffer.getvalue())
    )
    for node in root.iter():
        node.tag, node.tail = node.tag.removeprefix(f"{{{_SVG_NAMESPACE}}}"), None
        if node.tag != "text":
            node.text = node.text and node.text.strip()
        if node.tag == "g":
            node.attrib.pop("id", None)
        if link := node.attrib.pop("{http://www.w3.org/1999/xlink}href", None):
            node.set("href", link)
        if path := node.get("d"):  # round coordinates down to 0.01 pt, which is invisible
            node.set("d", re.sub(r"(?<=\.\d\d)\d+|\s+(?=[A-Za-z]|$)", "", path))
    root.set("xmlns", _SVG_NAMESPACE)
    return ElementTree.tostring(root, encoding="unicode")


def combine_panels(panels: Sequence[Panel], columns: int) -> str:
    """Return one SVG with the panels in a grid."""
    width, height = panels[0].width, panels[0].height
    total_width = width * min(columns, len(panels))
    total_height = height * math.ceil(len(panels) / columns)
    parts = [
        f'<svg xmlns="{_SVG_NAMESPACE}" width="{total_width:g}pt" height="{total_height:g}pt" '
        f'viewBox="0 0 {total_width:g} {total_height:g}">'
        '<rect width="100%" height="100%" fill="#fff"/>'
    ]
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        position = f'x="{column * width:g}" y="{row * height:g}"'
        content = panel.svg.partition(">")[2]
        parts.append(f'<svg {position} width="{width:g}" height="{height:g}">{content}')
    return "\n".join([*parts, "</svg>\n"])

"""The shared plot style, and plotting functions that record their data for the figure's CSV."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import matplotlib.style
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from tbp_verify.rendering import panels
from tbp_verify.rendering.document import Figure

# From the Okabe-Ito palette, which readers with color blindness can distinguish.
FULL_COLOR = "#1d2329"  # the full gradient
RULE_COLOR = "#d55e00"  # the rule that the page is about, and the paths that it keeps
DROPPED_COLOR = "#e69f00"  # what a rule loses
WINDOW_COLOR = "#0072b2"
CHUNK_COLOR = "#009e73"
OTHER_RULE_COLOR = "#cc79a7"
GUIDE_COLOR = "#7d8790"  # a tolerance, a criterion or chance
GROUP_COLORS = ("#999933", "#5e3c99", "#56b4e9", "#8c510a")  # groups that are not rules
ERROR_COLORMAP = "Oranges"
SIGNED_COLORMAP = "PuOr_r"  # orange above zero, as for an error

_STYLE: dict[Any, Any] = {
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": f"cycler(color={list(GROUP_COLORS)})".replace("#", ""),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titley": 1,  # automatic title placement would measure every tick label again
    "font.family": ["DejaVu Sans", "sans-serif"],
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "legend.edgecolor": "none",
    "lines.linewidth": 1.5,
    "lines.markersize": 3.5,
    "savefig.format": "svg",  # so that text is measured as it will be drawn
    "svg.fonttype": "none",
    "text.parse_math": False,  # a user's name may hold dollar signs
}
_CSV_COLUMNS = (
    *("panel", "series", "x axis", "x", "x from", "x to"),
    *("y axis", "y", "y from", "y to", "value"),
)
_RECORDED_ROWS: WeakKeyDictionary[Axes, list[dict[str, Any]]] = WeakKeyDictionary()


def render_figure(
    name: str,
    caption: str,
    draw: Callable[[Sequence[Axes]], object],
    *,
    rows: int = 1,
    columns: int = 1,
    height: float = 2.6,
    sharey: bool = False,
    csv_rows: Sequence[dict[str, Any]] | None = None,
) -> Figure:
    """Render a grid of panels as SVG, with its data as CSV rows.

    Args:
        name: The figure's part of its file names.
        caption: The text below the figure.
        draw: Fills the panels, which it receives in row-major order. A phone shows one panel at a
            time, so each needs its own title.
        rows: The number of rows of panels.
        columns: The number of columns of panels, at most 4.
        height: The height of a panel, in inches.
        sharey: Whether the panels share the y axis.
        csv_rows: The rows of the CSV. The default is the data that `draw` passed to this module's
            `plot_*` functions, so pass it if `draw` plots data with methods of `Axes`.

    Returns:
        The figure, without the panels that `draw` made invisible.
    """
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser renders the text, and has fonts for the glyphs that matplotlib lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        all_axes = panels.create_panels(rows, columns, height, sharey)
        draw(all_axes)
        visible_axes = [axes for axes in all_axes if axes.get_visible()]
        panels.share_labels(visible_axes)
        csv_rows = _collect_csv_rows(visible_axes) if csv_rows is None else csv_rows
        images = panels.render_panels(visible_axes, columns)
    return Figure(name, caption, images, columns, panels.combine_panels(images, columns), csv_rows)


def _record_data(axes: Axes, style: dict[str, Any], columns: dict[str, Any]) -> None:
    """Store equally long `columns` as CSV rows of the series that `style` labels."""
    values = (np.asarray(column).tolist() for column in columns.values())
    _RECORDED_ROWS.setdefault(axes, []).extend(
        dict(zip(columns, row, strict=True), series=style.get("label") or "")
        for row in zip(*values, strict=True)
    )


def _collect_csv_rows(all_axes: Sequence[Axes]) -> list[dict[str, Any]]:
    """Return the recorded rows with their panel's labels, omitting empty columns."""
    rows = [
        {"panel": axes.get_title("left"), "x axis": axes.get_xlabel(), "y axis": axes.get_ylabel()}
        | row
        for axes in all_axes
        for row in _RECORDED_ROWS.get(axes, ())
    ]
    columns = [column for column in _CSV_COLUMNS if any(row.get(column, "") != "" for row in rows)]
    return [{column: row.get(column) for column in columns} for row in rows]


def to_float_array(values: Any) -> Any:
    """Convert `values` to floats. None becomes NaN, which leaves a gap in a line."""
    return np.array(values, dtype=float)


def make_color_ramp(count: int) -> list[Any]:
    """Return `count` colors from light to dark, for the ordered values of one setting."""
    return list(colormaps["Purples"](np.linspace(0.45, 1, count)))


def plot_line(axes: Axes, x: Sequence[float], y: Any, **style: Any) -> None:
    """Plot a line, with a gap at each None or NaN in `y`."""
    axes.plot(x, y := to_float_array(y), **style)
    _record_data(axes, style, {"x": x, "y": y})


def plot_horizontal_line(axes: Axes, y: float, **style: Any) -> None:
    """Plot a line across the panel, such as a tolerance."""
    axes.axhline(y, **style)
    _record_data(axes, style, {"y": [y]})


def plot_band(
    axes: Axes, x: Sequence[float], low: Any, middle: Any, high: Any, **style: Any
) -> None:
    """Plot the line `middle`, and shade the area between `low` and `high`."""
    low, middle, high = map(to_float_array, (low, middle, high))
    (line,) = axes.plot(x, middle, **style)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.18, lw=0)
    _record_data(axes, style, {"x": x, "y": middle, "y from": low, "y to": high})


def plot_quartiles(
    axes: Axes, x: Sequence[float], points: Sequence[Any], metric: str, **style: Any
) -> None:
    """Plot the attribute `metric` of each point, a triple of quartiles, as a band."""
    quartiles = (getattr(point, metric) for point in points)
    plot_band(axes, x, *zip(*quartiles, strict=True), marker="o", **style)


def plot_histogram(axes: Axes, values: Any, bins: Any, **style: Any) -> None:
    """Plot the number of `values` in each bin."""
    counts, edges = np.histogram(values, bins)
    style = {"fill": True, "alpha": 0.6} | style
    axes.stairs(counts, edges, **style)
    _record_data(axes, style, {"x from": edges[:-1], "x to": edges[1:], "y": counts})


def plot_heatmap(
    axes: Axes,
    values: Any,
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    formatter: Callable[[float], str],
    **style: Any,
) -> None:
    """Plot a grid of colored cells, each labeled with its value. The first row is at the top."""
    grid = to_float_array(values)
    mesh = axes.pcolormesh(grid, edgecolor="white", linewidth=0.5, **style)
    alignment = {"ha": "center", "va": "center", "in_layout": False}
    for (row, column), value in np.ndenumerate(grid):
        if not np.isnan(value):
            text_color = "white" if sum(mesh.to_rgba(value)[:3]) < 1.5 else "black"
            axes.text(column + 0.5, row + 0.5, formatter(value), alignment, color=text_color)
    axes.set_xticks(np.arange(len(column_labels)) + 0.5, column_labels)
    axes.set_yticks(np.arange(len(row_labels)) + 0.5, row_labels)
    axes.yaxis.set_inverted(True)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    x, y = np.meshgrid(column_labels, row_labels)
    _record_data(axes, style, {"x": x.ravel(), "y": y.ravel(), "value": grid.ravel()})


def set_percent_format(axis: Axis) -> None:
    """Label fractions as percentages. Call it after setting the axis's scale and ticks."""
    axis.set_major_formatter(lambda value, _: f"{100 * value + 0:,.6g}%".replace("-", "−"))


def set_log_y(axes: Axes) -> None:
    """Make the y axis logarithmic, if any plotted value is positive. Zeros leave gaps."""
    if axes.dataLim.y1 > 0:
        axes.set_yscale("log", nonpositive="mask")


def set_log_x(axes: Axes, ticks: Sequence[float]) -> None:
    """Make the x axis logarithmic, with the given `ticks`."""
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])

"""Colors and plotting functions shared by the figures of both audit pages."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes

from tbp_verify.audit.plan import CHUNK_RULE, WINDOW_RULE
from tbp_verify.audit.upper_layer import UPPER_CUT
from tbp_verify.audit.verdicts import TOLERANCE, Spread
from tbp_verify.core.formatting import format_percent
from tbp_verify.rendering import plots

RULE_COLORS = {
    "full": plots.FULL_COLOR,
    "tbp": plots.RULE_COLOR,
    WINDOW_RULE: plots.WINDOW_COLOR,
    CHUNK_RULE: plots.CHUNK_COLOR,
    UPPER_CUT: plots.OTHER_RULE_COLOR,
}


def plot_spreads(axes: Axes, x: Sequence[float], spreads: Sequence[Spread], **style: Any) -> None:
    """Plot the medians as a line, with the interquartile range shaded."""
    quartiles = ((spread.low, spread.median, spread.high) for spread in spreads)
    plots.plot_band(axes, x, *zip(*quartiles, strict=True), **style)


def plot_reference_line(axes: Axes, y: float, label: str, linestyle: str = ":") -> None:
    """Plot a threshold or a baseline as a horizontal line."""
    plots.plot_horizontal_line(axes, y, color=plots.GUIDE_COLOR, ls=linestyle, lw=1, label=label)


def plot_tolerance(axes: Axes) -> None:
    """Plot the claims' shared `TOLERANCE` as a horizontal line."""
    plot_reference_line(axes, TOLERANCE, f"{format_percent(TOLERANCE)} (a little)")

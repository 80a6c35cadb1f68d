"""The section that decomposes the gradient difference by link and by lag."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tbp_verify.comparison.messages import capitalize_first
from tbp_verify.core.formatting import format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Block, Code, Figure, Paragraph, Table
from tbp_verify.reporting.page.context import (
    PageContext,
    format_median_error,
    format_regime,
    format_steps,
)
from tbp_verify.reporting.results.causes import RegimeCauses

_MAX_PLOTTED_LINKS = 12
_LAG_STYLES: dict[str, dict[str, Any]] = {
    "full": {"color": plots.FULL_COLOR, "lw": 3},
    "kept": {"color": plots.RULE_COLOR},
    "dropped": {"color": plots.DROPPED_COLOR, "ls": "--"},
}


def build_causes_section(context: PageContext) -> list[Block]:
    """Build the decompositions that the rule supports."""
    return [*_build_attribution(context), *_build_lag_decomposition(context)]


def _build_attribution(context: PageContext) -> list[Block]:
    regimes = {name: regime for name, regime in context.causes.regimes.items() if regime.blame}
    if not regimes:
        return []
    first = next(iter(regimes.values()))
    header = ["link", *(f"share, {name}" for name in regimes)]
    shares_by_regime = [regime.link_shares for regime in regimes.values()]
    rows = {
        link: [Code(link), *(format_percent(shares.get(link, 0)) for shares in shares_by_regime)]
        for link in first.link_shares
    }
    note = ""
    if context.causes.restoring:
        note = " The other columns give the median error that is left if that link is restored."
        header += [f"error if restored, {name}" for name in regimes]
        for link, row in rows.items():
            restored = (regime.restored.get(link) for regime in regimes.values())
            row += [format_median_error(summary) if summary else "–" for summary in restored]
    row_description = (
        "each state that passes from one step to the next"
        if context.is_factory_model
        else "each link between steps; gate.state is where that gate reads that state, and a "
        "state's name alone is where each unit carries it on"
    )
    for link in context.description.mixing:
        row_description += f"; {link} is {context.describe_link(link)}"
    return [
        Paragraph(
            "The missing gradient is the full gradient less the rule's. It splits exactly among "
            "the places where the gradient is stopped. The table has a row for "
            f"{row_description}. Shares are means over {first.blame_cases:,} cases, and a negative "
            f"one offsets the others.{note}"
        ),
        Table(header, list(rows.values())),
        _plot_attribution(regimes, list(rows)[:_MAX_PLOTTED_LINKS]),
    ]


def _plot_attribution(regimes: Mapping[str, RegimeCauses], links: list[str]) -> Figure:
    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, (name, regime) in zip(panels, regimes.items(), strict=True):
            labels = [link for link in links if link in regime.blame]
            shares = np.array([regime.blame[link] for link in labels])
            limit = np.abs(shares).max()
            color_scale = {"cmap": plots.SIGNED_COLORMAP, "vmin": -limit, "vmax": limit}
            steps = range(1, shares.shape[1] + 1)
            mesh = axes.pcolormesh(steps, range(len(labels)), shares, **color_scale)
            axes.set_yticks(range(len(labels)), labels)
            axes.invert_yaxis()
            axes.set(title=name, xlabel="step whose gradient is stopped")
            plots.set_percent_format(axes.figure.colorbar(mesh, aspect=10, pad=0.03).ax.yaxis)

    caption = "The mean share of the missing gradient, by link and by step."
    csv_rows = [
        {"setting": name, "link": link, "step": step, "share": share}
        for name, regime in regimes.items()
        for link, shares in regime.blame.items()
        for step, share in enumerate(shares, 1)
    ]
    height = 1.1 + 0.18 * len(links)
    return plots.render_figure(
        "blame", caption, draw_panels, columns=len(regimes), height=height, csv_rows=csv_rows
    )


def _build_lag_decomposition(context: PageContext) -> list[Block]:
    regimes = {name: regime for name, regime in context.causes.regimes.items() if regime.lags}
    if not regimes:
        return []

    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, (name, regime) in zip(panels, regimes.items(), strict=True):
            for part, style in _LAG_STYLES.items():
                lower, median, upper = regime.lags[part]
                plots.plot_band(axes, range(len(median)), lower, median, upper, label=part, **style)
            plots.set_log_y(axes)
            axes.set(title=name, xlabel="lag, in steps", ylabel="share of the gradient's length")
            axes.set_ylim(bottom=max(axes.get_ylim()[0], 1e-6))
            plots.set_percent_format(axes.yaxis)
        panels[0].legend()

    case_count = next(iter(regimes.values())).lag_cases
    caption = f"The gradient by lag: medians of {case_count:,} cases, with the quartiles shaded."
    return [
        Paragraph(
            "The gradient splits by lag: the number of steps from a weight's use to the loss "
            "that it affects.",
            *(_describe_crossover(name, regime.crossover_lag) for name, regime in regimes.items()),
        ),
        plots.render_figure("lags", caption, draw_panels, columns=len(regimes), height=2.4),
    ]


def _describe_crossover(regime: str, lag: int | None) -> str:
    opening = f" {capitalize_first(format_regime(regime))} the dropped part is"
    if lag is None:
        return f"{opening} larger than the kept part at no lag in the figure."
    return f"{opening} first larger than the kept part at a lag of {format_steps(lag)}."

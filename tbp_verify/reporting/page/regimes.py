"""The sections on the error in each regime: in total, and by gate and block."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from tbp_verify.comparison.messages import capitalize_first, describe_excluded_cases, format_cosine
from tbp_verify.comparison.summaries import Summary, rank_by_median_error
from tbp_verify.core.formatting import format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import (
    Block,
    Bullets,
    Column,
    Figure,
    InteractiveTable,
    Paragraph,
    Table,
)
from tbp_verify.reporting.page.context import (
    PageContext,
    format_gate,
    format_median_error,
    format_regime,
)
from tbp_verify.reporting.results import BASE_REGIME
from tbp_verify.reporting.results.cases import DivergenceColumns
from tbp_verify.reporting.results.sweeps import RegimeResults, SweepResults

_MIN_PLOTTED_ERROR, _MAX_PLOTTED_ERROR = 1e-4, 1e2
_SOURCE_LABELS = {
    "recurrent": "the recurrent weights",
    "input": "the input weights",
    "bias": "the biases",
}


def build_overview_section(context: PageContext) -> list[Block]:
    """Build the table and the histograms of the divergence in each regime."""
    explanation = Paragraph(
        "Beside the median error and cosine, the table gives the range that holds the middle half "
        "of the errors; the length of the rule's gradient as a share of the full one's; the share "
        "of the weights whose gradient has the same sign in both; and the number of cases that "
        "point uphill."
    )
    return [explanation, *build_regime_overview("overview", context.sweep_results)]


def build_regime_overview(figure_name: str, results: SweepResults) -> list[Block]:
    """Build the summary table and the histograms of the regimes in `results`."""
    groups = {name: regime.each for name, regime in results.regimes.items()}
    return [
        build_summary_table("setting", results.regime_summaries),
        plot_distributions(figure_name, "The same cases, one by one.", groups, plots.GROUP_COLORS),
    ]


def build_summary_table(key_header: str, summaries: Mapping[str, Summary]) -> Table:
    """Build a table with one row per summary, whose first column has the title `key_header`."""
    header = ["cases", "error", "middle half", "cosine", "length", "same sign", "uphill"]
    rows = [
        [
            name,
            f"{summary.cases:,}",
            format_median_error(summary),
            f"{format_percent(summary.error.lower)} to {format_percent(summary.error.upper)}",
            format_cosine(summary.cosine.median),
            format_percent(summary.norm_ratio.median),
            format_percent(summary.sign_agreement.median),
            f"{summary.uphill:,}",
        ]
        for name, summary in summaries.items()
    ]
    return Table([key_header, *header], rows)


def plot_distributions(
    name: str, caption: str, groups: Mapping[str, DivergenceColumns], colors: Sequence[str]
) -> Figure:
    """Plot histograms of each group's errors and cosines. The outer bins include outliers."""
    errors = {
        label: [*group.get_defined_values("error").values()] for label, group in groups.items()
    }
    all_errors = np.concatenate([[0.1, 2.0], *errors.values()])  # the axis spans at least these
    clipped = np.clip(all_errors, _MIN_PLOTTED_ERROR, _MAX_PLOTTED_ERROR)
    error_bins = np.geomspace(clipped.min() / 1.05, clipped.max() * 1.05, 37)
    cosine_bins = np.linspace(-1, 1, 41)

    def draw_panels(panels: Sequence[Axes]) -> None:
        error_axes, cosine_axes = panels
        for (label, group), color in zip(groups.items(), colors, strict=False):
            group_errors = np.clip(errors[label], _MIN_PLOTTED_ERROR, _MAX_PLOTTED_ERROR)
            cosines = list(group.get_defined_values("cosine").values())
            plots.plot_histogram(error_axes, group_errors, error_bins, label=label, color=color)
            plots.plot_histogram(cosine_axes, cosines, cosine_bins, label=label, color=color)
        error_axes.set(title="Error", xscale="log", xlabel="error", ylabel="cases")
        plots.set_percent_format(error_axes.xaxis)
        cosine_axes.set(title="Cosine", xlabel="cosine with the full gradient", ylabel="cases")
        cosine_axes.set(xlim=(-1, 1), xticks=[-1, -0.5, 0, 0.5, 1])
        cosine_axes.axvspan(-1, 0, color=plots.GUIDE_COLOR, alpha=0.1, lw=0)
        cosine_axes.annotate("uphill", (0.25, 0.4), xycoords="axes fraction", ha="center")
        if len(groups) > 1:
            cosine_axes.legend(loc="upper left")

    if count := np.count_nonzero(all_errors < clipped):
        limit = format_percent(_MIN_PLOTTED_ERROR)
        caption += f" The first bar of the errors includes {count:,} below {limit}."
    if count := np.count_nonzero(all_errors > clipped):
        limit = format_percent(_MAX_PLOTTED_ERROR)
        caption += f" The last bar of the errors includes {count:,} above {limit}."
    return plots.render_figure(name, caption, draw_panels, columns=2, height=2.2)


def build_block_section(context: PageContext) -> list[Block]:
    """Build the breakdown of the error by gate, or by block if the gates are unknown."""
    regimes = context.sweep_results.regimes
    summaries = [*regime.by_block.values() for regime in regimes.values()]
    excluded = describe_excluded_cases(summaries, "gradients of single blocks")
    openings = {
        name: f"{capitalize_first(format_regime(name))} the median error" for name in regimes
    }
    if context.is_factory_model:
        sentences = (
            f"{openings[name]} {format_range_by_block(regime)}. "
            for name, regime in regimes.items()
        )
        return [Paragraph(*sentences, excluded), _build_block_table(regimes)]
    items = (
        Paragraph(
            f"{openings[name]} {format_range_by_gate(regime)}. It {format_range_by_source(regime)}."
        )
        for name, regime in regimes.items()
    )
    readout_note = _format_readout_note(context)
    return [Bullets(*items), _plot_block_errors(regimes), Paragraph(readout_note, excluded)]


def format_range_by_block(regime: RegimeResults) -> str:
    """Name the blocks with the largest and the smallest median error."""
    return _format_error_range(regime.by_block, str, "every block")


def format_range_by_gate(regime: RegimeResults) -> str:
    """Name the gates with the largest and the smallest median error."""
    return _format_error_range(regime.by_gate, format_gate, "every gate")


def format_range_by_source(regime: RegimeResults) -> str:
    """Name the kinds of weight with the largest and the smallest median error."""
    return _format_error_range(regime.by_source, _SOURCE_LABELS.__getitem__, "every kind of weight")


def _format_error_range(
    groups: Mapping[str, Summary], format_name: Callable[[str], str], all_label: str
) -> str:
    ranking = [
        (format_name(name), format_percent(error)) for name, error in rank_by_median_error(groups)
    ]
    if not ranking:
        return f"is undefined in {all_label}"
    (worst, max_error), (best, min_error) = ranking[0], ranking[-1]
    if max_error == min_error:
        return f"is {max_error} in {worst if len(ranking) == 1 else all_label}"
    return f"is largest in {worst} ({max_error}) and smallest in {best} ({min_error})"


def _format_readout_note(context: PageContext) -> str:
    readout = context.sweep_results.regimes[BASE_REGIME].readout
    if readout is None:
        return "The readout is fixed."
    if context.exceeds_rounding(readout):
        return (
            "The readout's weights are counted apart, and their median error is "
            f"{format_median_error(readout)}. Truncating through time would leave their gradient "
            "exact, so the rule does more."
        )
    is_custom = context.results.own_rule
    exactness = "exact in the median case" if is_custom else "always exact under this rule"
    return f"The readout's weights are counted apart. Their gradient is {exactness}."


def _build_block_table(regimes: Mapping[str, RegimeResults]) -> InteractiveTable:
    base_summaries = regimes[BASE_REGIME].by_block
    blocks = list(dict(rank_by_median_error(base_summaries)) | base_summaries)
    columns = [Column("block", blocks)]
    for name, regime in regimes.items():
        for metric, formatter in (("error", format_percent), ("cosine", format_cosine)):
            medians = [getattr(regime.by_block[block], metric).median for block in blocks]
            columns.append(Column(f"{metric}, {name}", medians, formatter))
    caption = "The medians of each block of parameters, relative to that block's full gradient."
    return InteractiveTable("blocks", caption, columns)


def _plot_block_errors(regimes: Mapping[str, RegimeResults]) -> Figure:
    gates = list(regimes[BASE_REGIME].by_gate)
    sources = list(dict.fromkeys(name.partition(".")[2] for name in regimes[BASE_REGIME].by_block))

    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, (name, regime) in zip(panels, regimes.items(), strict=True):
            errors = {block: summary.error.median for block, summary in regime.by_block.items()}
            grid = [
                [*(errors.get(f"{gate}.{source}") for source in sources), summary.error.median]
                for gate, summary in regime.by_gate.items()
            ]
            plot_error_heatmap(axes, grid, gates, [*sources, "all"])
            axes.set(title=name, xlabel="what the weights read", ylabel="gate")

    caption = "The median error of each block of weights, relative to that block's full gradient."
    height = 1 + 0.25 * len(gates)
    return plots.render_figure("blocks", caption, draw_panels, columns=len(regimes), height=height)


def plot_error_heatmap(
    axes: Axes, errors: list[list[float | None]], row_labels: list[str], column_labels: list[str]
) -> None:
    """Plot a grid of errors on the color scale that all of the report's heatmaps share."""
    color_scale = {"cmap": plots.ERROR_COLORMAP, "vmin": 0, "vmax": 1.2}
    plots.plot_heatmap(axes, errors, row_labels, column_labels, _format_cell, **color_scale)


def _format_cell(error: float) -> str:
    """Format `error` as a percentage of at most five characters."""
    if len(text := format_percent(error)) <= 5:
        return text
    return "<0.1%" if error < 1 else ">999%"

"""The section on how the error depends on each swept recipe field."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from operator import itemgetter

from matplotlib.axes import Axes

from tbp_verify.comparison.messages import capitalize_first, describe_excluded_cases, format_cosine
from tbp_verify.core.formatting import format_list
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Block, Bullets, Figure, Paragraph
from tbp_verify.reporting.page.context import FIELD_LABELS, PageContext, format_median_error
from tbp_verify.reporting.page.regimes import plot_error_heatmap
from tbp_verify.reporting.results.sweeps import SweepResults

_AXIS_NOTES = {
    "gain": " The recurrent gain multiplies the weights that read the previous step.",
    "forget_bias": " The forget bias opens the forget gates, which lengthens the memory.",
}


def build_sweep_section(context: PageContext) -> list[Block]:
    """Build the plots of each sweep, and of the grid over gain and forget bias."""
    results = context.sweep_results
    if not results.axes:
        return []
    points = [*sweep for sweep in results.sweeps.values()]
    notes = [note for axis, note in _AXIS_NOTES.items() if axis in results.axes]
    return [
        Paragraph(
            "Each sweep changes one thing in the ordinary setting. A point is the median of "
            f"{min(point.cases for point in points):,} cases, or of all the cases above where it "
            "is one of the settings.",
            *([] if context.is_factory_model else notes),
            describe_excluded_cases(points),
        ),
        build_trend_list(results),
        _plot_sweeps({rule.rule: context.get_sweep_results(rule) for rule in context.rules}),
        *_build_gain_bias_grid(results),
    ]


def build_trend_list(results: SweepResults) -> Bullets:
    """List the error at both ends of each sweep."""
    items = []
    for axis, values in results.axes.items():
        points = results.sweeps[axis]
        ends = (f"{format_median_error(points[index])} at {values[index]:g}" for index in (0, -1))
        label = capitalize_first(FIELD_LABELS[axis])
        items.append(Paragraph(f"{label}: the error is {format_list(dict.fromkeys(ends))}."))
    return Bullets(*items)


def _plot_sweeps(by_rule: Mapping[str, SweepResults]) -> Figure:
    first_rule = next(iter(by_rule))
    sweep_axes = by_rule[first_rule].axes
    line_styles = cycle(["-", "--", ":", "-."])
    styles = {rule: {"color": plots.OTHER_RULE_COLOR, "ls": next(line_styles)} for rule in by_rule}
    styles[first_rule]["color"] = plots.RULE_COLOR

    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, (field, values) in zip(panels, sweep_axes.items(), strict=True):
            for rule, results in by_rule.items():
                points = results.sweeps[field]
                plots.plot_quartiles(axes, values, points, "error", label=rule, **styles[rule])
            axes.set(title=FIELD_LABELS[field], xlabel=FIELD_LABELS[field])
            if field != "forget_bias":
                plots.set_log_x(axes, values[::-2] if len(values) > 4 else values)
        panels[0].set(ylabel="error", ylim=(0, None))
        plots.set_percent_format(panels[0].yaxis)
        if len(by_rule) > 1:
            panels[0].legend()

    caption = "The median error, with its quartiles shaded, as one thing at a time is changed."
    return plots.render_figure(
        "sweeps", caption, draw_panels, columns=len(sweep_axes), height=2, sharey=True
    )


def _build_gain_bias_grid(results: SweepResults) -> list[Block]:
    points = [
        (point.cosine.median, results.axes["gain"][column], results.axes["forget_bias"][row], point)
        for row, row_points in enumerate(results.map)
        for column, point in enumerate(row_points)
        if point.cosine.median is not None
    ]
    if not points:
        return []
    min_cosine, gain, forget_bias, point = min(points, key=itemgetter(0))
    description = Paragraph(
        f"In the map below, the median cosine falls to {format_cosine(min_cosine)} at gain "
        f"{gain:g} and forget bias {forget_bias:g}. There the error is "
        f"{format_median_error(point)}, and {point.uphill:,} of {point.cases:,} cases point "
        "uphill.",
        describe_excluded_cases([*row for row in results.map]),
    )
    return [description, _plot_gain_bias_grid(results)]


def _plot_gain_bias_grid(results: SweepResults) -> Figure:
    biases = [f"{bias:g}" for bias in results.axes["forget_bias"]]
    gains = [f"{gain:g}" for gain in results.axes["gain"]]

    def draw_panels(panels: Sequence[Axes]) -> None:
        errors = [[point.error.median for point in row] for row in results.map]
        cosines = [[point.cosine.median for point in row] for row in results.map]
        plot_error_heatmap(panels[0], errors, biases, gains)
        color_scale = {"cmap": f"{plots.ERROR_COLORMAP}_r", "vmin": -0.2, "vmax": 1}
        plots.plot_heatmap(panels[1], cosines, biases, gains, "{:.2f}".format, **color_scale)
        for axes, title in zip(panels, ("Median error", "Median cosine"), strict=True):
            axes.set(title=title, xlabel=FIELD_LABELS["gain"], ylabel=FIELD_LABELS["forget_bias"])

    caption = "The recurrent gain and the forget bias changed together."
    return plots.render_figure("map", caption, draw_panels, columns=2, height=2.4)

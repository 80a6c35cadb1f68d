"""The section on claim 6: whether a stacked network needs its upper layer's recurrent paths."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from tbp_verify.audit.page import training
from tbp_verify.audit.page.claim import Claim, describe_verdict, format_finding
from tbp_verify.audit.page.figures import RULE_COLORS, plot_tolerance
from tbp_verify.audit.page.text import RANDOM_CASE_SIZE, format_percent_range
from tbp_verify.audit.upper_layer import LOWER_CUT, RECALL_LAG, UPPER_CUT, UpperLayer
from tbp_verify.audit.verdicts import TOLERANCE
from tbp_verify.comparison.messages import describe_excluded_cases
from tbp_verify.core.formatting import format_list, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Code, Figure, Table


def _build_figure(results: UpperLayer, case_count: int) -> Figure:
    gains = [point.gain for point in results.sweep]
    upper = [point.upper for point in results.sweep]
    lower = [point.lower for point in results.sweep]

    def draw_panels(panels: Sequence[Axes]) -> None:
        error_axes, curve_axes = panels
        upper_color, lower_color = RULE_COLORS[UPPER_CUT], plots.GROUP_COLORS[0]
        plots.plot_quartiles(error_axes, gains, upper, "error", color=upper_color, label=UPPER_CUT)
        plots.plot_quartiles(error_axes, gains, lower, "error", color=lower_color, label=LOWER_CUT)
        plot_tolerance(error_axes)
        plots.set_log_x(error_axes, gains)
        error_axes.set(title="The gradient of the input weights", ylim=(0, None))
        error_axes.set(xlabel="gain of the recurrent weights", ylabel="gradient error")
        plots.set_percent_format(error_axes.yaxis)
        training.plot_learning_curves(curve_axes, results.training)
        curve_axes.set_title(f"Learning to recall a bit after {RECALL_LAG} steps")
        for axes in panels:
            axes.legend()

    caption = (
        f"The gradient is measured in {case_count} random cases of {RANDOM_CASE_SIZE}, with a loss "
        "at the last step. Lines are medians, with the quartiles shaded."
    ) + describe_excluded_cases([*upper, *lower])
    return plots.render_figure("stacked", caption, draw_panels, columns=2)


def build_claim(results: UpperLayer, case_count: int) -> Claim:
    """Build claim 6 from results with `case_count` random cases per gain."""
    task, errors = results.training, {p.name: p.upper.error.median for p in results.sweep}

    def describe_settings(gains: Sequence[str]) -> str:
        return (
            f"when the recurrent weights are {format_list(gains, conjunction='or')} times their "
            f"usual size (gradient error {format_percent_range(errors[gain] for gain in gains)})"
        )

    gain_header = ["Gain", "The claim", f"Error under {UPPER_CUT}", f"Error under {LOWER_CUT}"]
    gain_rows = [
        [
            point.name,
            format_finding(results.verdict, point.name),
            format_percent(point.upper.error.median),
            format_percent(point.lower.error.median),
        ]
        for point in results.sweep
    ]
    rule_rows = [[Code(rule), *training.format_rule_cells(task, rule)] for rule in task.rules]
    return Claim(
        title="A stacked network needs the paths through its upper layer's past",
        verdict=results.verdict,
        summary=f"{describe_verdict(results.verdict, describe_settings)} Without those paths, "
        f"{training.format_success_count(task.rules[UPPER_CUT])} runs learn a short recall task; "
        f"with them, {training.format_success_count(task.rules['full'])} do.",
        statement="The second note warns that the lower layer's gradient must include the error "
        f"signal that passes from step to step in the layer above. The rule `{UPPER_CUT}` leaves "
        f"it out. For comparison, `{LOWER_CUT}` leaves out the lower layer's own.",
        criterion="Leaving it out must lose more than a little: the median gradient error of the "
        f"input weights U must be above {format_percent(TOLERANCE)}. The claim is about the "
        "gradient, so learning is shown and not judged.",
        evidence=[
            Table(gain_header, gain_rows),
            _build_figure(results, case_count),
            Table(["Rule", *training.RULE_COLUMNS], rule_rows),
        ],
    )

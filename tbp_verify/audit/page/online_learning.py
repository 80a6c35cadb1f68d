"""The section on online learning: the drift of the update, compared with the truncation error."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from tbp_verify.audit.online_learning import OnlineLearning
from tbp_verify.audit.page.figures import plot_tolerance
from tbp_verify.audit.page.text import format_percent_range, make_paragraph
from tbp_verify.audit.verdicts import TOLERANCE
from tbp_verify.comparison.messages import describe_excluded_cases
from tbp_verify.core.formatting import format_list, format_percent
from tbp_verify.models.recipes import Recipe
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Figure, Paragraph, Section, Table


def _format_rate(rate: float | None, default: str) -> str:
    return default if rate is None else f"{rate:g}"


def _summarize_results(results: Sequence[OnlineLearning]) -> str:
    safe_rates = format_list(
        f"{_format_rate(result.max_safe_rate, 'no rate tried')} over {result.steps:,} steps"
        for result in results
    )
    errors = format_percent_range(result.truncation.error.median for result in results)
    return (
        "The first note moves the weights after every step, so their total move drifts from the "
        "one that `tbp` gives at fixed weights. The highest learning rate that kept the drift "
        f"within {format_percent(TOLERANCE)} was {safe_rates}. The truncation's own gradient error "
        f"on the same cases is {errors}."
    )


def _build_figure(results: Sequence[OnlineLearning], case_count: int) -> Figure:
    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, result in zip(panels, results, strict=True):
            rates, color = [drift.rate for drift in result.drifts], plots.GROUP_COLORS[1]
            plots.plot_quartiles(axes, rates, result.drifts, "error", color=color, label="drift")
            if (error := result.truncation.error.median) is not None:
                plots.plot_horizontal_line(
                    axes, error, color=plots.RULE_COLOR, label="error of tbp"
                )
            plot_tolerance(axes)
            plots.set_log_x(axes, rates[::2])
            plots.set_log_y(axes)
            plots.set_percent_format(axes.yaxis)
            axes.set(
                title=f"{result.steps:,} steps", xlabel="learning rate", ylabel="relative size"
            )
            axes.legend(loc="lower right")

    caption = (
        f"Medians of {case_count} random cases of {Recipe.hidden} units and {Recipe.inputs} "
        "inputs, with the drift's quartiles shaded."
    ) + describe_excluded_cases([*result.drifts for result in results])
    return plots.render_figure("online", caption, draw_panels, columns=len(results), sharey=True)


def _build_table(results: Sequence[OnlineLearning]) -> Table:
    rows = []
    for drifts in zip(*(result.drifts for result in results), strict=True):
        errors = (format_percent(drift.error.median) for drift in drifts)
        rows.append([f"Drift at rate {drifts[0].rate:g}", *errors])
    truncation_errors = (format_percent(result.truncation.error.median) for result in results)
    crossover_rates = (_format_rate(result.crossover_rate, "none tried") for result in results)
    rows.append(["Gradient error of tbp", *truncation_errors])
    rows.append(["Lowest rate with a larger drift", *crossover_rates])
    return Table(["", *(f"{result.steps:,} steps" for result in results)], rows)


def build_summary(results: Sequence[OnlineLearning]) -> Paragraph:
    """Build the paragraph for the top of the page, from one result per sequence length."""
    return make_paragraph(_summarize_results(results), "Learning online is a second approximation.")


def build_section(results: Sequence[OnlineLearning], case_count: int) -> Section:
    """Build the section from one result per sequence length, each of `case_count` cases."""
    return Section(
        "Learning online",
        [
            make_paragraph(_summarize_results(results)),
            make_paragraph(
                "We run the note's scheme over a sequence with a loss at every step. After each "
                "step the weights move against that step's gradient, and the traces go on. The "
                "drift is the distance from the sum of those gradients to the `tbp` gradient at "
                "the first weights, as a share of the latter. It has two causes: the traces date "
                "from older weights, and the later steps run on a network that has already "
                "learned. So a large drift means a different update, and not always a worse one."
            ),
            _build_table(results),
            _build_figure(results, case_count),
        ],
    )

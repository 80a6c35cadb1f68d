"""The section on claim 1: whether the truncation degrades learning."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes

from tbp_verify.audit.degradation import Degradation
from tbp_verify.audit.page import text, training
from tbp_verify.audit.page.claim import Claim, describe_verdict, format_finding
from tbp_verify.audit.page.figures import RULE_COLORS
from tbp_verify.audit.page.task_descriptions import TASK_DESCRIPTIONS
from tbp_verify.audit.page.text import format_signed, make_paragraph
from tbp_verify.audit.plan import CHUNK_RULE, WINDOW_RULE
from tbp_verify.audit.training_comparison import TrainingComparison
from tbp_verify.audit.verdicts import SIGNIFICANCE_LEVEL, TOLERANCE
from tbp_verify.comparison.messages import capitalize_first
from tbp_verify.core.formatting import format_list, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Block, Bullets, Code, Figure, Table


def _explain_undecided(task: TrainingComparison) -> str:
    if not task.requires_long_lags:
        return "the window learns too"
    if not task.rules["full"].learns:
        return "even the full gradient does not learn"
    return "the shortfall could be chance"


def _describe_tasks(names: Sequence[str]) -> str:
    return f"on the {format_list(names)} {'task' if len(names) == 1 else 'tasks'}"


def _summarize_results(results: Degradation) -> str:
    tbp = {name: rules["tbp"] for name, rules in results.against_full.items()}

    def format_kept(names: Sequence[str]) -> str:
        return format_list(f"{format_percent(tbp[name].kept)} on {name}" for name in names)

    sentences = [describe_verdict(results.verdict, _describe_tasks)]
    if discriminative := [name for name, task in results.tasks.items() if task.is_discriminative]:
        sentences.append(
            "Of the improvement that `full` makes on a baseline, `tbp` keeps "
            f"{format_kept(discriminative)}, in the same number of updates."
        )
    names_by_reason = defaultdict(list)
    for name in results.verdict.undecided:
        names_by_reason[_explain_undecided(results.tasks[name])].append(name)
    for reason, names in names_by_reason.items():
        sentences.append(f"It is not decided {_describe_tasks(names)}, where {reason}.")
    if degraded := [name for name in results.verdict.undecided if tbp[name].unharmed is False]:
        sentences.append(f"Even so, `tbp` keeps only {format_kept(degraded)}.")
    return text.join_sentences(*sentences)


def _build_verdict_table(results: Degradation) -> Table:
    rules = ("full", WINDOW_RULE, "tbp")
    rows = [
        [
            name,
            format_finding(results.verdict, name),
            *(training.format_success_count(task.rules[rule]) for rule in rules),
            format_percent(results.against_full[name]["tbp"].kept),
            f"{results.against_full[name]['tbp'].p:.2g}",
        ]
        for name, task in results.tasks.items()
    ]
    rule_columns = [f"Runs that learned: {rule}" for rule in rules]
    return Table(["Task", "The claim", *rule_columns, "Improvement that tbp keeps", "p"], rows)


def _build_rule_table(results: Degradation) -> Table:
    rows = []
    for name, task in results.tasks.items():
        for rule in task.rules:
            improvement = results.against_full[name].get(rule)
            kept = format_percent(improvement.kept) if improvement else "–"
            rows.append([name, Code(rule), *training.format_rule_cells(task, rule), kept])
    return Table(["Task", "Rule", *training.RULE_COLUMNS, "Improvement kept"], rows)


def _build_settings_table(results: Degradation) -> Table:
    rows = [
        [
            name,
            "root mean square" if task.loss == "squared" else "share of wrong answers",
            format_list(
                f"{baseline}: {training.format_task_error(task, error.median)}"
                for baseline, error in task.baselines.items()
            ),
            format_percent(task.goal),
            str(task.checkpoints[-1]),
            str(task.hidden),
            f"{format_signed(task.forget_bias)} and {format_signed(task.input_bias)}",
        ]
        for name, task in results.tasks.items()
    ]
    header = ["Task", "Test error", "Baselines", "Goal", "Updates", "Units"]
    return Table([*header, "First biases: forget and input gate"], rows)


def _build_task_figure(
    name: str,
    caption: str,
    results: Degradation,
    plot_task: Callable[[Axes, TrainingComparison], None],
) -> Figure:
    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, (title, task) in zip(panels, results.tasks.items(), strict=False):
            plot_task(axes, task)
            y_max = axes.get_ylim()[1]
            axes.set_yticks([tick for tick in axes.get_yticks() if tick <= y_max])
            # The margin above the curves holds the legend.
            axes.set(title=capitalize_first(title), ylim=(-0.03 * y_max, 1.5 * y_max))
            axes.legend(ncols=2, loc="upper right", borderaxespad=0, columnspacing=1)
        for axes in panels[len(results.tasks) :]:
            axes.set_visible(False)

    row_count = math.ceil(len(results.tasks) / 2)
    return plots.render_figure(name, caption, draw_panels, rows=row_count, columns=2)


def _plot_gradient_errors(axes: Axes, task: TrainingComparison) -> None:
    for rule, result in task.rules.items():
        if rule != "full":
            style = {"color": RULE_COLORS[rule], "label": rule}
            plots.plot_quartiles(axes, task.checkpoints, result.alignment, "error", **style)
    axes.set(xlabel="updates", ylabel="gradient error")
    plots.set_percent_format(axes.yaxis)


def build_claim(results: Degradation) -> Claim:
    """Build claim 1."""
    final_errors = (task.rules["tbp"].alignment[-1].error.median for task in results.tasks.values())
    descriptions = (
        make_paragraph(TASK_DESCRIPTIONS[name], f"{capitalize_first(name)}.")
        for name in results.tasks
    )
    evidence: list[Block] = [
        _build_verdict_table(results),
        Bullets(*descriptions),
        make_paragraph(
            "A run has learned its task when its test error meets the goal, which is a share of "
            "the first baseline's error."
        ),
        _build_settings_table(results),
        _build_task_figure(
            "learning",
            "Test error during training: the median of the runs, with the quartiles shaded.",
            results,
            training.plot_learning_curves,
        ),
        make_paragraph(
            "The next table shows speed: the median number of updates after which the runs that "
            "learned first met the goal. It also adds the usual truncated backpropagation. "
            f"{text.describe_rule(CHUNK_RULE)}"
        ),
        _build_rule_table(results),
        make_paragraph(
            "A rule can learn from a gradient that is far off. At the end of training, the "
            f"gradient error of `tbp` on these tasks is {text.format_percent_range(final_errors)}."
        ),
        _build_task_figure(
            "alignment",
            "Each rule's gradient error during training, at that rule's own weights and on its "
            "next batch: the median of the runs, with the quartiles shaded.",
            results,
            _plot_gradient_errors,
        ),
    ]
    return Claim(
        title="The truncation does little harm to learning",
        verdict=results.verdict,
        summary=_summarize_results(results),
        statement="The first note says that an LSTM trained with `tbp` performs about as well as "
        "one trained with the full gradient.",
        criterion="A task counts only if it can tell the rules apart: most runs must learn it "
        f"under `full`, and most must fail under `{WINDOW_RULE}`, the control. We then ask how far "
        "each rule lowers the mean test error below that of a baseline, such as a constant answer. "
        f"The claim holds if `tbp` loses at most {format_percent(TOLERANCE)} of the improvement "
        "that `full` makes. It fails if `tbp` loses more, and a paired one-sided rank test finds "
        f"it worse than `full` (p < {SIGNIFICANCE_LEVEL}). Every rule makes the same number of "
        "updates, so learning much more slowly counts as harm too.",
        evidence=evidence,
    )

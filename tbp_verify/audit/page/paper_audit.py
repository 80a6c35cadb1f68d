"""The page of the audit of the 1997 paper."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from tbp_verify.audit import paper_audit, paper_protocol
from tbp_verify.audit.page import text
from tbp_verify.audit.page.figures import RULE_COLORS, plot_reference_line
from tbp_verify.audit.page.task_descriptions import TASK_DESCRIPTIONS
from tbp_verify.audit.page.text import make_paragraph
from tbp_verify.audit.paper_audit import PaperAudit, Replication, SequenceCounts, Slowdown
from tbp_verify.audit.paper_protocol import STOPPING_WINDOW, TEST_SET_SIZE, Experiment
from tbp_verify.audit.plan import WINDOW_RULE
from tbp_verify.comparison.messages import capitalize_first
from tbp_verify.core.formatting import format_list, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Block, Bullets, Code, Document, Figure, Section, Table

_INTRODUCTION: list[Block] = [
    make_paragraph(
        "Hochreiter and Schmidhuber trained the first LSTM with a truncated gradient, called `tbp` "
        "here (Long Short-Term Memory, Neural Computation 9(8), 1997). They say that the full "
        "gradient made no significant difference, and give no figures for it. This page repeats "
        "two of their experiments under three rules for computing the gradient, and counts the "
        "training sequences that each rule needs."
    ),
    Bullets(*(make_paragraph(text.describe_rule(rule)) for rule in paper_audit.RULES)),
]
_TARGET_DESCRIPTIONS = {
    "adding": "The target is 0.5 plus a quarter of the sum. The marking input is −1 at the first "
    "and the last step. If the first step is one of the two marked, its number is 0.",
    "temporal order": "Each of the four answers has an output, whose target is 1 or 0.",
}
_SLOWER_VERBS = {
    True: "slowed learning",
    False: "sped learning up",
    None: "had no cost that these runs can tell from chance",
}
_REPRODUCED_VERBS = {True: "is reproduced", False: "is not reproduced", None: "is not decided"}
_OUTLIER_FACTOR = 2  # relative to the second-longest run


def _format_mean(counts: SequenceCounts) -> str:
    return f"{'' if counts.is_mean_exact else 'more than '}{counts.mean:,.0f}"


def _format_median(counts: SequenceCounts) -> str:
    return f"{'' if counts.is_median_exact else 'more than '}{counts.median:,.0f}"


def _format_reached(counts: SequenceCounts) -> str:
    return f"{counts.reached} of {len(counts.each)}"


def describe_outlier(counts: SequenceCounts) -> str:
    """Return a sentence if one run is long enough to dominate the mean, and otherwise ""."""
    *others, longest = sorted(count for count in counts.each if count is not None) or [0]
    if not (counts.is_mean_exact and others and longest > _OUTLIER_FACTOR * others[-1]):
        return ""
    return f" One run of {longest:,} raises that mean: the others average {np.mean(others):,.0f}."


def _describe_replication(task: Replication) -> str:
    tbp, control = task.rules["tbp"], task.rules[WINDOW_RULE]
    limit_note = "" if tbp.stopped.is_mean_exact else f" within {task.cap:,} sequences"
    return (
        f"Under `tbp`, {_format_reached(tbp.stopped)} runs met the paper's stopping rule"
        f"{limit_note}. The mean number of sequences needed is {_format_mean(tbp.stopped)}, "
        f"against the published {task.published.sequences:,}.{describe_outlier(tbp.stopped)} On "
        f"average {tbp.wrong:,.1f} of {TEST_SET_SIZE:,} test sequences were then wrong, against "
        f"the published {task.published.wrong}. Under `{WINDOW_RULE}`, "
        f"{_format_reached(control.stopped)} runs met the rule, and {control.wrong:,.0f} test "
        "sequences were wrong."
    )


def _describe_slowdown(
    goal: str, slowdown: Slowdown, tbp: SequenceCounts, full: SequenceCounts
) -> str:
    if slowdown.slower is None and not (tbp.is_median_exact or full.is_median_exact):
        return f"{goal} was beyond at least half of the runs, under both `tbp` and `full`."
    ratio_note = "" if slowdown.ratio is None else f", a ratio of {slowdown.ratio:.2f}"
    modal = "could" if slowdown.slower is None else "is unlikely to"
    return (
        f"{goal} took a median of {_format_median(tbp)} sequences under `tbp` and "
        f"{_format_median(full)} under `full`{ratio_note}. `tbp` was the slower on "
        f"{slowdown.seeds_slower} of {len(tbp.each)} seeds, which chance {modal} explain "
        f"(p = {slowdown.p:.2g}; with two tests, the threshold is {paper_audit.PER_TEST_LEVEL:g})."
    )


def _build_summary(experiment: Experiment, task: Replication) -> list[Block]:
    name, tbp, full = capitalize_first(experiment.name), task.rules["tbp"], task.rules["full"]
    stopping_goal = "Meeting the stopping rule"
    low_error_goal = f"Bringing the mean error below {experiment.mean_error_threshold:g}"
    slowdowns = text.join_sentences(
        _describe_slowdown(stopping_goal, task.price_of_stopping, tbp.stopped, full.stopped),
        _describe_slowdown(low_error_goal, task.price_of_low_error, tbp.low_error, full.low_error),
    )
    heading = f"{name}: the published count {_REPRODUCED_VERBS[task.reproduced]}."
    return [
        make_paragraph(_describe_replication(task), heading),
        make_paragraph(slowdowns, f"{name}: what the truncation cost."),
    ]


def _format_name_with_ratio(name: str, task: Replication) -> str:
    for slowdown in (task.price_of_stopping, task.price_of_low_error):
        if slowdown.ratio and slowdown.slower is task.slower:
            return f"{name} ({slowdown.ratio:.2f} times the sequences)"
    return name


def _format_headline(tasks: dict[str, Replication]) -> str:
    effects = []
    for is_slower, verb in _SLOWER_VERBS.items():
        if names := [name for name, task in tasks.items() if task.slower is is_slower]:
            labels = (_format_name_with_ratio(name, tasks[name]) for name in names)
            effects.append(f"{verb} on {format_list(labels)}")
    verdicts = [f"{_REPRODUCED_VERBS[task.reproduced]} for {name}" for name, task in tasks.items()]
    return f"The truncation {format_list(effects)}. The published count {format_list(verdicts)}."


def _build_table(experiment: Experiment, task: Replication) -> Table:
    published = task.published
    published_cells = [f"{published.runs} of {published.runs}", f"{published.sequences:,}"]
    rows = [["published", *published_cells, *["–"] * 3, str(published.wrong)]]
    rows += [
        [
            Code(rule),
            _format_reached(runs.stopped),
            _format_mean(runs.stopped),
            *map(_format_median, (runs.stopped, runs.low_error, runs.all_right)),
            f"{runs.wrong:,.1f}",
        ]
        for rule, runs in task.rules.items()
    ]
    header = [
        *("Rule", "Runs that stopped", "Sequences to stop: mean", "Sequences to stop: median"),
        f"To a mean error below {experiment.mean_error_threshold:g}: median",
        f"To {STOPPING_WINDOW:,} right in a row: median",
        f"Wrong of {TEST_SET_SIZE:,}: mean",
    ]
    return Table(header, rows)


def _build_figure(experiment: Experiment, task: Replication) -> Figure:
    def draw_panels(panels: Sequence[Axes]) -> None:
        curve_axes, count_axes = panels
        for rule_index, (rule, runs) in enumerate(task.rules.items()):
            color = RULE_COLORS[rule]
            for run_index, run in enumerate(runs.outcomes):
                x = STOPPING_WINDOW * np.arange(1, len(run.curve) + 1)
                label = rule if run_index == 0 else None  # one legend entry per rule
                curve_axes.plot(x, run.curve, color=color, lw=0.7, alpha=0.7, label=label)
            counts = plots.to_float_array(runs.stopped.each)
            offsets = rule_index + np.linspace(-0.25, 0.25, len(counts))
            count_axes.plot(offsets, counts, "o", color=color)
            count_axes.plot(offsets, np.where(np.isnan(counts), task.cap, np.nan), "^", color=color)
        plot_reference_line(curve_axes, experiment.mean_error_threshold, "low enough")
        curve_axes.set(title="The training error of each run", xlabel="sequences seen")
        curve_axes.set(xscale="log", yscale="log")
        curve_axes.set_ylabel(f"mean error of {STOPPING_WINDOW:,} sequences")
        curve_axes.xaxis.set_major_formatter("{x:,.0f}")
        curve_axes.legend(loc="lower left")
        plot_reference_line(count_axes, task.published.sequences, "published mean", "--")
        count_axes.set_xticks(range(len(task.rules)), list(task.rules))
        count_axes.set(title="When each run stopped", ylabel="sequences seen", yscale="log")
        count_axes.yaxis.set_major_formatter("{x:,.0f}")
        placement = {"transform": count_axes.get_yaxis_transform(), "ha": "right", "va": "bottom"}
        count_axes.text(1, task.published.sequences, "published mean", placement)

    csv_rows = [
        {"rule": rule, "seed": run.seed, "stopped after": run.stopped_after}
        | {"sequences seen": STOPPING_WINDOW * window_count, "mean error": error}
        for rule, runs in task.rules.items()
        for run in runs.outcomes
        for window_count, error in enumerate(run.curve, 1)
    ]
    caption = f"A triangle marks a run that had not stopped after {task.cap:,} sequences."
    name = experiment.name.replace(" ", "-")
    return plots.render_figure(name, caption, draw_panels, columns=2, height=3, csv_rows=csv_rows)


def _build_section(experiment: Experiment, task: Replication) -> Section:
    name, biases = experiment.name, format_list(map(text.format_signed, experiment.input_biases))
    blocks: list[Block] = [
        make_paragraph(
            f"{TASK_DESCRIPTIONS[name]} {_TARGET_DESCRIPTIONS[name]} A sequence is right if every "
            f"output is within {experiment.tolerance:g} of its target. Training stops when the "
            f"last {STOPPING_WINDOW:,} sequences were all right, and their mean error is below "
            f"{experiment.mean_error_threshold:g}. The table also shows when each half of that "
            f"rule was first met. The input gates' biases start at {biases}."
        ),
        _build_table(experiment, task),
    ]
    if name == "adding" and (fraction := task.rules["tbp"].saturated_fraction) is not None:
        saturation_note = make_paragraph(
            f"Of the wrong answers in the tests under `tbp`, {format_percent(fraction)} are to "
            f"targets within {paper_protocol.SATURATION_MARGIN:g} of 0 or 1. Such sums are rare, "
            "and the sigmoid output needs a very large input to reach them. One of them is enough "
            "to end a streak of right answers."
        )
        blocks.append(saturation_note)
    return Section(capitalize_first(name), [*blocks, _build_figure(experiment, task)])


def _describe_method(audit: PaperAudit) -> list[Block]:
    limits = format_list(f"{task.cap:,} for {name}" for name, task in audit.tasks.items())
    return [
        make_paragraph(
            "The network is `lstm-1997`, with two blocks of two cells and no forget gate. Its "
            f"weights start uniform on ±{paper_protocol.INITIAL_WEIGHT_BOUND:g}. It learns by "
            f"plain gradient descent at a rate of {paper_protocol.LEARNING_RATE:g}, with one "
            "update at the end of each fresh sequence. When it stops, it is tested on "
            f"{TEST_SET_SIZE:,} more. All of this follows the paper's sections 5.4 and 5.6, and "
            f"nothing was tuned. Each rule has the same {audit.plan.runs} seeds, which fix the "
            "first weights and the sequences.",
            "The protocol.",
        ),
        make_paragraph(
            "The paper does not say how it averages the training error. We take each sequence's "
            "largest absolute error among the outputs, and its mean over the last "
            f"{STOPPING_WINDOW:,} sequences. The loss that is differentiated is half the squared "
            "error. Every rule runs at the paper's learning rate, which may not be the best for "
            "any of them.",
            "Our choices.",
        ),
        make_paragraph(
            f"A run that has not stopped is ended and tested at a cap on its sequences: {limits}. "
            "It counts as the cap in a mean or a median, which then says “more than”.",
            "The cap.",
        ),
        make_paragraph(
            "A published count is reproduced if every `tbp` run stops, and their mean is within a "
            f"factor of {paper_audit.MAX_COUNT_RATIO} of it. `tbp` and `full` are compared seed by "
            "seed, by an exact two-sided test on the ranks of their counts, in which a run that "
            f"met the cap ranks last. They differ if p < {paper_audit.PER_TEST_LEVEL} for the "
            "sequences to stop, or for those to a low mean error; that is the usual level, shared "
            "between the two tests. Each ratio is that of the two rules' medians.",
            "Verdicts.",
        ),
    ]


def build_paper_page(audit: PaperAudit) -> Document:
    """Assemble the summary, one section per experiment, and the method."""
    pairs = [
        (experiment, audit.tasks[experiment.name]) for experiment in paper_protocol.EXPERIMENTS
    ]
    return Document(
        f"Two experiments of the 1997 LSTM paper, repeated (seed {audit.plan.seed})",
        text.SMOKE_RUN_WARNING if audit.plan.quick else _format_headline(audit.tasks),
        [*_build_summary(*pair) for pair in pairs],
        [*(_build_section(*pair) for pair in pairs), Section("Method", _describe_method(audit))],
        opening=_INTRODUCTION,
    )

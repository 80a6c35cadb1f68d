"""The section on claim 2: the lags that each rule can learn."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from tbp_verify.audit.long_lags import INITIAL_BIASES, LongLags, format_task_name
from tbp_verify.audit.page.claim import Claim, describe_verdict, format_finding
from tbp_verify.audit.page.figures import RULE_COLORS, plot_reference_line
from tbp_verify.audit.page.text import format_signed, join_sentences, make_paragraph
from tbp_verify.audit.page.training import format_success_count
from tbp_verify.audit.plan import WINDOW_RULE
from tbp_verify.core.formatting import format_list, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Figure, Table

_INITIALIZATION_LABELS = {"open": "wide open", "ordinary": "partly open"}


def _describe_settings(lags: Sequence[int], names: Sequence[str]) -> str:
    clauses = []
    for initialization, label in _INITIALIZATION_LABELS.items():
        if selected := [str(lag) for lag in lags if format_task_name(initialization, lag) in names]:
            steps = format_list(selected, conjunction="or")
            clauses.append(f"for recall after {steps} steps when the forget gates start {label}")
    return ", and ".join(clauses)


def _summarize_results(results: LongLags, lags: Sequence[int]) -> str:
    undecided = results.verdict.undecided
    sentences = [describe_verdict(results.verdict, partial(_describe_settings, lags))]
    if unsolved := [name for name in undecided if results.tasks[name].requires_long_lags]:
        full_counts, tbp_counts = (
            format_list(format_success_count(results.tasks[name].rules[rule]) for name in unsolved)
            for rule in ("full", "tbp")
        )
        sentences.append(
            f"It is not decided {_describe_settings(lags, unsolved)}, where at most half of the "
            f"runs learn even under `full`: {full_counts} do, against {tbp_counts} under `tbp`."
        )
    if len(undecided) > len(unsolved):
        sentences.append("The other settings decide nothing, since the window learns them too.")
    return join_sentences(*sentences)


def _build_figure(results: LongLags, lags: Sequence[int]) -> Figure:
    rules_by_panel = {
        label: [results.tasks[format_task_name(initialization, lag)].rules for lag in lags]
        for initialization, label in _INITIALIZATION_LABELS.items()
    }

    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, (label, rules_by_lag) in zip(panels, rules_by_panel.items(), strict=True):
            for index, rule in enumerate(rules_by_lag[0]):
                errors = plots.to_float_array([rules[rule].errors for rules in rules_by_lag])
                x = np.repeat(np.arange(len(lags)) + 0.25 * (index - 1), errors.shape[1])
                axes.plot(x, errors.ravel(), "o", color=RULE_COLORS[rule], alpha=0.6, label=rule)
            plot_reference_line(axes, 0.5, "chance")
            axes.set_xticks(range(len(lags)), map(str, lags))
            axes.set(title=f"Forget gates start {label}", xlabel="lag, in steps")
            axes.set(ylabel="wrong answers", ylim=(-0.03, 0.8))
            axes.legend(ncols=2, loc="upper left", borderaxespad=0)
            plots.set_percent_format(axes.yaxis)

    csv_rows = [
        {"start": label, "lag": lag, "rule": rule, "wrong answers": error}
        for label, rules_by_lag in rules_by_panel.items()
        for lag, rules in zip(lags, rules_by_lag, strict=True)
        for rule, result in rules.items()
        for error in result.errors
    ]
    caption = "The test error of every run on the recall task."
    return plots.render_figure("lags", caption, draw_panels, columns=2, csv_rows=csv_rows)


def build_claim(results: LongLags, lags: Sequence[int]) -> Claim:
    """Build claim 2 from results that have a task for each of `lags` and each initialization."""
    task = next(iter(results.tasks.values()))  # all share the goal, size, update count and rules
    header = ["Forget gates", "The claim", *(f"Runs that learned: {rule}" for rule in task.rules)]
    rows = []
    for initialization, label in _INITIALIZATION_LABELS.items():
        for lag in lags:
            name = format_task_name(initialization, lag)
            counts = map(format_success_count, results.tasks[name].rules.values())
            rows.append([f"{label}, lag {lag}", format_finding(results.verdict, name), *counts])
    initial_biases = ", or at ".join(
        f"{format_list(map(format_signed, biases))} ({_INITIALIZATION_LABELS[initialization]})"
        for initialization, biases in INITIAL_BIASES.items()
    )
    return Claim(
        title="Unlike a window, tbp learns long lags",
        verdict=results.verdict,
        summary=_summarize_results(results, lags),
        statement="The first note says that a fixed window cannot learn what lies beyond it, while "
        "`tbp` keeps the path along the cell state, and so learns however long the lag is.",
        criterion="As in claim 1, a setting counts only if most runs learn it under `full`, and "
        f"most fail under `{WINDOW_RULE}`. In every such setting, most `tbp` runs must learn. A "
        f"run has learned when it makes at most {format_percent(task.goal)} as many mistakes as a "
        f"constant answer. No experiment can try every lag: the longest here is {lags[-1]} steps.",
        evidence=[
            make_paragraph(
                "The task is to recall a bit that was marked at the first step, a fixed number of "
                "steps later: the lag. Noise of the same variance fills the steps between. The "
                f"network has {task.hidden} units and makes {task.checkpoints[-1]} updates. It "
                "is tried from two starts. The biases of its forget and input gates begin at "
                f"{initial_biases}."
            ),
            Table(header, rows),
            _build_figure(results, lags),
            make_paragraph(
                "A window can learn a lag longer than itself. A cell whose forget gate starts open "
                "keeps a little of the bit by chance, and the last steps can learn to read it and "
                "to shut out the noise."
            ),
        ],
    )

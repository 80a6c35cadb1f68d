"""Table cells, learning curves and the method section for the training comparisons."""

from matplotlib.axes import Axes

from tbp_verify.audit.notes_audit import NotesAudit
from tbp_verify.audit.page.figures import RULE_COLORS, plot_reference_line, plot_spreads
from tbp_verify.audit.page.text import make_paragraph
from tbp_verify.audit.training import ADAM_BETAS, BATCH_SIZE, DECAY_FRACTION, MAX_GRADIENT_NORM
from tbp_verify.audit.training_comparison import RuleResult, TrainingComparison
from tbp_verify.comparison.messages import describe_excluded_cases
from tbp_verify.core.formatting import format_count, format_list, format_number, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Block

RULE_COLUMNS = ("Runs that learned", "Mean test error", "Updates to the goal", "Learning rate")


def format_success_count(result: RuleResult) -> str:
    """Format the number of runs that reached the goal, and the number that diverged if any did."""
    diverged_note = f" ({result.diverged} diverged)" if result.diverged else ""
    return f"{result.learned} of {len(result.errors)}{diverged_note}"


def format_task_error(task: TrainingComparison, error: float | None) -> str:
    """Format a root mean square error as a number, or a misclassification rate as a percentage."""
    return format_number(error) if task.loss == "squared" else format_percent(error)


def format_rule_cells(task: TrainingComparison, rule: str) -> list[str]:
    """Return the cells of `RULE_COLUMNS` for one rule."""
    result = task.rules[rule]
    updates_to_goal = result.updates_to_goal.median
    return [
        format_success_count(result),
        format_task_error(task, result.mean_error),
        "–" if updates_to_goal is None else f"{updates_to_goal:g}",
        f"{result.rate:g}",
    ]


def plot_learning_curves(axes: Axes, task: TrainingComparison) -> None:
    """Plot each rule's test error against the update count, with the task's baselines."""
    for rule, result in task.rules.items():
        plot_spreads(axes, task.checkpoints, result.curve, color=RULE_COLORS[rule], label=rule)
    for (name, error), linestyle in zip(task.baselines.items(), (":", "--"), strict=False):
        if error.median is not None:
            plot_reference_line(axes, error.median, name, linestyle)
    if task.loss == "squared":
        axes.set(xlabel="updates", ylabel="root mean square error")
    else:
        axes.set(xlabel="updates", ylabel="wrong answers")
        plots.set_percent_format(axes.yaxis)


def describe_method(audit: NotesAudit) -> list[Block]:
    """Return the paragraphs on training, tuning, divergence and limitations."""
    plan, results = audit.plan, audit.rule_results
    boundary_count = sum(result.is_at_grid_boundary for result in results)
    run_count = sum(len(result.errors) for result in results)
    diverged_count = sum(result.diverged for result in results)
    return [
        make_paragraph(
            f"Every run uses Adam (decays {ADAM_BETAS[0]} and {ADAM_BETAS[1]}) on batches of "
            f"{BATCH_SIZE} sequences. The gradient's norm is clipped at {MAX_GRADIENT_NORM:g}, and "
            f"the learning rate falls to zero over the last {DECAY_FRACTION:.0%} of the updates. "
            "Weights change between batches, never within a sequence. Each rule is trained on the "
            f"same {plan.runs} seeds, which fix the first weights and the batches. A run's test "
            "error is taken at the checkpoint with the lowest validation error. Generated tasks "
            f"draw {plan.held_out} fresh sequences for validation, and as many for the test.",
            "Training.",
        ),
        make_paragraph(
            "Each rule gets its own learning rate on each task: the one with the lowest validation "
            f"error over {format_count(plan.tuning_runs, 'seed')} that no reported run uses, or "
            "the middle one of several that tie. The search starts with "
            f"{format_list(f'{rate:g}' for rate in plan.rates)}. While the best rate is the lowest "
            f"or the highest tried, it tries the next one beyond, up to {plan.extensions} times. "
            f"Of the {len(results)} chosen rates, {boundary_count or 'none'} ended at the edge of "
            "its grid.",
            "Tuning.",
        ),
        make_paragraph(
            f"Of {run_count} reported runs, {diverged_count or 'none'} diverged. A run that "
            "diverges is in no curve. It counts as no better than the baseline in a mean, and "
            "ranks last in a test."
            + describe_excluded_cases([*result.alignment for result in results]),
            "Divergence.",
        ),
        make_paragraph(
            "The networks are small and the runs short. The tasks' lengths and the networks' sizes "
            "and first biases were chosen in pilot runs so that `full` learns and, where a task "
            "is about long lags, the window does not. A verdict speaks of these settings, and one "
            "that is near its threshold can change with the seed.",
            "Limits.",
        ),
    ]

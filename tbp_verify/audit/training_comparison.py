"""Training under several rules, each with a learning rate tuned by the same grid search."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from statistics import fmean, median_low

from tbp_verify.audit.plan import WINDOW_RULE, NotesPlan, derive_seeds
from tbp_verify.audit.tasks import Task
from tbp_verify.audit.training import RunConfig, RunResult, list_checkpoints, train_network
from tbp_verify.audit.verdicts import SIGNIFICANCE_LEVEL, TOLERANCE, Spread, compute_p_value
from tbp_verify.comparison.summaries import Summary
from tbp_verify.core.mapper import Mapper

type RunsByRate = dict[float, list[RunResult]]


@dataclass(frozen=True)
class RuleResult:
    """The aggregate of one rule's runs on one task."""

    rate: float
    rates_tried: list[float]
    errors: list[float | None]  # on the test set; None for a run that diverged
    error: Spread
    mean_error: float  # a run that diverged contributes the first baseline's error
    diverged: int
    diverged_in_tuning: int
    learned: int  # the number of runs that reached the task's goal
    updates_to_goal: Spread
    curve: list[Spread]  # the test error at each checkpoint
    alignment: list[Summary]  # the divergence from the full gradient at each checkpoint
    openness: dict[str, Spread]  # each gate's mean activation
    widest: dict[str, Spread]  # each gate's peak activation

    @property
    def learns(self) -> bool:
        """Whether most of the runs reached the goal."""
        return 2 * self.learned > len(self.errors)

    @property
    def is_at_grid_boundary(self) -> bool:
        return self.rate in (self.rates_tried[0], self.rates_tried[-1])


@dataclass(frozen=True)
class RelativeImprovement:
    """The fraction of the improvement of `full` over the first baseline that a rule keeps.

    `unharmed` is None if `full` did not learn, or if the shortfall is not significant.
    """

    kept: float | None
    p: float
    unharmed: bool | None


@dataclass(frozen=True)
class TrainingComparison:
    """The settings of one task, and the result of each rule on it."""

    loss: str
    hidden: int
    forget_bias: float
    input_bias: float
    goal: float
    checkpoints: list[int]
    baselines: dict[str, Spread]
    rules: dict[str, RuleResult]

    @property
    def requires_long_lags(self) -> bool:
        """Whether the task defeats the window rule, which is the control."""
        return not self.rules[WINDOW_RULE].learns

    @property
    def is_discriminative(self) -> bool:
        """Whether `full` learns the task and the control does not, so it can decide a claim."""
        return self.rules["full"].learns and self.requires_long_lags

    def compare_with_full(self, rule: str) -> RelativeImprovement:
        result, full = self.rules[rule], self.rules["full"]
        p_value = compute_p_value(result.errors, full.errors)
        baseline = next(iter(self.baselines.values())).median
        if baseline is None or not full.learns or full.mean_error >= baseline:
            return RelativeImprovement(None, p_value, None)
        kept = (baseline - result.mean_error) / (baseline - full.mean_error)
        if kept >= 1 - TOLERANCE:
            return RelativeImprovement(kept, p_value, True)
        return RelativeImprovement(kept, p_value, False if p_value < SIGNIFICANCE_LEVEL else None)


def select_best_rate(runs_by_rate: Mapping[float, Sequence[RunResult]]) -> float:
    """Return the learning rate with the lowest total validation error."""
    scores = {
        rate: sum(inf if run.diverged else min(run.validation_errors) for run in runs)
        for rate, runs in runs_by_rate.items()
    }
    # Several rates often tie at zero. Their median is the least likely to be too slow or
    # unstable on other seeds.
    return median_low(rate for rate, score in scores.items() if score == min(scores.values()))


def _propose_rates(runs_by_rate: RunsByRate, plan: NotesPlan) -> Sequence[float]:
    """Extend the grid, at two rates per decade, while the best rate is on its boundary."""
    if not runs_by_rate:
        return plan.rates
    grid, best_rate = sorted(runs_by_rate), select_best_rate(runs_by_rate)
    if grid[0] < best_rate < grid[-1] or len(grid) >= len(plan.rates) + plan.extensions:
        return []
    next_rate = grid[1] / 10 if best_rate == grid[0] else grid[-2] * 10
    return [float(f"{next_rate:.3g}")]


def _aggregate_runs(
    task: Task, tuning_runs: RunsByRate, runs: Sequence[RunResult], checkpoints: Sequence[int]
) -> RuleResult:
    finished = [run for run in runs if not run.diverged]
    gates = finished[0].mean_activations if finished else {}
    updates_to_goal = []
    for run in runs:
        goal_error = task.goal * run.baseline_error
        if run.error is not None and run.error <= goal_error:
            curve = zip(checkpoints, run.test_errors, strict=True)
            updates_to_goal.append(next(step for step, error in curve if error <= goal_error))
    indices = range(len(checkpoints))
    return RuleResult(
        rate=select_best_rate(tuning_runs),
        rates_tried=sorted(tuning_runs),
        errors=[run.error for run in runs],
        error=Spread.from_values(run.error for run in runs),
        mean_error=fmean(run.baseline_error if run.error is None else run.error for run in runs),
        diverged=len(runs) - len(finished),
        diverged_in_tuning=sum(run.diverged for group in tuning_runs.values() for run in group),
        learned=len(updates_to_goal),
        updates_to_goal=Spread.from_values(updates_to_goal),
        curve=[Spread.from_values(run.test_errors[i] for run in finished) for i in indices],
        alignment=[Summary.from_divergences([r.divergences[i] for r in finished]) for i in indices],
        openness={g: Spread.from_values(r.mean_activations[g] for r in finished) for g in gates},
        widest={g: Spread.from_values(r.peak_activations[g] for r in finished) for g in gates},
    )


def run_training_comparisons(
    task_rules: Sequence[tuple[Task, Sequence[str]]], plan: NotesPlan, mapper: Mapper
) -> dict[str, TrainingComparison]:
    """Tune the learning rate of each task's rules, then train with it on independent seeds."""
    pairs = [(task, rule) for task, rules in task_rules for rule in rules]
    tuning_runs: dict[tuple[str, str], RunsByRate] = defaultdict(lambda: defaultdict(list))
    while configs := [
        RunConfig(task, rule, rate, seed, plan)
        for task, rule in pairs
        for rate in _propose_rates(tuning_runs[task.name, rule], plan)
        for seed in derive_seeds(plan.seed, plan.tuning_runs, tuning=True)
    ]:
        for config, run in zip(configs, mapper(train_network, configs, "tuning"), strict=True):
            tuning_runs[config.task.name, config.rule][config.learning_rate].append(run)

    configs = [
        RunConfig(task, rule, select_best_rate(tuning_runs[task.name, rule]), seed, plan)
        for task, rule in pairs
        for seed in derive_seeds(plan.seed, plan.runs)
    ]
    runs = defaultdict(list)
    for config, run in zip(configs, mapper(train_network, configs, "training"), strict=True):
        runs[config.task.name, config.rule].append(run)

    comparisons = {}
    for task, rules in task_rules:
        checkpoints, results = list_checkpoints(task, plan), {}
        for rule in rules:
            key = task.name, rule
            results[rule] = _aggregate_runs(task, tuning_runs[key], runs[key], checkpoints)
        # The baselines' errors depend only on the seeds, which all rules share.
        baselines = {
            name: Spread.from_values(run.baseline_errors[name] for run in runs[task.name, rules[0]])
            for name in task.baselines
        }
        settings = task.loss, task.hidden, task.forget_bias, task.input_bias, task.goal
        comparisons[task.name] = TrainingComparison(*settings, checkpoints, baselines, results)
    return comparisons

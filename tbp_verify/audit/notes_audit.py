"""The audit of the two tutorial notes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tbp_verify.audit import degradation, long_lags, upper_layer
from tbp_verify.audit import first_note_errata as first_note
from tbp_verify.audit import second_note_errata as second_note
from tbp_verify.audit.closed_gates import ClosedGates, sweep_gate_biases
from tbp_verify.audit.cotangent_decay import CotangentDecay, measure_cotangent_decay
from tbp_verify.audit.online_learning import OnlineLearning, measure_online_learning
from tbp_verify.audit.plan import NotesPlan, derive_seeds
from tbp_verify.audit.tasks import make_benchmark_tasks
from tbp_verify.audit.training_comparison import RuleResult, run_training_comparisons
from tbp_verify.comparison.summaries import Summary, summarize_trees
from tbp_verify.core.arrays import Array
from tbp_verify.core.mapper import Mapper


@dataclass(frozen=True)
class Errata:
    """The effects of the errata in both notes."""

    effects: dict[str, Summary]
    weights: dict[str, int]  # the size of the stacked network's gradient, by sequence length
    starved_by_stale_use: list[str]  # blocks with a zero gradient


@dataclass(frozen=True)
class NotesAudit:
    """All results except those of claim 5, which depend on the machine."""

    plan: NotesPlan
    slips: Errata
    harm: degradation.Degradation
    long_lags: long_lags.LongLags
    closed_gates: ClosedGates
    carry: CotangentDecay
    upper_layer: upper_layer.UpperLayer
    online: list[OnlineLearning]

    @property
    def rule_results(self) -> list[RuleResult]:
        """The training result of every rule on every task."""
        tasks = [*(self.harm.tasks | self.long_lags.tasks).values(), self.upper_layer.training]
        return [*task.rules.values() for task in tasks]


def _measure_errata(seeds: Sequence[int]) -> Errata:
    effects = [first_note.measure_errata(seed) | second_note.measure_errata(seed) for seed in seeds]
    return Errata(
        summarize_trees(effects),
        second_note.count_gradient_entries(seeds[0]),
        second_note.find_zero_gradient_blocks(seeds[0]),
    )


def run_notes_audit(plan: NotesPlan, sunspots: Array, mapper: Mapper) -> NotesAudit:
    """Run the sweeps and the training comparisons of `plan`, in parallel through `mapper`."""
    seeds = derive_seeds(plan.seed, plan.draws)
    sweeps: list[Callable[[Sequence[int]], Any]] = [
        sweep_gate_biases,
        measure_cotangent_decay,
        _measure_errata,
        upper_layer.sweep_gains,
        *(partial(measure_online_learning, steps) for steps in plan.online_lengths),
    ]
    by_gate, decay, errata, by_gain, *online = mapper(lambda run: run(seeds), sweeps, "sweeps")

    benchmark_tasks, lag_tasks = make_benchmark_tasks(sunspots), long_lags.make_lag_tasks(plan.lags)
    task_rules = [(task, degradation.RULES) for task in benchmark_tasks]
    task_rules += [(task, long_lags.RULES) for task in lag_tasks]
    task_rules += [(upper_layer.TASK, upper_layer.RULES)]
    comparisons = run_training_comparisons(task_rules, plan, mapper)
    benchmarks = {task.name: comparisons[task.name] for task in benchmark_tasks}
    return NotesAudit(
        plan,
        errata,
        degradation.Degradation.from_tasks(benchmarks),
        long_lags.LongLags.from_tasks({task.name: comparisons[task.name] for task in lag_tasks}),
        ClosedGates.from_measurements(by_gate, benchmarks),
        decay,
        upper_layer.UpperLayer.from_measurements(by_gain, comparisons[upper_layer.TASK.name]),
        online,
    )

"""Online learning: the drift from the `tbp` gradient when the weights change at every step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tbp_verify.audit.verdicts import get_median_error, is_within_tolerance
from tbp_verify.comparison.divergence import Comparison, Divergence, compare, compute_divergence
from tbp_verify.comparison.summaries import Summary
from tbp_verify.core.arrays import flatten_blocks
from tbp_verify.gradients.traces import Traces
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe

LEARNING_RATES = (0.0001, 0.001, 0.01, 0.1, 1.0)


@dataclass(frozen=True)
class Drift(Summary):
    """The divergence of the summed online gradients at `rate` from `tbp` at fixed weights."""

    rate: float


@dataclass(frozen=True)
class OnlineLearning:
    """The drifts for one sequence length."""

    steps: int
    truncation: Summary  # `tbp` against `full`, at fixed weights
    drifts: list[Drift]  # in ascending order of rate

    @property
    def max_safe_rate(self) -> float | None:
        """The highest rate up to which every drift is within tolerance."""
        safe_drifts = takewhile(is_within_tolerance, self.drifts)
        return max((drift.rate for drift in safe_drifts), default=None)

    @property
    def crossover_rate(self) -> float | None:
        """The lowest rate at which the drift exceeds the truncation error."""
        truncation_error = get_median_error(self.truncation)
        for drift in self.drifts:
            error = get_median_error(drift)
            if truncation_error is not None and error is not None and error > truncation_error:
                return drift.rate
        return None


def _measure_drift(case: Case, offline: Comparison, rate: float) -> Divergence:
    assert case.targets is not None
    traces = Traces(case.params, model=case.model, rate=rate)
    for x, target in zip(case.inputs, case.targets, strict=True):
        traces.step(x, target)
    online_gradient = flatten_blocks(traces.gradient, offline.counted)
    return compute_divergence(online_gradient, flatten_blocks(offline.truncated, offline.counted))


def measure_online_learning(steps: int, seeds: Sequence[int]) -> OnlineLearning:
    """Measure the drift at each of `LEARNING_RATES`, on one random case per seed."""
    cases = [Recipe(steps=steps, seed=seed).case() for seed in seeds]
    comparisons = [compare(case, "tbp") for case in cases]
    drifts = []
    for rate in LEARNING_RATES:
        divergences = [_measure_drift(*pair, rate) for pair in zip(cases, comparisons, strict=True)]
        drifts.append(Drift(**vars(Summary.from_divergences(divergences)), rate=rate))
    return OnlineLearning(steps, Summary.from_divergences(comparisons), drifts)

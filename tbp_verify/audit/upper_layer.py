"""Claim 6: the effect of cutting the upper layer's recurrence in a stacked network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from tbp_verify.audit.tasks import make_recall_task
from tbp_verify.audit.training_comparison import RelativeImprovement, TrainingComparison
from tbp_verify.audit.verdicts import Verdict, is_within_tolerance
from tbp_verify.comparison.divergence import compare
from tbp_verify.comparison.summaries import Summary
from tbp_verify.models.recipes import Recipe

UPPER_CUT, LOWER_CUT = "cut:z.z", "cut:s.s"
RULES = ["full", UPPER_CUT]
GAINS = (0.25, 0.5, 1, 2, 4, 8)
RECALL_LAG = 3
TASK = replace(
    make_recall_task("stacked recall", RECALL_LAG),
    model="stacked-rnn",
    hidden=16,
    forget_bias=0,
    input_bias=0,
    update_count=400,
)


@dataclass(frozen=True)
class GainPoint:
    """The divergence of the input weights' gradient, with either layer's recurrence cut."""

    gain: float
    upper: Summary
    lower: Summary

    @property
    def name(self) -> str:
        return f"{self.gain:g}"


def sweep_gains(seeds: Sequence[int]) -> list[GainPoint]:
    """Measure both cuts at each of `GAINS`, on one random case per seed."""

    def measure_cut(rule: str, gain: float) -> Summary:
        cases = (Recipe("stacked-rnn", gain=gain, mask="last", seed=seed).case() for seed in seeds)
        return Summary.from_divergences([compare(case, rule).over("s.x") for case in cases])

    return [
        GainPoint(gain, measure_cut(UPPER_CUT, gain), measure_cut(LOWER_CUT, gain))
        for gain in GAINS
    ]


@dataclass(frozen=True)
class UpperLayer:
    """The results of claim 6, which holds where the upper cut's error exceeds the tolerance."""

    sweep: list[GainPoint]
    training: TrainingComparison
    against_full: RelativeImprovement
    verdict: Verdict

    @classmethod
    def from_measurements(cls, sweep: list[GainPoint], training: TrainingComparison) -> Self:
        is_small = {point.name: is_within_tolerance(point.upper) for point in sweep}
        findings = {name: None if small is None else not small for name, small in is_small.items()}
        verdict = Verdict.from_findings(findings)
        return cls(sweep, training, training.compare_with_full(UPPER_CUT), verdict)

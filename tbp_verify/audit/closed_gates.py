"""Claim 3: the gradient error of `tbp` as a function of the gates' activations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from tbp_verify.audit.instrumentation import compute_activations
from tbp_verify.audit.training_comparison import TrainingComparison
from tbp_verify.audit.verdicts import Spread, Verdict, is_within_tolerance
from tbp_verify.comparison.divergence import compare
from tbp_verify.comparison.summaries import Summary
from tbp_verify.core.arrays import compute_norm, flatten_blocks
from tbp_verify.models.recipes import Recipe

GATES = ("input", "forget", "output")
BIAS_SHIFTS = (-6, -4, -3, -2, -1, 0, 1, 2, 4, 6)


@dataclass(frozen=True)
class ShiftedGate(Summary):
    """The divergence of `tbp` in random cases, with `shift` added to one gate's bias."""

    shift: float
    openness: Spread  # the gate's mean activation
    widest: Spread  # the gate's peak activation
    norm: Spread  # of the full gradient


@dataclass(frozen=True)
class TrainedGates(Summary):
    """The divergence of `tbp` after training, with each gate's mean and peak activation."""

    openness: dict[str, Spread]
    widest: dict[str, Spread]


def _measure_shifted_gate(gate: str, shift: float, seeds: Sequence[int]) -> ShiftedGate:
    bias, comparisons, activations = f"{gate}.bias", [], []
    for seed in seeds:
        case = Recipe(seed=seed).case()
        case = case.replace(params=case.params | {bias: case.params[bias] + shift})
        comparisons.append(compare(case, "tbp"))
        activations.append(compute_activations(case)[gate])
    full_gradients = (flatten_blocks(result.full, result.counted) for result in comparisons)
    return ShiftedGate(
        **vars(Summary.from_divergences(comparisons)),
        shift=shift,
        openness=Spread.from_values(float(values.mean()) for values in activations),
        widest=Spread.from_values(float(values.max()) for values in activations),
        norm=Spread.from_values(map(compute_norm, full_gradients)),
    )


def sweep_gate_biases(seeds: Sequence[int]) -> dict[str, list[ShiftedGate]]:
    """Shift the bias of one gate at a time, from closed to open."""
    return {
        gate: [_measure_shifted_gate(gate, shift, seeds) for shift in BIAS_SHIFTS] for gate in GATES
    }


@dataclass(frozen=True)
class ClosedGates:
    """The results of claim 3, decided at each gate's lowest bias and after training by `tbp`."""

    sweeps: dict[str, list[ShiftedGate]]
    trained: dict[str, TrainedGates]
    verdict: Verdict

    @classmethod
    def from_measurements(
        cls, sweeps: dict[str, list[ShiftedGate]], tasks: Mapping[str, TrainingComparison]
    ) -> Self:
        findings = {gate: is_within_tolerance(points[0]) for gate, points in sweeps.items()}
        trained = {}
        for name, task in tasks.items():
            tbp = task.rules["tbp"]
            trained[name] = TrainedGates(
                **vars(tbp.alignment[-1]), openness=tbp.openness, widest=tbp.widest
            )
            findings[name] = is_within_tolerance(trained[name])
        return cls(sweeps, trained, Verdict.from_findings(findings))

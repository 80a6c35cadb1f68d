"""Claim 5: time and peak memory. They vary between runs, so they are stored outside `results`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from tbp_verify.audit.plan import NotesPlan
from tbp_verify.audit.verdicts import Verdict
from tbp_verify.core.arrays import Blocks
from tbp_verify.core.resource_usage import measure_peak_bytes, measure_seconds
from tbp_verify.gradients import gradient, traces
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe

NETWORK_SIZES = ((16, 1), (64, 16))  # (hidden units, batch size)
MAX_COST_RATIO = 2  # of the traces' time to that of BPTT, and of their memory across the lengths


@dataclass(frozen=True)
class Cost:
    """The time per step and the peak memory of one implementation, at each length."""

    seconds_a_step: list[float]
    bytes: list[int]


@dataclass(frozen=True)
class NetworkCosts:
    """The cost of each implementation for one network size."""

    hidden: int
    batch: int
    traces: Cost
    sweep: Cost  # the engine's backward pass under `tbp`
    bptt: Cost

    @property
    def memory_ratio(self) -> float:
        """The traces' peak memory relative to BPTT, on the longest sequence."""
        return self.traces.bytes[-1] / self.bptt.bytes[-1]

    @property
    def time_ratio(self) -> float:
        """The traces' time relative to BPTT. The median over the lengths discards an outlier."""
        return float(np.median(np.divide(self.traces.seconds_a_step, self.bptt.seconds_a_step)))

    @property
    def saves_memory(self) -> bool:
        is_bounded = self.traces.bytes[-1] <= MAX_COST_RATIO * self.traces.bytes[0]
        return is_bounded and self.memory_ratio <= 1

    def format_setting(self, resource: str) -> str:
        """Return the verdict's name for `resource`, which is "memory" or "time", at this size."""
        return f"{resource}, {self.hidden} units"


@dataclass(frozen=True)
class ResourceUsage:
    """The results of claim 5."""

    lengths: list[int]
    sizes: list[NetworkCosts]
    verdict: Verdict

    @classmethod
    def from_costs(cls, lengths: Sequence[int], sizes: list[NetworkCosts]) -> Self:
        memory = {size.format_setting("memory"): size.saves_memory for size in sizes}
        time = {size.format_setting("time"): size.time_ratio <= MAX_COST_RATIO for size in sizes}
        return cls(list(lengths), sizes, Verdict.from_findings(memory | time))


def compute_numpy_bptt(case: Case) -> Blocks:
    """Compute the full gradient of a `tbp-lstm` under the squared loss, as the timing baseline.

    It uses the same NumPy operations as the traces. The package's other implementations would
    confound the comparison: the engine is compiled, and the reference has autograd's overhead.

    Returns:
        The gradient by block.
    """
    assert case.targets is not None
    weights, ones = traces.join_blocks_by_gate(case.params), np.ones((case.batch, 1))
    h, c, history = case.state["h"], case.state["c"], []
    gradients = {gate: np.zeros_like(matrix) for gate, matrix in weights.items()}
    for x, target, loss_weight in zip(case.inputs, case.targets, case.mask, strict=True):
        gate_input = np.hstack([h, x, ones])
        gates = traces.compute_gate_activations(weights, gate_input)
        (i, _), (f, _), (g, _), (o, _) = gates
        previous_c, c = c, f * c + i * g
        h = o * c
        readout_input = np.hstack([h, ones])
        y, y_derivative = traces.compute_sigmoid(readout_input @ weights["readout"].T)
        readout_cotangent = loss_weight[:, None] * (y - target) * y_derivative
        gradients["readout"] += readout_cotangent.T @ readout_input
        loss_cotangent = readout_cotangent @ weights["readout"][:, :-1]
        history.append((gate_input, gates, previous_c, c, loss_cotangent))

    h_cotangent = c_cotangent = np.zeros_like(h)
    for gate_input, gates, previous_c, c, loss_cotangent in reversed(history):
        (i, i_derivative), (f, f_derivative), (g, g_derivative), (o, o_derivative) = gates
        h_cotangent = h_cotangent + loss_cotangent
        c_cotangent = c_cotangent + o * h_cotangent
        gate_cotangents = {
            "input": c_cotangent * g * i_derivative,
            "forget": c_cotangent * previous_c * f_derivative,
            "cell": c_cotangent * i * g_derivative,
            "output": h_cotangent * c * o_derivative,
        }
        h_cotangent, c_cotangent = np.zeros_like(h), f * c_cotangent
        for gate, cotangent in gate_cotangents.items():
            gradients[gate] += cotangent.T @ gate_input
            h_cotangent += cotangent @ weights[gate][:, : h.shape[1]]
    return traces.split_into_blocks(gradients)


def _measure_cost(implementation: Callable[[Case], object], cases: Sequence[Case]) -> Cost:
    return Cost(
        [measure_seconds(partial(implementation, case)) / case.steps for case in cases],
        [measure_peak_bytes(partial(implementation, case)) for case in cases],
    )


def measure_resource_usage(plan: NotesPlan) -> ResourceUsage:
    """Measure each implementation at each of `NETWORK_SIZES` and `plan.lengths`."""
    implementations = (traces.trace_gradient, partial(gradient, rule="tbp"), compute_numpy_bptt)
    sizes = []
    for hidden, batch in NETWORK_SIZES:
        make_recipe = partial(Recipe, hidden=hidden, batch=batch, seed=plan.seed)
        cases = [make_recipe(steps=length).case() for length in plan.lengths]
        costs = (_measure_cost(implementation, cases) for implementation in implementations)
        sizes.append(NetworkCosts(hidden, batch, *costs))
    return ResourceUsage.from_costs(plan.lengths, sizes)

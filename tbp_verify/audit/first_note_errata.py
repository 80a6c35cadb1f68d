"""The effect of each erratum in the first note.

The note's corrected update rules are those of `trace_gradient`. Each erratum is expressed as a
change to that gradient, or as the gradient of a modified case.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import autograd.numpy as anp
import numpy as np
from scipy.special import expit

from tbp_verify.audit.instrumentation import compute_activations
from tbp_verify.backends.stop_gradient import stop
from tbp_verify.comparison.divergence import Divergence, compute_divergence
from tbp_verify.core.arrays import Array, Blocks, flatten_blocks
from tbp_verify.gradients import gradient
from tbp_verify.gradients.engine.tape import Tape
from tbp_verify.gradients.traces import (
    TBP_LSTM,
    join_blocks_by_gate,
    split_into_blocks,
    trace_gradient,
)
from tbp_verify.models.builtin import MODELS
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe

_TRACED_GATES = ("input", "forget", "cell")
_CELL_GATES = (*_TRACED_GATES, "output")
_ALL_GATES = (*_CELL_GATES, "readout")
_FINAL_RULE_ERRATA = ("readout-sign", "output-sign", "readout-input", "forget-unnamed")


def _update_with_unsquashed_gradient(i: Any, f: Any, g: Any, o: Any, c: Any) -> tuple[Any, Any]:
    """Compute h = o·tanh(c), with the derivatives of h = o·c that the note's updates assume."""
    c = f * c + i * g
    return c, o * c + stop(o * anp.tanh(c) - o * c)


_SQUASHED_LSTM = replace(MODELS["lstm"], readout=TBP_LSTM.readout)
UNSQUASHED_GRADIENT_LSTM = replace(
    TBP_LSTM, stages=[replace(TBP_LSTM.stages[0], update=_update_with_unsquashed_gradient)]
)


def _compute_readout_cotangents(case: Case, hidden_states: Array) -> Array:
    """Return -e·y′ at each step, for a readout of `hidden_states`."""
    assert case.targets is not None
    y: Array = expit(hidden_states @ case.params["readout.h"].T + case.params["readout.bias"])
    return (y - case.targets) * y * (1 - y)


def compute_printed_gradient(case: Case, errata: Collection[str]) -> Blocks:
    """Return -Δw / α by the note's update rules, with `errata` left uncorrected."""
    matrices = join_blocks_by_gate(trace_gradient(case))
    if "readout-input" in errata:
        h = Tape(case).states["h"]
        cotangents = _compute_readout_cotangents(case, h[1:])
        matrices["readout"][:, :-1] = np.einsum("tbo,tbh->oh", cotangents, h[:-1])
    if "readout-sign" in errata:
        matrices["readout"] *= -1
    if "output-sign" in errata:
        matrices["output"] *= -1
    if "forget-unnamed" in errata:
        matrices["forget"].fill(0)
    if "input-for-output" in errata:
        matrices["output"] = matrices["input"]
    return split_into_blocks(matrices)


def compute_delayed_readout_gradient(case: Case) -> Blocks:
    """Return the cell's gradient when y(t) reads h(t-1) and its cotangent is applied to h(t)."""
    cotangents = _compute_readout_cotangents(case, Tape(case).states["h"][:-1])
    signals = {"h": cotangents @ case.params["readout.h"]}
    return gradient(case.replace(targets=None, signals=signals), "tbp")


def compute_step_jacobians(case: Case) -> dict[str, tuple[Array, Array]]:
    """Return ∂c(t)/∂h(t-1) and ∂h(t)/∂h(t-1) at the last step, as (printed, intended) pairs."""
    activations = compute_activations(case)
    i, f, g, o = (activations[gate][-1, 0, :, None] for gate in _CELL_GATES)
    previous_c, c = Tape(case).states["c"][-2:, 0, :, None]
    di = i * (1 - i) * case.params["input.h"]
    df = f * (1 - f) * case.params["forget.h"]
    dg = (1 - g * g) * case.params["cell.h"]
    do = o * (1 - o) * case.params["output.h"]
    dc = previous_c * df + g * di + i * dg
    return {
        "trace-equality": (np.diag(np.diag(previous_c * df + g * di)), dc),
        "chain-rule": (do + df + di, c * do + o * dc),
    }


def _compare_gates(printed: Blocks, intended: Blocks, gates: Collection[str]) -> Divergence:
    blocks = [block for block in intended if block.partition(".")[0] in gates]
    return compute_divergence(flatten_blocks(printed, blocks), flatten_blocks(intended, blocks))


def measure_errata(seed: int) -> dict[str, Divergence]:
    """Compare each printed quantity with the intended one, on one random case."""
    case = Recipe(TBP_LSTM, seed=seed).case()
    assert case.targets is not None
    intended = gradient(case, "tbp")

    def compare_printed(errata: Collection[str], gates: Collection[str]) -> Divergence:
        return _compare_gates(compute_printed_gradient(case, errata), intended, gates)

    def compare_with_variant(printed: Blocks, gates: Collection[str], **changes: Any) -> Divergence:
        return _compare_gates(printed, gradient(case.replace(**changes), "tbp"), gates)

    # A readout of h(t-1) is equivalent to a readout of h(t) with the targets one step earlier.
    shifted = {"inputs": case.inputs[:-1], "targets": case.targets[1:], "mask": None}
    delayed = compute_delayed_readout_gradient(case)
    unsquashed = gradient(case.replace(model=UNSQUASHED_GRADIENT_LSTM), "tbp")
    return {
        "control": compare_printed([], _ALL_GATES),
        "readout-sign": compare_printed(["readout-sign"], ["readout"]),
        "output-sign": compare_printed(["output-sign"], ["output"]),
        "half-loss": compare_with_variant(intended, _ALL_GATES, mask=2 * case.mask),
        "readout-input": compare_printed(["readout-input"], ["readout"]),
        "readout-delay": compare_with_variant(delayed, _CELL_GATES, **shifted),
        "forget-unnamed": compare_printed(["forget-unnamed"], _CELL_GATES),
        "input-for-output": compare_printed(["input-for-output"], ["output"]),
        # Without the traces, each loss reaches only the weights' use at its own step.
        "no-trace": _compare_gates(gradient(case, "window:1"), intended, _TRACED_GATES),
        "unsquashed": compare_with_variant(unsquashed, _CELL_GATES, model=_SQUASHED_LSTM),
        **{name: compute_divergence(*pair) for name, pair in compute_step_jacobians(case).items()},
        "as-printed": compare_printed(_FINAL_RULE_ERRATA, _ALL_GATES),
    }

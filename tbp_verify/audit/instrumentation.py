"""Intermediate values of the engine's forward and backward passes."""

import numpy as np

from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.core.rules import parse_rule
from tbp_verify.gradients.engine.backward_pass import BackwardPass
from tbp_verify.gradients.engine.tape import Tape
from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.architecture import Gate
from tbp_verify.models.case import Case


@np.errstate(all="ignore")
def _apply_activation(tape: Tape, gate: Gate) -> Array:
    return ACTIVATIONS[gate.activation].evaluate_array(tape.get_preactivations(gate.name))


def compute_activations(case: Case) -> Blocks:
    """Return the activation of each gate of the cell, with shape (T, B, units)."""
    tape = Tape(case)
    return {gate.name: _apply_activation(tape, gate) for _, gate in tape.forward.iter_stage_gates()}


def compute_outputs(case: Case) -> Array:
    """Return the readout at each step; under the cross-entropy loss, the logits."""
    tape, readout = Tape(case), case.model.gates[-1]
    if case.loss == "squared":
        return _apply_activation(tape, readout)
    return tape.get_preactivations(readout.name)


def compute_state_cotangents(case: Case, rule: str, state: str) -> Array:
    """Return the cotangent of `state` after each step, along the paths that `rule` keeps."""
    tape = Tape(case)
    backward_pass = BackwardPass(
        tape.sized_model, parse_rule(rule), signals=tuple(case.signals), record="states"
    )
    workspace = backward_pass.propagate_cotangents(tape)
    return workspace.get_history(backward_pass.plan.state_cotangents[state])

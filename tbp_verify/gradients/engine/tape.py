"""The recorded forward pass of a case, with the cotangents of its losses."""

import numpy as np

from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.gradients.engine.schedule import Workspace
from tbp_verify.gradients.engine.sized_model import get_sized_model
from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.architecture import BIAS, INPUT
from tbp_verify.models.case import Case
from tbp_verify.models.losses import LOSSES


class Tape:
    """The states and partial derivatives of every step. An overflow gives inf or NaN silently."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.sized_model = sized_model = get_sized_model(case)
        self.forward = forward = sized_model.forward
        sized_model.check_resource_limits(
            "the forward pass", float_count=sized_model.tape_float_count, pass_count=1
        )
        self.workspace = workspace = Workspace(sized_model.tape_allocation)
        blocks = [case.params[name] for name in forward.weights]
        np.concatenate(blocks, axis=None, out=workspace.vector)
        workspace[forward.external_inputs[INPUT]][:] = case.inputs.ravel()
        workspace[forward.external_inputs[BIAS]].fill(1)
        for slot, constant in forward.constants.items():
            workspace[slot][:] = constant
        for name, state in case.state.items():
            workspace[forward.states_before[name]][: state.size] = state.ravel()
        workspace.run_batched(forward.precompute)
        workspace.run_forward(forward.step)
        workspace.run_batched(forward.readout)
        self.readout_gradient = self._backpropagate_readout()

    @property
    def states(self) -> Blocks:
        """The history of each state: `states[name][t + 1]` is its value after step t."""
        slots = self.forward.states_before
        return {name: self.workspace.get_history(slot) for name, slot in slots.items()}

    def get_preactivations(self, gate: str) -> Array:
        """Return the (T, B, units) pre-activations of a gate or of the readout."""
        return self.workspace.get_history(self.forward.preactivations[gate])

    def _backpropagate_readout(self) -> Array:
        """Store each loss's state cotangents, and return the readout's gradient as one vector."""
        case, forward, workspace = self.case, self.forward, self.workspace
        readout = case.model.readout
        if readout is None or case.targets is None:
            for slot in forward.signals.values():
                workspace[slot].fill(0)
            return np.zeros(sum(case.params[block].size for block in forward.readout_gradient))
        with np.errstate(all="ignore"):
            z, activation = self.get_preactivations(readout.name), ACTIVATIONS[readout.activation]
            cotangent = LOSSES[case.loss].derivative(z, activation, case.targets)
            output_cotangent = workspace.get_history(forward.output_cotangent)
            np.multiply(cotangent, case.mask[..., None], out=output_cotangent)
        workspace.run_batched(forward.readout_backward)
        return np.concatenate([workspace[slot] for slot in forward.readout_gradient.values()])

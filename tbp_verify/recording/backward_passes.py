"""Backward passes over a recorded window, with any choice of gates open."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor

from tbp_verify.backends.tracking.gates import ANCHOR, Gate
from tbp_verify.core.errors import InputError, describe_exception
from tbp_verify.recording import distributed
from tbp_verify.recording.window import Gradients, Iteration, Window, add_gradient

# Halving the cotangents changes no rounding, and exposes a backward pass that clips them.
_LINEARITY_FACTOR = 0.5


class BackwardPasses:
    """Runs the script's own backward passes once more, and keeps the cotangent at each gate.

    Opening a gate then adds the backpropagation of that cotangent, so no loss or readout is
    differentiated again, and a small difference keeps its precision.

    Raises:
        InputError: If the recomputed gradient is not the one that the script's calls produced.
    """

    def __init__(
        self, window: Window, parameters: dict[int, Tensor], gates: Collection[Gate]
    ) -> None:
        self._parameters, self._gates = parameters, gates
        self._scale = _LINEARITY_FACTOR * min(each.loss_scale for each in window.iterations)
        groups: dict[frozenset[int] | None, list[Iteration]] = defaultdict(list)
        for iteration in window.iterations:
            groups[iteration.input_ids].append(iteration)
        self._stopped: dict[frozenset[int] | None, dict[Gate, list[Tensor]]] = {}
        self.script_gradient: Gradients = {}
        for input_ids, iterations in groups.items():
            outputs = [output for each in iterations for output in each.outputs]
            cotangents = [
                c * (self._scale / each.loss_scale) for each in iterations for c in each.cotangents
            ]
            self._open_gates({gate: [] for gate in gates})
            self._accumulate_gradient(self.script_gradient, outputs, cotangents, input_ids)
            self._stopped[input_ids] = {gate: list(gate.mailbox) for gate in gates}
        self._complete_gradient(self.script_gradient, is_averaged=False)
        self._validate_against(window)
        distributed.average_in_place(self.script_gradient.values())

    def compute_increment(self, opened: Collection[Gate]) -> Gradients:
        """Return what the gradient gains when `opened` let their cotangents through."""
        increment: Gradients = {}
        for input_ids, stopped in self._stopped.items():
            if any(stopped[gate] for gate in opened):
                self._open_gates({gate: stopped[gate] for gate in opened})
                outlets = [gate.outlet for gate in opened]
                self._accumulate_gradient(increment, outlets, outlets, input_ids)
        return self._complete_gradient(increment, is_averaged=True)

    def _open_gates(self, cotangents: dict[Gate, list[Tensor]]) -> None:
        for gate in self._gates:
            gate.is_receiving, gate.mailbox[:] = gate in cotangents, cotangents.get(gate, ())

    def _accumulate_gradient(
        self,
        total: Gradients,
        outputs: Sequence[Tensor],
        cotangents: Sequence[Tensor],
        input_ids: frozenset[int] | None,
    ) -> None:
        keys = [key for key in self._parameters if input_ids is None or key in input_ids]
        inputs = [self._parameters[key] for key in keys]
        frozen = [parameter for parameter in inputs if not parameter.requires_grad]
        try:
            _set_requires_grad(frozen, True)
            # One thread completes each inlet before its outlet, on any mix of devices.
            with torch.autograd.set_multithreading_enabled(False):
                *gradients, _ = torch.autograd.grad(
                    outputs, [*inputs, ANCHOR], cotangents, retain_graph=True, allow_unused=True
                )
        except RuntimeError as error:
            raise InputError(
                f"the recorded graph cannot be differentiated again: {describe_exception(error)}"
            ) from error
        finally:
            _set_requires_grad(frozen, False)
        for key, gradient in zip(keys, gradients, strict=True):
            if gradient is not None:
                add_gradient(total, key, gradient, 1 / self._scale)

    def _complete_gradient(self, gradients: Gradients, *, is_averaged: bool) -> Gradients:
        """Add the missing zeros, and put the entries in the order of the parameters."""
        for key, parameter in self._parameters.items():
            if key not in gradients:
                add_gradient(gradients, key, torch.zeros_like(parameter), 1)
            gradients[key] = gradients.pop(key)
        if is_averaged:
            distributed.average_in_place(gradients.values())
        return gradients

    def _validate_against(self, window: Window) -> None:
        expected = self._complete_gradient(window.script_gradient, is_averaged=False)
        difference = compute_norms(
            g - expected[key] for key, g in self.script_gradient.items()
        ).norm()
        relative_error = float(
            difference / compute_norms(expected[key] for key in self._parameters).norm()
        )
        dtypes = window.store.dtypes | {parameter.dtype for parameter in self._parameters.values()}
        epsilon = max(torch.finfo(t).eps for t in dtypes if t.is_floating_point or t.is_complex)
        worst_error = max(distributed.gather_union([relative_error]))
        if worst_error > epsilon**0.5:
            raise InputError(
                f"the recomputed gradient differs from the script's by {worst_error:.2g} of its "
                "norm, so no figure would be reliable. A hook or a custom function may clip the "
                "gradient, draw noise or read a value that has changed since, or the script may "
                "backpropagate through a graph after it updates the weights"
            )


def compute_norms(tensors: Iterable[Tensor]) -> Tensor:
    """Return the Euclidean norm of each tensor, in float64 on the host."""
    norms = [torch.linalg.vector_norm(tensor).cpu() for tensor in tensors]
    return torch.stack(norms).double()


def _set_requires_grad(parameters: Iterable[Tensor], requires_grad: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(requires_grad)

"""Copy one call of a recurrent module to float64, and convert it to a verified `Case`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from tbp_verify.backends.arrays import to_numpy
from tbp_verify.backends.torch_internals import get_rnn_weight_names
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.gradients.engine.tape import Tape
from tbp_verify.io.weight_layout import RecurrentWeights
from tbp_verify.models.case import Case


class VerifiedPass(NamedTuple):
    """A recorded pass whose float64 forward values match the module's."""

    layers: RecurrentWeights
    case: Case
    drift: float  # the maximum relative difference of those forward values


def flatten_outputs(result: Any) -> list[Tensor]:
    """Return a module's result as `[output, h_n]` or `[output, h_n, c_n]`."""
    output, state = result
    return [output.data if isinstance(output, PackedSequence) else output, *_to_tensor_list(state)]


def _to_tensor_list(state: Any) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)


class ModuleCall:
    """The inputs, outputs and output cotangents of one call.

    Sequences are stored as (T, B, units) in the caller's order. Packed ones are padded at the end.
    """

    def __init__(self, module: nn.RNNBase, input: Any, hx: Any, result: Any) -> None:
        self._layers = _copy_weights(module)
        self._batch_first = module.batch_first
        is_packed = isinstance(input, PackedSequence)
        self._packing = input[1:] if is_packed else None
        self._inputs = self._copy_sequence(input.data if is_packed else input)
        self.step_count, self.batch_size, _ = self._inputs.shape
        self._lengths = np.full(self.batch_size, self.step_count)
        if is_packed:
            self._lengths = pad_packed_sequence(input)[1].numpy()
        initial_states = [] if hx is None else _to_tensor_list(hx)
        self._initial_states = [self._copy_state(state) for state in initial_states]
        output, *final_states = flatten_outputs(result)
        self._output = self._copy_sequence(output)
        self._final_states = [self._copy_state(state) for state in final_states]
        self._epsilon = _get_coarsest_epsilon(output)
        self._shapes = [tensor.shape for tensor in (output, *final_states)]

    def get_step_indices(self) -> list[Tensor]:
        """Return the time step of each entry of the output and of the final states."""
        steps = torch.arange(self.step_count, device="cpu")
        if self._packing:
            steps = steps.repeat_interleave(self._packing[0])
        elif len(self._shapes[0]) == 3 and not self._batch_first:
            steps = steps[:, None]
        indices = [steps, *[torch.from_numpy(self._lengths - 1)] * (len(self._shapes) - 1)]
        return [x[..., None].expand(shape) for x, shape in zip(indices, self._shapes, strict=True)]

    def record_cotangents(self, cotangents: Sequence[Tensor | None]) -> None:
        """Store the cotangent of each tensor of `flatten_outputs`. None means zero."""
        if torch.is_grad_enabled():
            raise InputError(
                "the backward pass has create_graph=True, and watch does not support higher-order "
                "gradients; watch a first-order loss, with a plain backward()"
            )
        output, *final_states = cotangents
        self._output_cotangent = (
            np.zeros_like(self._output) if output is None else self._copy_sequence(output)
        )
        self._final_cotangents = [
            np.zeros_like(state) if cotangent is None else self._copy_state(cotangent)
            for cotangent, state in zip(final_states, self._final_states, strict=True)
        ]

    def verify_pass(self) -> VerifiedPass:
        """Build the case, and raise `InputError` unless it reproduces the module's outputs."""
        if not all(np.isfinite(x).all() for x in [self._output_cotangent, *self._final_cotangents]):
            raise InputError(
                "the cotangent of the module's output is not finite; check the loss, and under a "
                "GradScaler lower the scale or watch the unscaled loss"
            )
        layers = self._layers
        signals = {layers.output_state: self._output_cotangent.copy()}
        for name, cotangent in layers.unstack_state(self._final_cotangents).items():
            if cotangent.any():
                signal = signals.setdefault(name, np.zeros((self.step_count, *cotangent.shape)))
                signal[self._lengths - 1, np.arange(self.batch_size)] += cotangent
        model, state = layers.build_model(), layers.unstack_state(self._initial_states)
        case = Case(model, layers.to_blocks(), self._inputs, state=state, signals=signals)
        drift, max_drift = self._compute_drift(case), math.sqrt(self._epsilon)
        if not drift <= max_drift:
            raise InputError(
                f"the float64 forward values differ from the module's by a relative {drift:.1e}, "
                f"and its precision allows {max_drift:.1e}; if rounding errors grow along the "
                "sequence, watch a shorter one, or a .double() copy of the model without autocast"
            )
        return VerifiedPass(layers, case, drift)

    def __str__(self) -> str:
        return f"{self._layers.build_model().name}, T={self.step_count}, B={self.batch_size}"

    @np.errstate(all="ignore")
    def _compute_drift(self, case: Case) -> float:
        states = Tape(case).states
        is_unpadded = np.arange(case.steps)[:, None] < self._lengths
        histories = {name: history[1:][is_unpadded] for name, history in states.items()}
        output_name = self._layers.output_state
        differences = [(output_name, histories[output_name] - self._output[is_unpadded])] + [
            (name, states[name][self._lengths, np.arange(case.batch)] - final_state)
            for name, final_state in self._layers.unstack_state(self._final_states).items()
        ]
        relative_errors = [
            np.abs(difference).max() / np.abs(histories[name]).max()
            for name, difference in differences
            if difference.any()
        ]
        return float(np.max(relative_errors, initial=0))

    def _copy_sequence(self, tensor: Tensor) -> Array:
        if self._packing:
            tensor, _ = pad_packed_sequence(PackedSequence(tensor.detach(), *self._packing))
        elif tensor.ndim == 2:
            return to_numpy(tensor)[:, None]
        elif self._batch_first:
            return to_numpy(tensor).swapaxes(0, 1)
        return to_numpy(tensor)

    def _copy_state(self, tensor: Tensor) -> Array:
        return to_numpy(tensor).reshape(len(tensor), -1, tensor.shape[-1])


def _copy_weights(module: nn.RNNBase) -> RecurrentWeights:
    if module.training and module.dropout and module.num_layers > 1:
        raise InputError(
            f"dropout={module.dropout} between the layers is active, and its masks cannot be "
            "recorded; set the module's dropout to 0 or call its eval() during watch, or use "
            "tbp_verify.unroll"
        )
    parameters = dict(module.named_parameters())
    if mismatched := sorted(parameters.keys() ^ get_rnn_weight_names(module)):
        raise InputError(
            f"the module's parameters differ from its weights ({', '.join(mismatched)}), as under "
            "weight_norm, pruning or tying; copy the weights that it computes into a plain "
            "module and watch that, or use tbp_verify.unroll"
        )
    return RecurrentWeights(
        {name: to_numpy(parameter) for name, parameter in parameters.items()},
        getattr(module, "nonlinearity", None),
        frozen=[name for name, parameter in parameters.items() if not parameter.requires_grad],
    )


def _get_coarsest_epsilon(output: Tensor) -> float:
    """Return the machine epsilon of the lowest precision that the module may have used."""
    device, dtypes = output.device.type, [output.dtype]
    if output.dtype != torch.float64:
        if torch.is_autocast_enabled(device):
            dtypes.append(torch.get_autocast_dtype(device))
        if device == "cuda":  # cuDNN multiplies float32 as TF32, which has float16's mantissa
            dtypes.append(torch.float16)
    return float(max(torch.finfo(dtype).eps for dtype in dtypes))

"""Convert between PyTorch's layout of recurrent weights and a model's parameter blocks."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import count, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tbp_verify.core.arrays import Array, Blocks, to_float_array
from tbp_verify.core.errors import InputError
from tbp_verify.models.architecture import BIAS, INPUT, Model
from tbp_verify.models.builtin import make_layer_suffixes, stack

# Each cell's gates, in the order of their rows in PyTorch's parameters.
_LSTM_GATES = ("input", "forget", "cell", "output")
_GRU_GATES = ("reset", "update", "new")
_RNN_GATES = ("h",)


class GateSlice(NamedTuple):
    """One gate's rows of a PyTorch parameter. A gate's two biases map to the same block."""

    layer: int
    gate: str
    block: str


class RecurrentWeights:
    """The weights of an `nn.LSTM`, `nn.GRU` or `nn.RNN`. Their shapes determine the cell type.

    Args:
        weights: The parameters, keyed as in the module's state dict.
        nonlinearity: "tanh" or "relu". Only an `nn.RNN` needs it.
        frozen: The names of the parameters that are not trained.
    """

    def __init__(
        self,
        weights: Mapping[str, ArrayLike],
        nonlinearity: str | None = None,
        frozen: Collection[str] = (),
    ) -> None:
        self.weights = {name: to_float_array(value, name) for name, value in weights.items()}
        self.frozen = sorted(frozen)
        self.layer_count = next(k for k in count(1) if f"weight_ih_l{k}" not in weights)
        self.has_bias, self.has_projection = "bias_ih_l0" in weights, "weight_hr_l0" in weights
        self.suffixes = make_layer_suffixes(self.layer_count)
        self.output_state = f"h{self.suffixes[-1]}"

        rows, self.input_size = self._get_matrix("weight_ih_l0").shape
        self.output_size = self._get_matrix("weight_hh_l0").shape[1]
        self.hidden_size = (
            self._get_matrix("weight_hr_l0").shape[1] if self.has_projection else self.output_size
        )
        self.cell, gates = self._identify_cell(rows / self.hidden_size, nonlinearity)
        self.gate_slices = dict(self._list_gate_slices(gates))
        self._validate_shapes()

    def build_model(self, *, readout: bool = False) -> Model:
        """Return the model with the same cell type and layer count."""
        return stack(self.cell, self.layer_count, bias=self.has_bias, readout=readout)

    def to_blocks(self) -> Blocks:
        """Return the weights as the `params` of a case."""
        terms = defaultdict(list)
        for name, slices in self.gate_slices.items():
            for gate_slice, rows in zip(
                slices, np.split(self.weights[name], len(slices)), strict=True
            ):
                terms[gate_slice.block].append(rows)
        return {block: np.sum(parts, axis=0) for block, parts in terms.items()}

    def to_torch_layout(self, gradient: Blocks) -> Blocks:
        """Convert a gradient by block to the keys and shapes of the weights."""
        return {
            name: np.concatenate(
                [gradient[gate_slice.block] for gate_slice in self.gate_slices[name]]
            )
            for name in self.weights
        }

    def unstack_state(self, stacks: list[Array]) -> Blocks:
        """Convert PyTorch's `[h]` or `[h, c]`, each (layers, B, size), to the model's state."""
        return {
            f"{letter}{suffix}": value
            for letter, values in zip("hc", stacks, strict=False)
            for suffix, value in zip(self.suffixes, values, strict=True)
        }

    def is_equal(self, other: RecurrentWeights) -> bool:
        """Return whether `other` has the same layout, frozen parameters and values."""
        return (
            self.cell == other.cell
            and self.frozen == other.frozen
            and self.gate_slices == other.gate_slices
            and all(np.array_equal(self.weights[key], other.weights[key]) for key in self.weights)
        )

    def _get_matrix(self, name: str) -> Array:
        if name not in self.weights or self.weights[name].ndim != 2 or not self.weights[name].size:
            raise InputError(f"the layer has no matrix {name}; it has {', '.join(self.weights)}")
        return self.weights[name]

    def _identify_cell(
        self, gate_count: float, nonlinearity: str | None
    ) -> tuple[str, tuple[str, ...]]:
        if gate_count == len(_LSTM_GATES):
            return "projected-lstm" if self.has_projection else "lstm", _LSTM_GATES
        if self.has_projection or gate_count not in (len(_GRU_GATES), len(_RNN_GATES)):
            raise InputError(
                f"weight_ih_l0 has {gate_count:g} rows for each of {self.hidden_size} units; "
                "an LSTM has 4, a GRU 3 and a plain RNN 1, and only an LSTM has a projection"
            )
        if gate_count == len(_GRU_GATES):
            return "gru", _GRU_GATES
        if nonlinearity is None:
            raise InputError(
                "a plain RNN's weights do not record whether it uses tanh or relu; "
                "pass --nonlinearity tanh or --nonlinearity relu"
            )
        return "relu-rnn" if nonlinearity == "relu" else "rnn", _RNN_GATES

    def _list_gate_slices(self, gates: tuple[str, ...]) -> Iterator[tuple[str, list[GateSlice]]]:
        # A GRU's reset gate scales the recurrent half of its new gate, which has its own blocks.
        recurrent_gates = ["recall" if gate == "new" else gate for gate in gates]
        layer_input = INPUT
        for layer, suffix in enumerate(self.suffixes):
            state = f"h{suffix}"
            blocks = {"weight_ih": (gates, layer_input), "weight_hh": (recurrent_gates, state)}
            if self.has_bias:
                blocks |= {"bias_ih": (gates, BIAS), "bias_hh": (recurrent_gates, BIAS)}
            for kind, (targets, source) in blocks.items():
                names = (f"{target}{suffix}.{source}" for target in targets)
                yield f"{kind}_l{layer}", list(map(GateSlice, repeat(layer), gates, names))
            if self.has_projection:
                block = f"projection{suffix}.m{suffix}"
                yield f"weight_hr_l{layer}", [GateSlice(layer, "projection", block)]
            layer_input = state

    def _validate_shapes(self) -> None:
        if mismatched := sorted(self.gate_slices.keys() ^ self.weights.keys()):
            problem = "has an extra" if mismatched[0] in self.weights else "lacks"
            raise InputError(
                f"the layer {problem} {mismatched[0]}, so it is not a standard PyTorch {self.cell}"
            )
        sizes = [self.hidden_size, self.output_size] if self.has_projection else [self.hidden_size]
        shapes = self.build_model().compute_block_shapes(
            self.input_size, sizes * self.layer_count, 0
        )
        for name, slices in self.gate_slices.items():
            rows, *columns = shapes[slices[0].block]
            if self.weights[name].shape != (expected := (len(slices) * rows, *columns)):
                raise InputError(
                    f"{name} has shape {self.weights[name].shape}; expected {expected}, "
                    "given the layer's other weights"
                )

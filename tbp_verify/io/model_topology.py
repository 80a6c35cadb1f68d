"""Identify the recurrent layer and its readout among a file's tensors.

A state dict does not record how modules are connected. If another module's shapes would fit between
the layer and the loss, the error names the option that resolves the ambiguity.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core.arrays import Array, to_float_array
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list
from tbp_verify.io.arrays import MAX_LISTED_NAMES, Tensors, convert_to_float64, format_names
from tbp_verify.io.modules import Module, group_modules
from tbp_verify.io.weight_layout import RecurrentWeights

_USE_UNROLL = "pass one step of the model to tbp_verify.unroll"
_USE_SIGNAL = "pass the loss's gradient with respect to the layer's output as --signal"


class ModelTopology:
    """A file's recurrent layer, and its possible connections to the other modules.

    Args:
        tensors: The file's tensors, by dotted name.
        name: The value of `--layer`, or None if the file has one recurrent layer.
        nonlinearity: The value of `--nonlinearity`.
        ignored: The values of `--ignore`: modules that are not between the layer and the loss.
    """

    def __init__(
        self, tensors: Tensors, name: str | None, nonlinearity: str | None, ignored: Sequence[str]
    ) -> None:
        modules = group_modules(_drop_ignored_tensors(tensors, ignored))
        recurrent = [module for module in modules if module.is_recurrent]
        if not recurrent:
            raise InputError(
                "the file has no PyTorch recurrent layer, with a name like weight_ih_l0 or "
                f"weight_ih. It has {_format_shapes(tensors)}. If those have PyTorch's layout "
                f"under other names, rename them with --map OLD=NEW; if not, {_USE_UNROLL}"
            )
        layer = _select_module(name, recurrent, "--layer", "recurrent layers")
        self.layer_name = layer.name
        self._other_modules = [module for module in modules if module is not layer]
        self._validate_standard_layer(layer)
        weights = {key: _convert_weights(tensor, key) for key, tensor in layer.tensors.items()}
        self.layers = RecurrentWeights(weights, nonlinearity)

    def validate_single_recurrence(self) -> None:
        """Reject a recurrent layer downstream, whose truncation would change our cotangents."""
        consumers = self._find_consumers(self._other_modules)
        sizes = {size for module in consumers for size in module.output_sizes}
        indirect_consumers = [
            module
            for module in self._other_modules
            if module.input_sizes & sizes and self.layers.input_size not in module.output_sizes
        ]
        downstream = consumers + indirect_consumers
        if names := sorted({module.name for module in downstream if module.is_recurrent}):
            raise InputError(
                f"{format_names(names)} could be another recurrent layer between "
                f"{self.layer_name!r} and the loss, which chunks would also truncate. If so, "
                f"{_USE_UNROLL}; if not, pass --ignore NAME"
            )

    def load_readout(self, name: str | None) -> tuple[str, Array, Array]:
        """Return the name, weight and bias of the readout `name`, or else of the only candidate."""
        readout = self._find_readout(name)
        weight = _convert_weights(readout.tensors["weight"], f"{readout.name}.weight")
        bias = readout.tensors.get("bias", np.zeros(len(weight)))
        if bias.shape != (len(weight),):
            raise InputError(
                f"{readout.name}.bias has shape {bias.shape}; expected {(len(weight),)}"
            )
        if extra_keys := sorted(readout.tensors.keys() - {"weight", "bias"}):
            raise InputError(
                f"{readout.name!r} also has {format_names(extra_keys)}, so it is quantised or "
                f"not a linear layer; save its weights as floats, or {_USE_SIGNAL}"
            )
        others = [module for module in self._other_modules if module is not readout]
        self._validate_direct_connection(readout, others)
        if name is None:
            self._validate_inferred_readout(readout, others)
        return readout.name, weight, _convert_weights(bias, f"{readout.name}.bias")

    def _validate_standard_layer(self, layer: Module) -> None:
        """Reject a layer that is bidirectional or has tensors that PyTorch's layers lack."""
        if any(key.endswith("_reverse") for key in layer.tensors):
            raise InputError(
                f"layer {layer.name!r} is bidirectional, so chunks would change its forward "
                "values; save one direction of one layer alone to measure it"
            )
        nested_names = [
            module.name if module.name != layer.name else f"{module.name}.{key}"
            for module in self._other_modules
            for key in module.tensors
            if _is_inside_layer(module, layer)
        ]
        if nested_names:
            raise InputError(
                f"layer {layer.name!r} also has {format_names(dict.fromkeys(nested_names))}, like "
                "a cell with normalisation, peepholes or quantised weights. If they belong to the "
                f"cell, {_USE_UNROLL}; if not, pass --ignore NAME"
            )

    def _find_consumers(self, modules: list[Module]) -> list[Module]:
        """Return the modules whose input could be the layer's output, or two such concatenated."""
        size = self.layers.output_size
        return [
            module
            for module in modules
            if size in module.input_sizes
            or (2 * size in module.input_sizes and size in module.output_sizes)
        ]

    def _find_readout(self, name: str | None) -> Module:
        size = self.layers.output_size
        candidates = [
            other for other in self._other_modules if other.is_linear and size in other.input_sizes
        ]
        if not candidates:
            raise InputError(
                "--targets needs a linear readout, and the file has no matrix NAME.weight with "
                f"{size} columns; rename one with --map OLD=NEW, or {_USE_SIGNAL}"
            )
        # Of an embedding and the readout that is tied to it, only the readout can have a bias.
        biased = [module for module in candidates if "bias" in module.tensors]
        candidates = [
            module
            for module in candidates
            if "bias" in module.tensors
            or not any(_have_tied_weights(module, other) for other in biased)
        ]
        return _select_module(name, candidates, "--readout", "possible readouts")

    def _validate_direct_connection(self, readout: Module, others: list[Module]) -> None:
        """Reject any module whose shapes fit between the layer and the loss, except `readout`."""
        output_size = len(readout.tensors["weight"])
        for module in others:
            if list(module.tensors) == ["bias"] and module.tensors["bias"].shape == (output_size,):
                raise InputError(
                    f"{module.name}.bias has no weight, as when a readout is tied to an embedding. "
                    f"If so, pass --map {readout.name}.weight={module.name}.weight; if not, "
                    "pass --ignore NAME"
                )
        intermediates = [
            *(m for m in self._find_consumers(others) if not self._is_unrelated_linear(m, others)),
            *(m for m in others if m.is_elementwise and m.input_sizes <= {output_size}),
        ]
        if intermediates:
            raise InputError(
                f"{format_names(sorted({other.name for other in intermediates}))} could be "
                f"between {self.layer_name!r} and the loss, besides the readout {readout.name!r}. "
                f"If so, {_USE_SIGNAL}, or {_USE_UNROLL}; if not, pass --ignore NAME"
            )

    def _is_unrelated_linear(self, module: Module, others: list[Module]) -> bool:
        """Return whether `module` is an embedding or a head whose output cannot reach the loss."""
        if not module.is_linear:
            return False
        rows, columns = module.tensors["weight"].shape
        if "bias" not in module.tensors and any(
            _have_tied_weights(module, other) for other in self._other_modules
        ):
            return True
        # One row could compute attention scores. Gated and attention layers split their rows.
        split_sizes = {rows // parts for parts in (1, 2, 3) if rows % parts == 0}
        has_consumer = any(
            other is not module
            and not other.is_recurrent
            and split_sizes & (other.input_sizes - {columns})
            for other in others
        )
        return rows not in (1, self.layers.output_size) and not has_consumer

    def _validate_inferred_readout(self, readout: Module, others: list[Module]) -> None:
        """Reject an inferred readout that could be an embedding or the first of several layers."""
        if downstream := [
            module.name for module in others if module.input_sizes & readout.output_sizes
        ]:
            ambiguity = f"may feed {format_names(downstream)}"
        elif "bias" not in readout.tensors and self.layers.input_size == self.layers.output_size:
            ambiguity = "may be an embedding"
        else:
            return
        raise InputError(
            f"{readout.name!r} {ambiguity}; if it is the whole readout, pass --readout NAME; "
            f"if not, {_USE_SIGNAL}"
        )


def _drop_ignored_tensors(tensors: Tensors, ignored: Sequence[str]) -> Tensors:
    dropped = set()
    for name in (name for option in ignored for name in option.split(",")):
        if not (keys := {key for key in tensors if f"{key}.".startswith(f"{name}.")}):
            raise InputError(f"--ignore {name!r} matches none of {format_names(tensors)}")
        dropped |= keys
    return {key: tensor for key, tensor in tensors.items() if key not in dropped}


def _is_inside_layer(module: Module, layer: Module) -> bool:
    """Return whether `module` is nested in `layer`, and is not a readout or a recurrent layer."""
    has_matrix = np.ndim(module.tensors.get("weight", 0)) > 1
    if module.is_recurrent or (has_matrix and module.name != layer.name):
        return False
    if layer.name:
        return f"{module.name}.".startswith(f"{layer.name}.")
    # At the top level, other arrays may be unrelated to the layer.
    return any("weight" in key or "scale" in key for key in [module.name, *module.tensors])


def _have_tied_weights(first: Module, second: Module) -> bool:
    return (
        first is not second
        and second.is_linear
        and np.array_equal(first.tensors["weight"], second.tensors["weight"])
    )


def _select_module(
    name: str | None, candidates: list[Module], option: str, description: str
) -> Module:
    """Return the candidate called `name`, or the only candidate if `name` is None."""
    by_name = {module.name: module for module in candidates}
    if name is None and len(candidates) == 1:
        return candidates[0]
    if name is None or name not in by_name:
        problem = (
            f"select one with {option}" if name is None else f"{option} {name!r} is not among them"
        )
        raise InputError(f"the file's {description} are {format_names(by_name)}; {problem}")
    return by_name[name]


def _convert_weights(tensor: NDArray[Any], name: str) -> Array:
    if tensor.dtype.kind in "biu":
        raise InputError(
            f"{name} has dtype {tensor.dtype}, like quantised weights with an unknown scale; "
            "save the dequantised weights as floats"
        )
    return to_float_array(convert_to_float64(tensor, name), name)


def _format_shapes(tensors: Tensors) -> str:
    shapes = [f"{name!r} {tensor.shape}" for name, tensor in tensors.items()]
    return format_list(shapes, MAX_LISTED_NAMES) if shapes else "no arrays"

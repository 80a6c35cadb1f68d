"""Determines which of a user's parameters are trained."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tbp_verify.backends.arrays import (
    describe_value,
    get_epsilon,
    is_array,
    is_instance_of_loaded_type,
    is_module,
    is_torch,
)
from tbp_verify.core.errors import InputError
from tbp_verify.core.trees import Tree

# The untrained collections that Flax's `variables` and a `TrainState` hold beside their `params`.
_FLAX_COLLECTION_PATTERN = re.compile(r"(.*\.|)(batch_stats|cache|intermediates|opt_state)\.")


class Parameters:
    """An `nn.Module`, or a tree of PyTorch tensors, JAX arrays or NumPy arrays.

    Attributes:
        original: `params` as the user passed it.
        leaves: Every leaf, by name.
        canonical_names: For each name of a trained leaf, its first name. Tied tensors share one.
        trained: The floating-point leaves that are not frozen, by canonical name. In a tree in
            which no tensor requires a gradient, as `torch.func` takes it, none is frozen.
    """

    def __init__(self, params: Any) -> None:
        self.original = params
        self._tree = None if is_module(params) else Tree(params, "params")
        self.leaves: dict[str, Any] = (
            self._tree.leaves
            if self._tree
            else dict(params.named_parameters(remove_duplicate=False))
        )
        if any(map(is_module, self.leaves.values())):
            raise InputError(
                "params holds several modules; put them in an nn.ModuleList or nn.ModuleDict"
            )
        floats = {name: leaf for name, leaf in self.leaves.items() if get_epsilon(leaf)}
        for name in _find_conventionally_untrained(params, self.leaves) if self._tree else ():
            floats.pop(name, None)
        unfrozen = {name: leaf for name, leaf in floats.items() if _requires_grad(leaf)}
        trained = unfrozen if unfrozen or not self._tree else floats
        first_names: dict[int, str] = {}
        self.canonical_names = {
            name: first_names.setdefault(id(leaf), name) if is_torch(leaf) else name
            for name, leaf in trained.items()
        }
        self.trained = {name: trained[name] for name in self.canonical_names.values()}
        if not self.trained:
            raise InputError(
                f"params, {describe_value(params)}, holds no trained numbers; pass an nn.Module "
                "with a parameter that requires a gradient, an array of floats, or a tree of them"
            )

    def replace_trained(self, values: Mapping[str, Any]) -> Any:
        """Return the tree with `values` as its trained leaves. A module is returned unchanged."""
        if self._tree is None:
            return self.original
        return self._tree.replace_leaves(
            {name: values[canonical] for name, canonical in self.canonical_names.items()}
        )


def _requires_grad(leaf: Any) -> bool:
    return is_torch(leaf) and leaf.requires_grad


def _is_nnx_statistic(node: Any) -> bool:
    is_variable = is_instance_of_loaded_type(node, "flax.nnx", "Variable")
    return is_variable and not is_instance_of_loaded_type(node, "flax.nnx", "Param")


def _has_training_convention(node: Any) -> bool:
    return _is_nnx_statistic(node) or is_instance_of_loaded_type(node, "equinox", "Module")


def _find_conventionally_untrained(params: Any, names: Collection[str]) -> Iterator[str]:
    """Yield what Flax holds outside `params` or a `Param`, and Equinox's floats, such as a rate."""
    for match in filter(None, map(_FLAX_COLLECTION_PATTERN.match, names)):
        if any(name.startswith(f"{match[1]}params.") for name in names):
            yield match.string
    for prefix, node in Tree(params, "", _has_training_convention).leaves.items():
        for name, leaf in Tree(node, "").leaves.items() if _has_training_convention(node) else ():
            if _is_nnx_statistic(node) or not is_array(leaf):
                yield f"{prefix}.{name}" if prefix else name

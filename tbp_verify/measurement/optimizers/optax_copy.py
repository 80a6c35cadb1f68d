"""Float64 copies of an Optax transformation's state."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from numpy.typing import NDArray

from tbp_verify.backends.arrays import get_epsilon, is_instance_of_loaded_type, to_numpy
from tbp_verify.core.arrays import Blocks
from tbp_verify.core.errors import InputError
from tbp_verify.core.trees import Tree
from tbp_verify.measurement.optimizers.response import OptimizerCopy, validate_weights_unchanged

_ADAM_ASSUMPTION = (
    "optax.adam or optax.adamw with b1=0.9, b2=0.999, eps=1e-8, eps_root=0 and one learning rate "
    "for all weights"
)


def prepare_optax_copies(
    optimizer: Any, params: Any, values: Mapping[str, Any]
) -> tuple[Callable[[], OptimizerCopy], str | None]:
    """Create a function that copies `optimizer`.

    Args:
        optimizer: A `(transformation, state)` pair, a Flax `TrainState`, or the state of Adam.
        params: The tree that the case was made from.
        values: The trained leaves of `params`, by name, as they are in the case.

    Returns:
        The function, and a description of the assumed transformation or None.

    Raises:
        InputError: `optimizer` does not determine the updates, or belongs to other weights.
    """
    assumption = None
    if is_instance_of_loaded_type(optimizer, "flax.training.train_state", "TrainState"):
        transformation, state = optimizer.tx, optimizer.opt_state
        tree = Tree(optimizer.params, "params")
        # The case may have been made from Flax's `variables` or from the `TrainState` itself.
        names = {n: n if n in values else f"params.{n}" for n in tree.leaves}
        current = {names[n]: leaf for n, leaf in tree.leaves.items() if names[n] in values}
        validate_weights_unchanged(current, values)
        weights = optimizer.params
    else:
        match optimizer:
            case (transformation, state) if callable(getattr(transformation, "update", None)):
                pass
            case (optax.ScaleByAdamState() as adam_state, *stages) if _are_adam_stages(stages):
                transformation, state = optax.scale_by_adam(), adam_state
                assumption = _ADAM_ASSUMPTION
            case _:
                raise InputError(
                    "optimizer holds an Optax state or transformation without the other, which "
                    "does not determine the updates; pass optimizer=(transformation, state)"
                )
        tree = Tree(params, "params")
        names = {name: name for name in tree.leaves}
        weights = tree.replace_leaves({name: values.get(name) for name in names})
    update = jax.jit(transformation.update)
    return partial(_OptaxCopy, update, state, weights, names), assumption


def _are_adam_stages(stages: list[Any]) -> bool:
    """Return whether the stages can be AdamW's weight decay and learning rate."""
    stage_types = optax.EmptyState | optax.ScaleByScheduleState
    return len(stages) <= 2 and all(isinstance(stage, stage_types) for stage in stages)


def _cast_to_float64(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: to_numpy(leaf) if get_epsilon(leaf) else leaf, tree)


class _OptaxCopy:
    def __init__(
        self, update: Callable[..., Any], state: Any, weights: Any, names: Mapping[str, str]
    ) -> None:
        """`names` maps the name of each leaf of `weights` to its name in the case."""
        self._update, self._names = update, names
        self._state, self._weights = _cast_to_float64((state, weights))
        self._tree = Tree(self._weights, "params")

    def compute_updates(self, gradient: Blocks) -> Blocks:
        leaves = {
            name: gradient.get(self._names[name], 0 * leaf)
            for name, leaf in self._tree.leaves.items()
            if leaf is not None
        }
        with jax.enable_x64(True):
            tree, self._state = self._update(
                self._tree.replace_leaves(leaves), self._state, self._weights
            )
        updates = {self._names[name]: leaf for name, leaf in Tree(tree, "params").leaves.items()}
        return {name: np.asarray(updates.get(name, 0 * block)) for name, block in gradient.items()}

    def get_state(self, name: str) -> list[NDArray[Any]]:
        def find_owner(path: str) -> str | None:
            """A state's path ends with that of its weight, unless `weights` is a single array."""
            owners = [n for n in self._names if path.endswith(f".{n}") or len(self._names) == 1]
            return self._names[max(owners, key=len)] if owners else None

        leaves = Tree(self._state, "").leaves
        return [
            to_numpy(v) for path, v in leaves.items() if get_epsilon(v) and find_owner(path) == name
        ]

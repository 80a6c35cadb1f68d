"""The linear map from a gradient to an optimizer's update of the weights."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tbp_verify.backends.arrays import (
    describe_value,
    get_epsilon,
    is_complex,
    is_instance_of_loaded_type,
    to_numpy,
)
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list
from tbp_verify.core.trees import Tree
from tbp_verify.measurement.optimizers.response import OptimizerResponse
lazy from tbp_verify.measurement.optimizers.optax_copy import prepare_optax_copies
lazy from tbp_verify.measurement.optimizers.torch_copy import prepare_torch_copies


class MeasuredWeights(NamedTuple):
    """The measured parameters, by name and as a tree."""

    parameters: Mapping[str, Any]  # the objects that a PyTorch optimizer holds
    values: Mapping[str, Any]  # their values in the case
    tree: Any  # the user's `params`, whose structure an Optax state repeats


class Scaling(NamedTuple):
    """A linear map on flat gradient vectors, and the transformation if it had to be assumed."""

    apply: Callable[[Array], Array]
    assumption: str | None = None


def create_scaling(optimizer: Any, weights: MeasuredWeights) -> Scaling:
    """Return the scaling for `measure`'s `optimizer` argument, without modifying it."""
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if optimizers and all(
        is_instance_of_loaded_type(each, "torch.optim", "Optimizer") for each in optimizers
    ):
        name = format_list(
            dict.fromkeys(type(each).__name__ for each in optimizers), conjunction="or"
        )
        create_copy = prepare_torch_copies(optimizers, weights.parameters, weights.values)
        return Scaling(OptimizerResponse(name, create_copy, weights.values))
    if any(map(_is_optax, Tree(optimizer, "", _is_optax).leaves.values())):
        create_copy, assumption = prepare_optax_copies(optimizer, weights.tree, weights.values)
        response = OptimizerResponse("the Optax transformation", create_copy, weights.values)
        return Scaling(response, assumption)
    return Scaling(partial(np.multiply, _flatten_factors(optimizer, weights.values)))


def _is_optax(node: Any) -> bool:
    return type(node).__module__.partition(".")[0] == "optax"


def _flatten_factors(tree: Any, weights: Mapping[str, Any]) -> Array:
    leaves, factors = Tree(tree, "params").leaves, []
    if missing := [name for name in weights if not get_epsilon(leaves.get(name))]:
        missing_names = escape_unprintable(format_list(missing, 4))
        raise InputError(
            f"optimizer is {describe_value(tree)} with no factors for {missing_names}; pass a "
            "PyTorch optimizer, an Optax (transformation, state) pair, a Flax TrainState, or each "
            "weight's factor in a tree like params"
        )
    for name, weight in weights.items():
        factor, shape = to_numpy(leaves[name]), tuple(weight.shape)
        if factor.shape not in ((), shape) or is_complex(factor) or not np.isfinite(factor).all():
            raise InputError(
                f"the optimizer's factors for {name!r} must be finite and real, of shape {shape} "
                f"or scalar, got {describe_value(leaves[name])}"
            )
        factors.append(np.repeat(np.broadcast_to(factor, shape), 1 + is_complex(weight)))
    return np.concatenate(factors)

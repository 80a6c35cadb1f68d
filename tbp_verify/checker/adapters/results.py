"""Validates and converts the values that the user's code returns."""

from typing import Any, NamedTuple

import numpy as np

from tbp_verify.backends.arrays import describe_value, get_epsilon, is_array, to_numpy
from tbp_verify.checker.adapters.weights import Weights
from tbp_verify.checker.verdict import format_block_names
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable


class UserCodeError(InputError):
    """The user's code returned an invalid value, or raised the exception in `__cause__`."""


class Overwritten(NamedTuple):
    """The read-only arrays that a backward pass wrote to."""

    cotangents: list[str]  # by the names of their outputs
    inputs: list[str]


def unpack_pair(result: Any, contract: str) -> tuple[Any, Any]:
    """Return the two items of `result`, or raise with `contract` as the start of the message."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UserCodeError(f"{contract}, but it returned {describe_value(result)}")
    return result[0], result[1]


def parse_loss(loss: Any, function_name: str) -> float:
    """Convert a real scalar, or an array with one entry, to a float."""
    if isinstance(loss, float):
        return float(loss)
    try:
        return float(to_numpy(loss).item())
    except TypeError, ValueError:
        raise UserCodeError(
            f"{function_name} must return its loss as one real number, not {describe_value(loss)}"
        ) from None


def parse_gradients(grads: Any, weights: Weights) -> dict[str, Array | None]:
    """Return the gradient of each trained block. None may replace a block or a subtree of them."""
    leaves, blocks = weights.flatten_gradients(grads), weights.initial_blocks
    none_prefixes = tuple(f"{name}." for name, leaf in leaves.items() if leaf is None)
    aliases = weights.canonical_names
    gradients = {aliases[name]: leaves[name] for name in aliases if name in leaves}
    mismatches = {
        "are missing": [
            n for n in blocks if n not in gradients and not n.startswith(none_prefixes)
        ],
        "have the extra": [n for n in leaves if n not in weights.leaves and leaves[n] is not None],
    }
    problems = [
        f"{verb} {format_block_names(names)}" for verb, names in mismatches.items() if names
    ]
    if problems:
        message = f"fn's grads {' and '.join(problems)}; shape them like params"
        raise UserCodeError(escape_unprintable(message))
    for name in leaves.keys() - aliases.keys():
        parameter = weights.leaves.get(name)
        is_numeric = is_array(parameter) or isinstance(parameter, int)
        if get_epsilon(leaves[name]) and is_numeric and not get_epsilon(parameter):
            raise UserCodeError(
                f"parameter {name!r} is {describe_value(parameter)}, but fn gives it a gradient; "
                "convert it to floats, or return None as its gradient if it is a constant"
            )
    return {name: _parse_gradient(name, gradients.get(name), blocks[name]) for name in blocks}


def _parse_gradient(name: str, value: Any, block: Array) -> Array | None:
    if value is None:
        return None
    try:
        gradient = to_numpy(value).astype(block.dtype, casting="same_kind", copy=False)
    except TypeError, ValueError:
        raise UserCodeError(
            f"fn's gradient for {name!r} is {describe_value(value)}, unlike the parameter; return "
            f"an array that converts to {block.dtype}"
        ) from None
    if gradient.shape != block.shape:
        raise UserCodeError(
            f"fn's gradient for {name!r} has shape {gradient.shape}, "
            f"but the parameter has shape {block.shape}"
        )
    return np.asarray(gradient)

"""Operations on a user's values, each of which is dispatched to the value's backend."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tbp_verify.backends.registry import get_backend
from tbp_verify.core.arrays import FLOAT64_EPSILON
from tbp_verify.core.trees import Tree


def is_instance_of_loaded_type(value: Any, module_name: str, class_name: str) -> bool:
    """Call `isinstance` without importing: a class that is not loaded has no instances."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(value, getattr(module, class_name))


def is_torch(value: Any) -> bool:
    """Return whether `value` is a `torch.Tensor`."""
    return is_instance_of_loaded_type(value, "torch", "Tensor")


def is_module(value: Any) -> bool:
    """Return whether `value` is a `torch.nn.Module`."""
    return is_instance_of_loaded_type(value, "torch.nn", "Module")


def is_array(value: Any) -> bool:
    """Return whether `value` is an array of any backend."""
    return get_backend(value).is_array(value)


def is_complex(value: Any) -> bool:
    """Return whether `value` is a complex number or array."""
    return isinstance(value, complex) or "complex" in get_dtype_name(value)


def get_dtype_name(value: Any) -> str:
    """Return an array's dtype as NumPy spells it, or "float64" for a Python number."""
    return str(getattr(value, "dtype", "float64")).rpartition(".")[2]


def get_epsilon(value: Any) -> float | None:
    """Return the machine epsilon of a real or complex floating-point value, or else None."""
    if (backend := get_backend(value)).is_array(value):
        return backend.get_epsilon(value.dtype)
    return FLOAT64_EPSILON if isinstance(value, float | complex) else None


def to_numpy(value: Any) -> NDArray[Any]:
    """Return a float64 or complex128 copy, which later writes to `value` do not affect."""
    return get_backend(value).to_numpy(value)


def convert_like(template: Any, values: Any, use_float64: bool = False) -> Any:
    """Copy NumPy `values` to a value like `template`; see `Backend.convert_like`."""
    return get_backend(template).convert_like(template, values, use_float64)


def detach_array(value: Any) -> Any:
    """Return `value` as a constant to its framework's automatic differentiation."""
    return get_backend(value).detach_array(value)


def copy_array(value: Any) -> Any:
    """Copy an array and keep its gradient path. Any other value is returned as it is."""
    return get_backend(value).copy_array(value) if is_array(value) else value


def copy_detached(value: Any, use_float64: bool = False) -> Any:
    """Copy an array without its graph, so that the user's code may overwrite or donate it."""
    if use_float64 and get_epsilon(value):
        return convert_like(value, to_numpy(value), use_float64)
    return get_backend(value).copy_detached(value) if is_array(value) else value


def copy_tree(tree: Any, use_float64: bool = False) -> Any:
    """Apply `copy_detached` to every leaf."""
    if is_array(tree):
        return copy_detached(tree, use_float64)
    return Tree(tree, "").map_leaves(lambda leaf: copy_detached(leaf, use_float64))


def are_values_equal(first: Any, second: Any) -> bool:
    """Compare arrays and numbers by value, NaN included, and opaque objects by type."""
    backend = get_backend(first)
    share_backend = backend.is_array(first) and backend.is_array(second)
    if share_backend and first.dtype == second.dtype and get_dtype_name(first) != "object":
        return backend.are_equal(first, second)
    if get_epsilon(first) and get_epsilon(second):
        return np.array_equal(to_numpy(first), to_numpy(second), equal_nan=True)
    return first == second if isinstance(first, int | str) else type(first) is type(second)


def get_float_leaves(state: Any) -> dict[str, Any]:
    """Return the floating-point arrays and numbers of a state, by name."""
    return {name: leaf for name, leaf in Tree(state, "h").leaves.items() if get_epsilon(leaf)}


def extract_float_leaves(state: Any) -> dict[str, NDArray[Any]]:
    """Return `get_float_leaves(state)` as NumPy copies."""
    return {name: to_numpy(leaf) for name, leaf in get_float_leaves(state).items()}


def describe_value(value: Any) -> str:
    """Describe the type and the size of `value`, for an error message."""
    type_name = type(value).__name__
    if is_array(value):
        return f"a {type_name} of shape {tuple(value.shape)} and dtype {value.dtype}"
    return f"a {type_name} of {len(value)}" if isinstance(value, tuple | list) else f"a {type_name}"

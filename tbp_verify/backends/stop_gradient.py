"""`stop`: a stop-gradient operation for every framework."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tbp_verify.backends.arrays import detach_array
from tbp_verify.core.trees import Tree

_stop_function: ContextVar[Callable[[Any], Any]] = ContextVar("stop", default=detach_array)


def stop(value: Any) -> Any:
    """Stop the gradient at `value`, and declare that this is part of the model.

    `unroll` rejects a step that detaches its state in any other way, and `check` holds stopped
    values constant in its finite differences.

    Args:
        value: A NumPy, PyTorch or JAX array, or a tree of them.

    Returns:
        The same values in the same structure, with a derivative of zero.

    Example:
        A straight-through estimator: `x + tv.stop(x.round() - x)`.
    """
    return Tree(value, "").map_leaves(_stop_function.get())


@contextmanager
def override_stop(function: Callable[[Any], Any]) -> Iterator[None]:
    """Temporarily make `stop` apply `function` to each leaf, in place of detaching it."""
    with _stop_function.set(function):
        yield

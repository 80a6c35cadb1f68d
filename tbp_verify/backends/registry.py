"""Selects a backend. No framework is imported unless the user's program has imported it."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import Any, cast

from tbp_verify.backends.protocol import Backend

# By the name of the framework's module.
BACKEND_CLASSES = {
    "numpy": "tbp_verify.backends.numpy_backend:NumpyBackend",
    "torch": "tbp_verify.backends.torch_backend:TorchBackend",
    "jax": "tbp_verify.backends.jax_backend:JaxBackend",
}


@cache
def load_backend(framework: str) -> Backend:
    """Import and return the backend of a key of `BACKEND_CLASSES`."""
    return cast(Backend, resolve_name(BACKEND_CLASSES[framework])())


def iter_loaded_backends() -> Iterator[Backend]:
    """Yield the backend of each framework that the program has imported."""
    return map(load_backend, filter(sys.modules.get, BACKEND_CLASSES))


def get_backend(value: Any) -> Backend:
    """Return the backend of an array, or NumPy's for any other value."""
    for backend in iter_loaded_backends():
        if backend.is_array(value):
            return backend
    return load_backend("numpy")


def select_backend(trained: Collection[Any], others: Collection[Any] = ()) -> Backend:
    """Return the backend that differentiates with respect to `trained`.

    If these are NumPy arrays, it is that of any of `others` whose framework accepts NumPy arrays.
    """
    default = load_backend("numpy")
    candidates = [
        *map(get_backend, trained),
        *(backend for backend in map(get_backend, others) if backend.accepts_numpy),
    ]
    return next((backend for backend in candidates if backend is not default), default)


@contextmanager
def configure_backends(
    make_context: Callable[[Backend], AbstractContextManager[Any]],
) -> Iterator[None]:
    """Enter `make_context(backend)` for every loaded backend, since code may mix frameworks."""
    with ExitStack() as stack:
        for backend in iter_loaded_backends():
            stack.enter_context(make_context(backend))
        yield

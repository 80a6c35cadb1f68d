"""The private APIs of autograd that the package uses. Each has a test that fails if it goes."""

from typing import Any

from autograd.core import primitive_vjps
from autograd.numpy.numpy_boxes import ArrayBox
from autograd.tracer import getval, isbox, notrace_primitives, trace_stack

__all__ = [
    "ArrayBox",
    "getval",
    "isbox",
    "notrace_primitives",
    "primitive_vjps",
    "trace_stack",
    "unpack_box",
]


def unpack_box(box: ArrayBox) -> tuple[Any, Any]:
    """Return the value and the graph node of a traced array."""
    return box._value, box._node

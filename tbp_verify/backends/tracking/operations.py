"""Classifies the PyTorch functions that the tracker intercepts."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any

from torch import Tensor


class Kind(Enum):
    """What a function does to its arguments' values and gradients."""

    COMPUTE = auto()  # returns new tensors, or views
    UPDATE = auto()  # changes its first argument in place
    OVERWRITE = auto()  # replaces entries of its first argument, as in a copy into a buffer
    METADATA = auto()  # concerns the tensor object rather than its value
    DETACH = auto()
    DETACH_IN_PLACE = auto()
    DETACHED_COPY = auto()
    SET_DATA = auto()
    READ_GRADIENT = auto()
    EXPORT = auto()  # hands the value to code outside PyTorch
    SET_GRAD_MODE = auto()


_NAMES = {
    Kind.OVERWRITE: "copy_ __setitem__ index_put_ index_copy_ scatter_ masked_scatter_ put_",
    Kind.UPDATE: "__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__ __ifloordiv__",
    Kind.METADATA: (
        "size dim numel stride item data_ptr element_size storage_offset untyped_storage "
        "is_contiguous is_floating_point is_complex get_device requires_grad_ share_memory_ "
        "register_hook register_post_accumulate_grad_hook retain_grad backward grad record_stream "
        "__len__ __bool__ __int__ __float__ __index__ __repr__ __format__ __hash__ __reduce_ex__ "
        "__setstate__ __set__ __get__ __delete__ resize_ resize_as_ set_ _cudnn_rnn_flatten_weight"
    ),
    Kind.DETACH: "detach data.__get__",
    Kind.DETACH_IN_PLACE: "detach_",
    Kind.DETACHED_COPY: "tensor new_tensor __deepcopy__ detach_copy",
    Kind.SET_DATA: "data.__set__",
    Kind.READ_GRADIENT: "grad.__get__",
    Kind.EXPORT: "numpy tolist __array__ __dlpack__",
    Kind.SET_GRAD_MODE: "_set_grad_enabled",
    Kind.COMPUTE: "T.__get__ mT.__get__ H.__get__ mH.__get__ real.__get__ imag.__get__",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


@cache
def classify_function(function: Callable[..., Any]) -> Kind:
    """Classify a function by its name. PyTorch ends those of in-place ones with `_`."""
    name = getattr(function, "__name__", "").partition(".")[0]
    owner_name = getattr(getattr(function, "__self__", None), "__name__", "")
    if kind := _KINDS.get(f"{owner_name}.{name}") or _KINDS.get(name):
        return kind
    return Kind.UPDATE if name.endswith("_") and not name.endswith("__") else Kind.COMPUTE


def collect_tensors(value: Any, tensors: list[Tensor]) -> list[Tensor]:
    """Append the tensors of an argument list or a result to `tensors`, and return that."""
    if isinstance(value, Tensor):
        tensors.append(value)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            collect_tensors(item, tensors)
    return tensors


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `function` to those tensors. Containers that hold none are returned as they are."""
    if isinstance(value, Tensor):
        return function(value)
    if not collect_tensors(value, []):
        return value
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    items = [map_tensors(function, item) for item in value]
    return getattr(type(value), "_make", type(value))(items)

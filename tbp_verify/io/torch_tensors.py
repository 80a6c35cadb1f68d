"""Decode the tensors in a file of `torch.save`, and skip every other object."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core.errors import InputError
from tbp_verify.io.arrays import Tensors, check_read_memory
from tbp_verify.io.pickles import Record, Storage, read_records

type Keys = tuple[str, ...]

_TENSOR_FUNCTION = re.compile(r"_rebuild_(\w*tensor|parameter|from_type|wrapper_subclass)")
_REMEDY = "save dense float weights with torch.save(model.state_dict(), path)"


def read_torch_tensors(path: Path) -> Tensors:
    """Return the tensors in the checkpoint's mappings, lists and tuples, by their dotted keys."""
    leaves = {
        ".".join(keys): leaf for keys, leaf in _walk_containers(read_records(path), (), set())
    }
    tensors = {name: leaf for name, leaf in leaves.items() if _is_tensor(leaf)}
    storages = {part for part in _walk_graph(tensors) if isinstance(part, Storage)}
    for name, leaf in leaves.items():
        # Skipping a module would silently drop a layer, unless its weights are also listed.
        if name not in tensors and not _find_weight_storages(leaf) <= storages:
            raise InputError(
                f"{f'{name!r} in ' if name else ''}{path} is a whole model or a quantised layer, "
                f"and pickled objects are never loaded; {_REMEDY}"
            )
    if not tensors:
        raise InputError(f"{path} has no tensors outside of pickled objects; {_REMEDY}")
    arrays = {name: _decode_tensor(tensor, name, path) for name, tensor in tensors.items()}
    check_read_memory(path, sum(8 * array.size for array in arrays.values()))
    return {name: _widen_array(array) for name, array in arrays.items()}


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Record) and _TENSOR_FUNCTION.match(value.name) is not None


def _walk_containers(value: Any, keys: Keys, visited: set[int]) -> Iterator[tuple[Keys, Any]]:
    """Yield each value that is not a container, with the keys that lead to it."""
    if id(value) in visited:
        return
    visited.add(id(value))
    if isinstance(value, Record) and value.name in ("OrderedDict", "frozendict"):
        entries = dict(*value.arguments) | value.entries
    elif isinstance(value, Record) and value.entries:
        entries = value.entries
    elif isinstance(value, dict | list | tuple):
        entries = value if isinstance(value, dict) else dict(enumerate(value))
    else:
        visited.remove(id(value))
        yield keys, value
        return
    for key, entry in entries.items():
        if isinstance(entry, Record | dict | list | tuple):
            yield from _walk_containers(entry, (*keys, str(key)), visited)


def _walk_graph(root: Any) -> Iterator[Any]:
    """Yield every object that is reachable from `root`, once."""
    stack, visited = [root], set()
    while stack:
        if id(value := stack.pop()) in visited:
            continue
        visited.add(id(value))
        yield value
        if isinstance(value, Record):
            stack += [value.arguments, value.entries, value.state]
        elif isinstance(value, dict | list | tuple):
            stack += value.values() if isinstance(value, dict) else value


def _find_weight_storages(root: Any) -> set[Storage]:
    """Return the storages of the module parameters and quantised weights inside `root`."""
    weights = []
    for value in _walk_graph(root):
        if isinstance(value, dict) and "_parameters" in value:
            weights.append(value["_parameters"])
        elif isinstance(value, Record) and value.name == "_rebuild_qtensor":
            weights.append(value)
    return {part for part in _walk_graph(weights) if isinstance(part, Storage)}


def _decode_tensor(tensor: Record, name: str, path: Path) -> NDArray[Any]:
    def decode_part(part: Record) -> NDArray[Any]:
        return _decode_tensor(part, name, path)

    match tensor.name.removeprefix("_rebuild_"), tensor.arguments:
        case "parameter" | "parameter_with_state", (data, *_):
            return decode_part(data)
        case "from_type_v2", (function, _, arguments, _):  # a subclass, or one with attributes
            return decode_part(function(*arguments))
        case "tensor" | "tensor_v2", (Storage() as storage, offset, shape, strides, *rest):
            view = _view_storage(storage, storage.dtype, offset, shape, strides)
            return -view if rest[2:] and rest[2].get("neg") else view
        case "tensor_v3", (Storage() as storage, offset, shape, strides, _, _, dtype, *_) if (
            dtype.name in np.sctypeDict
        ):
            return _view_storage(storage, np.dtype(dtype.name), offset, shape, strides)
        case "qtensor", (Storage() as storage, offset, shape, strides, (_, scale, zero, *axis), *_):
            view = _view_storage(storage, storage.dtype, offset, shape, strides)
            if axis:  # one scale and zero point for each channel
                others = tuple(index for index in range(view.ndim) if index != axis[0])
                scale, zero = (np.expand_dims(decode_part(part), others) for part in (scale, zero))
            check_read_memory(path, 8 * view.size)
            return np.asarray((view.astype(np.float32) - zero) * scale, np.float32)
        case "sparse_tensor", (layout, data) if layout.arguments[0].endswith(("coo", "csr", "csc")):
            *parts, size = data[: 3 if layout.arguments[0].endswith("coo") else 4]
            *indices, values = map(decode_part, parts)
            check_read_memory(path, 8 * np.prod(size.arguments[0], dtype=float))
            dense = np.zeros(size.arguments[0], values.dtype)
            np.add.at(dense, _expand_indices(indices, layout.arguments[0]), values)
            return dense
    raise InputError(f"{name!r} in {path} is an unsupported kind of tensor; {_REMEDY}")


def _view_storage(
    storage: Storage, dtype: np.dtype[Any], offset: int, shape: Any, strides: Any
) -> NDArray[Any]:
    """Return a view of `storage`. NumPy raises if the view would exceed it."""
    if 0 in shape:
        return np.zeros(shape, dtype)
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, storage.data, offset * dtype.itemsize, byte_strides)


def _expand_indices(indices: list[NDArray[Any]], layout: str) -> tuple[NDArray[Any], ...]:
    """Return a sparse tensor's coordinates, as one array for each axis."""
    if layout.endswith("coo"):
        return tuple(indices[0])
    offsets, inner = indices
    outer = np.searchsorted(offsets, np.arange(len(inner)), side="right") - 1
    return (outer, inner) if layout.endswith("csr") else (inner, outer)


def _widen_array(array: NDArray[Any]) -> NDArray[Any]:
    """Return a copy, in float32 if `array` has a narrower floating-point type."""
    is_narrow = "float" in array.dtype.name and array.itemsize < 4
    return np.array(array, np.float32 if is_narrow else None)

"""Read the tensors of a saved model, from one file or from all of its shards."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from tbp_verify.core.errors import InputError
from tbp_verify.io.arrays import (
    Tensors,
    check_read_memory,
    format_names,
    read_npz,
    wrap_read_errors,
)
from tbp_verify.io.torch_tensors import read_torch_tensors

_NUMPY_DTYPES = {f"{kind}{8 * n}": f"<{kind.lower()}{n}" for kind in "FIU" for n in (1, 2, 4, 8)}
_NUMPY_DTYPES |= {"BOOL": "?", "C64": "<c8"}
_LOW_PRECISION_DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_INDEX_SUFFIX = ".index.json"
_SHARD_NAME = re.compile(r"(.*\D)(\d+)([-_]of[-_])(\d{1,6})(\.\w+)")


def read_tensors(path: Path) -> Tensors:
    """Return the model's tensors by dotted name. `path` may be any shard, or the shard index."""
    with wrap_read_errors(path, path.suffix):
        path.stat()
        shards, indexed_names = _find_shards(path)
        if missing := [shard.name for shard in shards if not shard.exists()]:
            raise InputError(
                f"{path} is part of a sharded model; put {format_names(missing)} in its directory"
            )
    tensors: Tensors = {}
    for shard in shards:
        shard_tensors = _read_file(shard)
        if duplicates := sorted(shard_tensors.keys() & tensors.keys()):
            raise InputError(
                f"several shards of {path} contain {format_names(duplicates)}; merge the shards"
            )
        tensors |= shard_tensors
    if missing := sorted(set(indexed_names) - tensors.keys()):
        raise InputError(f"{format_names(missing)} is in the index of {path}, but in no shard")
    return tensors


def rename_tensors(tensors: Tensors, pairs: Iterable[str]) -> Tensors:
    """Apply `--map`. Each OLD=NEW pair replaces a whole name, or a component of several names."""
    for pair in (pair for option in pairs for pair in option.split(",")):
        old, _, new = map(str.strip, pair.partition("="))
        if not (old and new):
            raise InputError(f"--map takes OLD=NEW, such as cell.W=cell.weight_ih, not {pair!r}")
        if old not in tensors and (new in tensors or not _replace_in_names(tensors, old, new)):
            old, new = new, old  # only one of the two is in the file, so the order is unambiguous
        names = {old: new} if old in tensors else _replace_in_names(tensors, old, new)
        if not names:
            raise InputError(f"--map {pair} matches none of {format_names(tensors)}")
        renamed = {names.get(name, name): tensor for name, tensor in tensors.items()}
        if len(renamed) < len(tensors):
            raise InputError(f"--map {pair} would give two tensors the same name")
        tensors = renamed
    return tensors


def _replace_in_names(names: Iterable[str], old: str, new: str) -> dict[str, str]:
    pattern = re.compile(rf"(?<![^\W_]){re.escape(old)}(?![^\W_])")  # not inside a word or number
    return {name: new.join(pattern.split(name)) for name in names if pattern.search(name)}


def _find_shards(path: Path) -> tuple[list[Path], Iterable[str]]:
    """Return the model's files, and the tensor names that its shard index lists."""
    is_index = path.name.endswith(_INDEX_SUFFIX)
    for index in [path] if is_index else sorted(path.parent.glob(f"*{path.suffix}{_INDEX_SUFFIX}")):
        try:
            weight_map = json.loads(index.read_bytes())["weight_map"]
            names = sorted(set(weight_map.values()))
            shards = [path.with_name(name) for name in names]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{index} is not a valid shard index: {error!r}") from error
        if is_index or path.name in names:
            return shards, weight_map
    if match := _SHARD_NAME.fullmatch(path.name):
        stem, number, separator, count, suffix = match.groups()
        numbers = (f"{n + 1:0{len(number)}}" for n in range(int(count)))
        return [path.with_name(stem + n + separator + count + suffix) for n in numbers], ()
    return [path], ()


def _read_file(path: Path) -> Tensors:
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{path} is not a weight file: expected {', '.join(_READERS)}")
    with wrap_read_errors(path, path.suffix):
        check_read_memory(path, path.stat().st_size)
        return reader(path)


def _read_safetensors(path: Path) -> Tensors:
    # `safetensors.numpy.load_file` rejects a file that contains any bfloat16 tensor.
    stored = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    tensors = {name: _decode_safetensor(**tensor) for name, tensor in sorted(stored)}
    # `save_model` keeps one name of tied weights, and lists the others in the metadata.
    with safetensors.safe_open(path, "numpy") as file:
        aliases = (file.metadata() or {}).items()
    return {alias: tensors[name] for alias, name in aliases if name in tensors} | tensors


def _decode_safetensor(data: bytes, dtype: str, shape: list[int]) -> NDArray[Any]:
    if dtype in _LOW_PRECISION_DTYPES:
        return np.frombuffer(data, _LOW_PRECISION_DTYPES[dtype]).astype(np.float32).reshape(shape)
    if numpy_dtype := _NUMPY_DTYPES.get(dtype):
        return np.frombuffer(data, numpy_dtype).reshape(shape)
    return np.broadcast_to(np.void(1), shape)  # a packed dtype; the topology needs only its shape


_READERS = {".safetensors": _read_safetensors, ".npz": read_npz} | dict.fromkeys(
    (".pt", ".pth", ".ckpt", ".bin", ".tar"), read_torch_tensors
)

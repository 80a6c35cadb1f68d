"""Parse a file of `torch.save` into inert records. Nothing that it names is imported or called."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

import ml_dtypes  # noqa: F401 (registers bfloat16 and the float8 types with NumPy)
import numpy as np

from tbp_verify.core.errors import InputError
from tbp_verify.io.arrays import check_read_memory

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt32": "int32",
    "QInt8": "int8",
    "QUInt8": "uint8",
}


class Record:
    """Replaces every class and function in a pickle, and stores what the pickle passes to it."""

    name: ClassVar[str] = ""  # of the replaced class or function, without its module
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Record:
        record = super().__new__(cls)
        record.arguments, record.entries = arguments, {}
        return record

    def __call__(self, *arguments: Any) -> Record:
        return Record(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


@dataclass(eq=False)
class Storage:
    """The bytes behind one or more tensors."""

    dtype: np.dtype[Any]
    data: bytes = b""

    def __setstate__(self, state: Any) -> None:
        raise pickle.UnpicklingError("a storage has no state")


class _RecordUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, Storage]) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self._storages = storages

    def find_class(self, module: str, name: str) -> type[Record]:
        return type("Record", (Record,), {"name": name})

    def persistent_load(self, identifier: Any) -> Any:
        kind, stored_class, key, *_ = identifier
        if kind == "module":  # the legacy format stores a module's class with its source code
            return stored_class
        dtype = _STORAGE_DTYPES.get(stored_class.name.removesuffix("Storage"), "uint8")
        return self._storages.setdefault(key, Storage(np.dtype(dtype)))


def read_records(path: Path) -> Any:
    """Return the object in `path`, made of built-in containers, `Record` and `Storage`."""
    storages: dict[str, Storage] = {}
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        return (_read_archive if is_archive else _read_legacy_format)(file, storages, path)


def _read_archive(file: IO[bytes], storages: dict[str, Storage], path: Path) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        check_read_memory(path, sum(member.file_size for member in members.values()))
        for member in members.values():
            if member.CRC == 0:  # after torch.serialization.set_crc32_options(False)
                del member.CRC
        if "data.pkl" not in members:
            raise InputError(f"{path} is a zip archive, but not one that torch.save wrote")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise InputError(f"{path} is big-endian; save its state_dict() as .safetensors")
        saved = _RecordUnpickler(archive.open(members["data.pkl"]), storages).load()
        for key, storage in storages.items():
            storage.data = archive.read(members[f"data/{key}"])
    return saved


def _read_legacy_format(file: IO[bytes], storages: dict[str, Storage], path: Path) -> Any:
    """Read the format before PyTorch 1.6: five pickles, then each storage's length and bytes."""
    if _RecordUnpickler(file, storages).load() != _LEGACY_MAGIC_NUMBER:
        raise InputError(f"{path} is a pickle, but not one that torch.save wrote")
    _version, _system, saved, keys = (_RecordUnpickler(file, storages).load() for _ in range(4))
    for storage in map(storages.__getitem__, keys):
        size = int.from_bytes(file.read(8), "little") * storage.dtype.itemsize
        storage.data = file.read(min(size, path.stat().st_size))
    return saved

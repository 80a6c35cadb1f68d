"""Read NumPy files and the bundled sunspot series."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core import limits
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list

Tensors = dict[str, NDArray[Any]]

SUNSPOTS_CREDIT = (
    "Yearly sunspot numbers, 1700-2008: National Geophysical Data Center, public domain."
)
MAX_LISTED_NAMES = 20


def load_sunspots() -> Array:
    """Return the yearly sunspot numbers, with shape (T, 1)."""
    with resources.files("tbp_verify").joinpath("data/sunspots.csv").open() as file:
        return np.loadtxt(file, delimiter=",", skiprows=1, usecols=1, ndmin=2)


def format_names(names: Iterable[str]) -> str:
    """Format names from a user's file as a quoted list, for an error message."""
    return format_list(map(repr, names), MAX_LISTED_NAMES)


@contextmanager
def wrap_read_errors(path: Path, file_type: str) -> Iterator[None]:
    """Re-raise any exception of a library's parser as an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise InputError(
            f"{path} is not a valid numeric {file_type} file (it may be empty, cut off, pickled "
            f"or in another format): {cause}"
        ) from error


def check_read_memory(path: Path, byte_count: float) -> None:
    """Raise `InputError` unless two copies of `byte_count` bytes fit in memory."""
    limits.check_resource_limits(
        f"reading {path}", float_count=byte_count / 4, sizes_to_reduce="the file"
    )


def read_npz(path: Path) -> Tensors:
    """Return an archive's arrays by name, except for pickled ones, which could run code."""
    with wrap_read_errors(path, ".npz"), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        check_read_memory(path, sum(member.file_size for member in members))
        return {
            member.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
            for member in members
            if not _is_pickled(archive.open(member))
        }


def _is_pickled(file: Any) -> bool:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)[2].hasobject
    return np.lib.format.read_array_header_2_0(file)[2].hasobject


def read_array(path: Path) -> Array:
    """Return the array in a `.npy` file or a one-array `.npz` as float64. It may contain NaN."""
    if path.suffix.lower() == ".npz":
        arrays = read_npz(path)
        if len(arrays) != 1:
            raise InputError(
                f"{path} must contain one array, but contains {format_names(arrays)}; save the "
                "array alone with numpy.save"
            )
        return convert_to_float64(arrays.popitem()[1], str(path))
    # With a memory map, a header that overstates the shape allocates no memory.
    with wrap_read_errors(path, ".npy"), np.errstate(over="ignore"):
        mapped = np.lib.format.open_memmap(path, mode="r")
    return convert_to_float64(mapped, str(path))


def convert_to_float64(array: NDArray[Any], description: str) -> Array:
    """Return a float64 copy of a non-empty real array. It may contain NaN."""
    if array.dtype.type is np.void and not array.dtype.names:
        raise InputError(
            f"{description} has an unnamed or undecodable dtype, as when NumPy saves bfloat16; "
            "convert it to float32 before saving"
        )
    if array.dtype.kind not in "biuf":
        raise InputError(f"{description} must hold real numbers, not {array.dtype}")
    if not array.size:
        raise InputError(f"{description} is empty: its shape is {array.shape}")
    limits.check_resource_limits(
        f"reading {description}", float_count=3 * array.size, sizes_to_reduce="the file"
    )
    return np.array(array, np.float64, order="C")

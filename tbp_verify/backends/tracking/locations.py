"""Source locations of stop-gradients, in the user's code or in a library's."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

from tbp_verify.backends.source_locations import Location, Site

_TORCH_DIRECTORY = f"{Path(torch.__file__).parent}{os.sep}"
_INTERNAL_DIRECTORIES = _TORCH_DIRECTORY, f"{Path(__file__).parents[2]}{os.sep}"


def iterate_user_frames() -> Iterator[FrameType]:
    """Yield the frames outside PyTorch and this package, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_INTERNAL_DIRECTORIES) and not _is_standard_library(frame):
            yield frame
        frame = frame.f_back


def _is_standard_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in ("contextlib", "copy", "functools", "runpy")


def find_location(operation: str) -> Location:
    """Return the line that is running in the innermost user frame."""
    frame = next(iterate_user_frames(), None)
    if frame is None:
        return Location("<unknown>", 0, operation)
    return Location(frame.f_code.co_filename, frame.f_lineno, operation)


def find_site(operation: str) -> Site:
    """Return that line with its callers, each of them once."""
    frames = (
        (frame.f_code.co_filename, frame.f_lineno, frame.f_lasti) for frame in iterate_user_frames()
    )
    return Site((find_location(operation),), callers=tuple(dict.fromkeys(frames)))


def find_block_site() -> Site:
    """Return the `with` statement that is being entered, or the line of the decorator."""
    frame = sys._getframe(1)
    while frame.f_back and _is_block_machinery(frame):
        frame = frame.f_back
    path, line = frame.f_code.co_filename, frame.f_lineno
    if frame.f_globals.get("__name__") == "torch.utils._contextlib":  # the decorator's wrapper
        if (code := getattr(frame.f_locals.get("func"), "__code__", None)) is None:
            return Site((find_location("no_grad"),))
        path, line = code.co_filename, code.co_firstlineno
    return Site((Location(path, line, "no_grad"),), is_internal=path.startswith(_TORCH_DIRECTORY))


def _is_block_machinery(frame: FrameType) -> bool:
    module_name = frame.f_globals.get("__name__", "")
    is_dispatch = frame.f_code.co_name == "__torch_function__" or module_name.startswith(
        "tbp_verify."
    )
    return is_dispatch or module_name == "torch.autograd.grad_mode" or _is_standard_library(frame)

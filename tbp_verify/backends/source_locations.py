"""Identifies stop-gradients by their location in the user's code, or in a library's."""

import linecache
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Location(NamedTuple):
    """One line of source code, and the kind of stop-gradient on it, such as "detach"."""

    path: str
    line: int
    operation: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


class Site(NamedTuple):
    """Identifies the values that one statement cuts.

    Attributes:
        locations: The `no_grad` block, the `detach` call, or both.
        producer: For a value that leaves a `no_grad` block, the line that computed it and its
            index among that operation's outputs.
        callers: The path, line and bytecode offset of each call on the stack. They separate two
            calls on one line, and the uses of a helper such as `def sg(x)`.
        is_internal: Whether the `no_grad` block is PyTorch's own, as in `spectral_norm`.
    """

    locations: tuple[Location, ...]
    producer: tuple[Location, int] | None = None
    callers: tuple[tuple[str, int, int], ...] = ()
    is_internal: bool = False


@dataclass(frozen=True)
class SourceLocation:
    """A line of the script or of a library. It prints as `path:line`."""

    path: str
    line: int
    operation: str  # such as "detach" or "no_grad"
    source: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


def read_source(location: Location, directory: Path) -> SourceLocation:
    """Return `location` with its line of code, and with its path relative to `directory`."""
    path = Path(location.path)
    with suppress(ValueError):  # the file is outside the working directory
        path = path.relative_to(directory)
    source = linecache.getline(location.path, location.line).strip()
    return SourceLocation(str(path), location.line, location.operation, source)

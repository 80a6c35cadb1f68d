"""The interface through which an analysis distributes its tasks to workers."""

from collections.abc import Callable, Sequence
from typing import Protocol


class Mapper(Protocol):
    """Applies a picklable function to each item, possibly in other processes, preserving order."""

    def __call__[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> list[Result]: ...

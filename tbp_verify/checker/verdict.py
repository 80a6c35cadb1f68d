"""The result of a check, and the formatting of block names in its message."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tbp_verify.core.formatting import escape_unprintable, format_list

MAX_LISTED_BLOCKS = 8
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of a check. It is truthy only for a pass, and prints as a short message.

    A block is one array of parameters, named by its dotted path. T is the sequence length.

    Attributes:
        status: "pass", "fail" or "inconclusive".
        reason: The first line of the message.
        details: The other lines of the message.
        wrong: The blocks whose gradient is wrong.
        computes: The name of the rule that the whole gradient matches, if one does.
        by_block: The name of the rule that each block matches, where one does.
        errors: The estimated relative error of each wrong block, good to a factor of about 3.
        rows: For up to four wrong blocks, the ranges of the first axis where the error starts.
        columns: The same for the last axis.
        first_failing: The length of the shortest prefix on which the error exceeds the noise.
        factor: The constant factor by which the wrong blocks differ, if there is exactly one.
        signatures: The identifiers of the confirmed causes and of the observed symptoms.
        resolution: On a pass, the largest relative error that could have gone undetected.
        right: For each correct block, the relative error that would have been detected.
        undecided: On a failure, the blocks whose gradient is zero or hidden by noise.
        right_at: The tested lengths at which all the wrong blocks are correct.
        wrong_at: The tested lengths at which they are not.
        reach: On a pass of `check`, the largest lag at which a missing path would be detected.
        steps: T, or None for `gradcheck` without `time_axis`.
        sizes: The number of entries in each block.
    """

    status: Literal["pass", "fail", "inconclusive"]
    reason: str
    details: tuple[str, ...] = ()
    wrong: tuple[str, ...] = ()
    computes: str | None = None
    by_block: Mapping[str, str] = field(default_factory=dict)
    errors: Mapping[str, float] = field(default_factory=dict)
    rows: Mapping[str, tuple[range, ...]] = field(default_factory=dict)
    columns: Mapping[str, tuple[range, ...]] = field(default_factory=dict)
    first_failing: int | None = None
    factor: float | None = None
    signatures: tuple[str, ...] = ()
    resolution: float | None = None
    right: Mapping[str, float] = field(default_factory=dict)
    undecided: tuple[str, ...] = ()
    right_at: tuple[int, ...] = ()
    wrong_at: tuple[int, ...] = ()
    reach: int | None = None
    steps: int | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __repr__(self) -> str:
        lines = (f"{self.status.upper()}: {self.reason}", *self.details)
        return "\n  ".join(map(escape_unprintable, lines))


def format_block_name(name: str, argument_name: str = "params") -> str:
    """Format a block's name: a tuple index as a subscript of the argument, a long name cut off."""
    if name.isdigit():
        return f"{argument_name}[{name}]"
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:_MAX_NAME_LENGTH]}..."


def format_block_names(names: Iterable[str], argument_name: str = "params") -> str:
    """Format up to `MAX_LISTED_BLOCKS` block names as a list."""
    labels = (format_block_name(name, argument_name) for name in names)
    return format_list(labels, MAX_LISTED_BLOCKS)

"""The numbers of a recording. The fields are the keys of its JSON."""

from dataclasses import dataclass

from tbp_verify.backends.source_locations import SourceLocation
from tbp_verify.comparison.divergence import Divergence


@dataclass(frozen=True)
class Cut:
    """A value that is used while its gradient is stopped.

    Attributes:
        locations: One line, or several that stop the same gradient in series.
        is_truncation: Whether the cut interrupts a recurrence.
        error: For a truncation, the gradient's error if it were the only one. For another cut, the
            error of the script's gradient against that with this cut alone opened. None if the
            code before the cut has no derivative.
    """

    locations: tuple[SourceLocation, ...]
    is_truncation: bool
    error: float | None


@dataclass(frozen=True)
class LengthError:
    """The error if the gradient went through `length` iterations, and the worst parameter's."""

    length: int
    error: float
    worst_error: float
    worst_parameter: str


@dataclass(frozen=True)
class HistoryPoint:
    """The overall figures of one window."""

    first_iteration: int
    error: float | None
    cosine: float | None


@dataclass(frozen=True)
class Metrics:
    """The figures of one window of iterations. Without a truncation, `overall` is None."""

    first_iteration: int
    iteration_count: int
    skipped_count: int
    process_count: int
    tensor_count: int
    tolerance: float
    cuts: tuple[Cut, ...]
    unfollowed: tuple[SourceLocation, ...]
    overall: Divergence | None
    blocks: dict[str, Divergence]
    modules: dict[str, Divergence]
    lengths: tuple[LengthError, ...]
    needed_length: int | None
    has_inner_truncation: bool  # whether even length 1 opens a truncation
    history: tuple[HistoryPoint, ...] = ()

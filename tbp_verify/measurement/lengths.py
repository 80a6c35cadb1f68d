"""The truncation lengths that a measurement evaluates."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from tbp_verify.comparison.lags import make_length_grid


class TruncationSchedule(NamedTuple):
    """Every `stride` steps, the new losses are backpropagated through `length` steps."""

    stride: int
    length: int

    @property
    def overlap(self) -> int:
        """The number of steps that a backward pass shares with the previous one."""
        return self.length - self.stride

    @property
    def cost(self) -> float:
        """Time × memory: the steps computed per step of data, times the steps held in memory."""
        return self.length / self.stride * self.length

    @property
    def rule(self) -> str:
        """The name of the rule, whose first chunk starts at step 0."""
        return f"tbptt:{self.stride},{self.length}" if self.overlap else f"chunk:{self.length}"

    @property
    def average_key(self) -> str:
        """The key in `BatchAggregator.metrics` of the rule's average over shifts of its cuts."""
        return f"average of {self.rule}"


@dataclass(frozen=True)
class LengthGrid:
    """The candidate lengths for sequences of `step_count` steps, in ascending order."""

    step_count: int
    segment_length: int
    requested_chunk: int  # at most `step_count`
    max_window: int

    @cached_property
    def chunk_lengths(self) -> list[int]:
        """The geometric grid, and the requested chunk length."""
        grid = make_length_grid(self.step_count, self.segment_length)
        return sorted({*grid, self.requested_chunk})

    @cached_property
    def window_lengths(self) -> list[int]:
        """The chunk lengths below `max_window`, and `max_window`."""
        return sorted({min(length, self.max_window) for length in self.chunk_lengths})

    @cached_property
    def chunk_schedules(self) -> list[TruncationSchedule]:
        """The chunk lengths, and the next aligned length after each that is not aligned.

        A length is aligned if the last chunk is at least half full. A loss at the final step sees
        only that chunk. Without the extra lengths, one more step in the sequence could change the
        recommendation from 32 to 48; with them, it changes to 33.
        """

        def is_aligned(length: int) -> bool:
            return 2 * ((self.step_count - 1) % length + 1) >= length

        lengths = set(self.chunk_lengths[:-1])
        for start, stop in pairwise(self.chunk_lengths):
            lengths.add(next(filter(is_aligned, range(start, stop, self.segment_length)), start))
        return [TruncationSchedule(length, length) for length in sorted(lengths)]

    @cached_property
    def overlap_schedules(self) -> list[TruncationSchedule]:
        """The schedules that also backpropagate through the previous chunk."""
        strides = [length for length in self.chunk_lengths if 2 * length < self.step_count]
        return [TruncationSchedule(stride, 2 * stride) for stride in strides]

    @property
    def schedules(self) -> list[TruncationSchedule]:
        """All schedules that are shorter than the sequence."""
        return self.chunk_schedules + self.overlap_schedules

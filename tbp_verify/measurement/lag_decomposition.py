"""Evaluate every window, and every schedule's average over shifts, in one pass over the lags.

Let tail(k) be the sum of the gradient's components with a lag of k or more. `window:K` drops
tail(K). Under a random shift of `tbptt:K1,K2`, the window of a loss is uniform over the K1 lengths
up to K2, so the rule drops the mean of those tails on average. A chunk is the case K1 = K2.
"""

from collections.abc import Iterator

import numpy as np

from tbp_verify.comparison.rounding import compute_rounding_threshold
from tbp_verify.core.arrays import Array
from tbp_verify.core.progress import track_progress
from tbp_verify.core.rules import FULL
from tbp_verify.measurement.aggregation import GradientDifference, LinearizedBatch
from tbp_verify.measurement.lengths import LengthGrid, TruncationSchedule

# Beyond `max_window`, the pass ends once every part's tail is below this fraction of the tolerance.
_REMAINDER_FRACTION = 0.1
# It ends in any case after this multiple of `max_window` or this many segments, whichever is more.
_MAX_WINDOW_MULTIPLE, _MIN_SEGMENT_LIMIT = 4, 128


def compute_lag_differences(
    batch: LinearizedBatch, grid: LengthGrid, tolerance: float
) -> Iterator[GradientDifference]:
    """Yield the difference of each window and schedule, with a remainder bound past the pass."""
    linearization, segment_length = batch.linearization, batch.linearization.segment_length
    windows, schedules = {*grid.window_lengths, grid.requested_chunk}, grid.schedules
    max_length = min(
        max([*windows, *(schedule.length for schedule in schedules)]),
        max(_MAX_WINDOW_MULTIPLE * grid.max_window, _MIN_SEGMENT_LIMIT * segment_length),
    )
    tail, tail_sum, length = batch.full_gradient.copy(), np.zeros_like(batch.full_gradient), 0
    sums_at_overlap: dict[TruncationSchedule, Array] = {}
    full_norms = batch.inputs.compute_norms(batch.full_gradient)
    negligible_norm = compute_rounding_threshold(full_norms[-1], linearization.rounding_floor)
    max_remainders = np.maximum(_REMAINDER_FRACTION * tolerance * full_norms, negligible_norm)

    def average_tails(schedule: TruncationSchedule, bound: Array | float) -> GradientDifference:
        start_sum = sums_at_overlap.pop(schedule, tail_sum) if schedule.overlap else 0
        vector = (start_sum - tail_sum) * (segment_length / schedule.stride)
        return GradientDifference(schedule.average_key, vector, bound)

    components = linearization.split_by_lag(FULL, max_length)
    lag_count = min(grid.max_window, linearization.steps) // segment_length
    for component in track_progress(components, f"{batch.label}lags", lag_count):
        length = min(length + segment_length, linearization.steps)
        tail -= batch.select_included(component) if length < linearization.steps else tail
        tail_sum += tail
        if length in windows:
            yield GradientDifference(f"window:{length}", -tail)
        yield from (average_tails(each, 0.0) for each in schedules if each.length == length)
        sums_at_overlap |= {each: tail_sum.copy() for each in schedules if each.overlap == length}
        if length >= grid.max_window and all(batch.inputs.compute_norms(tail) <= max_remainders):
            break

    remainder_norms = batch.inputs.compute_norms(tail)
    for window in windows:
        if window > length:
            yield GradientDifference(f"window:{window}", np.zeros_like(tail), remainder_norms)
    for schedule in schedules:
        if schedule.length > length:
            missing_fraction = min(1, (schedule.length - length) / schedule.stride)
            yield average_tails(schedule, remainder_norms * missing_fraction)

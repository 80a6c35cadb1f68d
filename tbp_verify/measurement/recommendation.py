"""Select the minimum truncation lengths that meet the tolerance.

A length must pass twice: averaged over shifts of its cuts, as must every longer length, and then
unshifted, as a training loop applies it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence

from tbp_verify.comparison.lags import find_minimum_length
from tbp_verify.measurement.aggregation import BatchAggregator
from tbp_verify.measurement.lengths import LengthGrid, TruncationSchedule
from tbp_verify.measurement.results import (
    LengthCurves,
    LengthMetrics,
    LengthRange,
    Metrics,
    MinimumLengths,
    Recommendation,
)

type ErrorGetter = Callable[[Metrics], float | None]


def recommend_rules(
    aggregator: BatchAggregator, grid: LengthGrid, tolerance: float
) -> Iterator[Recommendation]:
    """Yield the shortest overlapping schedule if it is cheaper, and then the shortest chunks."""
    whole_sequence = TruncationSchedule(grid.step_count, grid.step_count)
    chunks = _select_schedule(aggregator, grid.chunk_schedules, tolerance) or whole_sequence
    cheaper = [schedule for schedule in grid.overlap_schedules if schedule.cost < chunks.cost]
    for schedule in filter(None, (_select_schedule(aggregator, cheaper, tolerance), chunks)):
        candidates = cheaper if schedule.overlap else grid.chunk_schedules
        yield Recommendation(
            **vars(aggregator.metrics[schedule.rule]),
            rule="full" if schedule == whole_sequence else schedule.rule,
            stride=schedule.stride,
            steps_kept=schedule.length,
            memory=schedule.length / grid.requested_chunk,
            time=schedule.length / schedule.stride,
            deciding_part=_find_deciding_part(aggregator, candidates, schedule),
        )


def _select_schedule(
    aggregator: BatchAggregator, candidates: Sequence[TruncationSchedule], tolerance: float
) -> TruncationSchedule | None:
    """Return the shortest candidate that passes, and evaluate unshifted rules on demand."""
    metrics = aggregator.metrics
    bounds = {each.length: metrics[each.average_key].error_bound for each in candidates}
    minimum = find_minimum_length(bounds, bounds.get, tolerance)
    passing = [each for each in candidates if minimum and each.length >= minimum]
    for schedule in passing:
        if schedule.rule not in metrics:
            aggregator.evaluate_rules([each.rule for each in passing if each.rule not in metrics])
        if metrics[schedule.rule].meets_tolerance_in_all_parts(tolerance):
            return schedule
    return None


def _find_deciding_part(
    aggregator: BatchAggregator,
    candidates: Sequence[TruncationSchedule],
    selected: TruncationSchedule,
) -> str | None:
    """Return the worst part at the next shorter length, or at `selected` if it is the shortest."""
    shorter = max((each for each in candidates if each.length < selected.length), default=selected)
    evaluated = filter(None, map(aggregator.metrics.get, (shorter.rule, shorter.average_key)))
    return max(evaluated, key=lambda metrics: metrics.worst_error).worst_part


def find_minimum_chunk(
    groups: Collection[str], aggregator: BatchAggregator, grid: LengthGrid, tolerance: float
) -> int | None:
    """Return the minimum of `grid.chunk_lengths` that meets `tolerance` in each of `groups`."""

    def get_error(key: str) -> float | None:
        bounds = aggregator.group_error_bounds[key]
        return max((bound for group, bound in bounds.items() if group in groups), default=None)

    schedules = [TruncationSchedule(length, length) for length in grid.chunk_lengths]
    return _find_passing_chunk(
        {schedule.length: get_error(schedule.average_key) for schedule in schedules[:-1]},
        {schedule.length: get_error(schedule.rule) for schedule in schedules},
        tolerance,
    )


def _find_passing_chunk(
    averaged: dict[int, float | None], unshifted: dict[int, float | None], tolerance: float
) -> int | None:
    """Return the minimum length that passes twice, given both errors by ascending length."""
    minimum = find_minimum_length(averaged, averaged.get, tolerance) or max(unshifted)
    for length, error in unshifted.items():
        if length >= minimum and error is not None and error <= tolerance:
            return length
    return None


def find_minimum_lengths(
    aggregator: BatchAggregator,
    grid: LengthGrid,
    curves: LengthCurves,
    chunk_length: int,
    tolerance: float,
) -> MinimumLengths:
    """Return the recommended `chunk_length` with the minimum window and the range of each."""

    def find_window(get_error: ErrorGetter) -> int | None:
        errors = _index_by_length(curves.window, get_error)
        return find_minimum_length(errors, errors.get, tolerance)

    def find_chunk(get_error: ErrorGetter) -> int | None:
        averaged = _index_by_length([*curves.shifted, curves.chunk[-1]], get_error)
        return _find_passing_chunk(averaged, _index_by_length(curves.chunk, get_error), tolerance)

    def find_range(
        find_length: Callable[[ErrorGetter], int | None], curve: list[LengthMetrics]
    ) -> LengthRange | None:
        if curve[0].low is None:
            return None
        return LengthRange(find_length(_get_lower_error), find_length(_get_upper_error))

    # A window of multi-step segments does not bound the path length: it also cuts shorter paths.
    has_step_lags = grid.segment_length == 1
    return MinimumLengths(
        chunk=chunk_length,
        window=find_window(lambda metrics: metrics.error_bound) if has_step_lags else None,
        chunk_range=find_range(find_chunk, curves.chunk),
        window_range=find_range(find_window, curves.window) if has_step_lags else None,
        is_limited_by_longest=any(
            _fails_by_remainder(aggregator, schedule.average_key, tolerance)
            for schedule in grid.chunk_schedules
            if schedule.length < chunk_length
        ),
    )


def _index_by_length(curve: list[LengthMetrics], get_error: ErrorGetter) -> dict[int, float | None]:
    return {point.length: get_error(point) for point in curve}


# The confidence interval is that of the whole gradient. The parts count with their point estimates.
def _get_lower_error(metrics: Metrics) -> float:
    return max(metrics.low or 0, metrics.worst_error)


def _get_upper_error(metrics: Metrics) -> float | None:
    return None if metrics.high is None else max(metrics.high + metrics.doubt, metrics.worst_error)


def _fails_by_remainder(aggregator: BatchAggregator, key: str, tolerance: float) -> bool:
    """Return whether `key` exceeds `tolerance` only because of the lags that were not computed."""
    error, bound = max(aggregator.group_errors[key].values()), aggregator.metrics[key].worst_error
    return error <= tolerance and bound > max(tolerance, error + tolerance / 2)

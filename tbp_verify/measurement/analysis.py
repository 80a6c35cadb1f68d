"""Compute all results of a measurement."""

from collections.abc import Iterator
from functools import partial
from numbers import Real
from typing import Any

from tbp_verify.comparison.lags import round_to_segments
from tbp_verify.core.arrays import compute_norm, validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.core.limits import check_resource_limits
from tbp_verify.core.progress import track_progress
from tbp_verify.gradients.steps.stops import measure_stops
from tbp_verify.gradients.unrolled import Unrolled
from tbp_verify.measurement.aggregation import (
    BatchAggregator,
    GradientDifference,
    LinearizedBatch,
    View,
)
from tbp_verify.measurement.inputs import AnalysisInput, StepSource, gather_slices
from tbp_verify.measurement.lag_decomposition import compute_lag_differences
from tbp_verify.measurement.lengths import LengthGrid
from tbp_verify.measurement.optimizers import create_scaling
from tbp_verify.measurement.recommendation import (
    find_minimum_chunk,
    find_minimum_lengths,
    recommend_rules,
)
from tbp_verify.measurement.results import (
    DataSummary,
    LengthCurves,
    LengthMetrics,
    MeasurementResults,
    PartMetrics,
    RuleMetrics,
)
from tbp_verify.models.case import Case

_DEFAULT_CHUNK_LENGTH = 32
_CUT_PATHS_KEY = "paths shorter than a chunk that cross a cut"
_WORKING_VECTOR_COUNT = 16  # the gradient-sized temporaries of one batch


def compute_results(
    inputs: AnalysisInput,
    *,
    chunk: int | None,
    tolerance: float,
    longest: int,
    optimizer: Any = None,
) -> MeasurementResults:
    """Validate the options of `measure`, evaluate every length, and select the recommendations."""
    if not (isinstance(tolerance, Real) and 0 < float(tolerance) < 1):
        raise InputError(f"tolerance must be between 0 and 1 (5% is 0.05), got {tolerance!r}")
    chunk, grid = _create_grid(inputs.data, chunk, longest)
    requested_rule = f"chunk:{grid.requested_chunk}"
    overlap_rule = f"tbptt:{grid.requested_chunk},{2 * grid.requested_chunk}"
    baseline_rules = [overlap_rule, *inputs.baseline_rules]
    _check_resources(inputs, grid, len(baseline_rules))
    apply_scaling, assumed_optimizer = (
        (None, None) if optimizer is None else create_scaling(optimizer, inputs.weights)
    )
    first_case = inputs.cases[0]
    stops = (
        measure_stops(first_case.get_recorded_pass()) if isinstance(first_case, Unrolled) else []
    )
    aggregator = BatchAggregator(inputs, apply_scaling, requested_rule)
    aggregator.run_pass(partial(_compute_differences, grid, baseline_rules, tolerance))
    _validate_recurrence(inputs, aggregator)
    recommendations = list(recommend_rules(aggregator, grid, tolerance))
    chunk_length, metrics = recommendations[-1].steps_kept, aggregator.metrics

    def get_point(length: int, key: str) -> LengthMetrics:
        return LengthMetrics(**vars(metrics[key]), length=length)

    lengths = sorted({*grid.chunk_lengths, chunk_length})
    schedules = [schedule for schedule in grid.chunk_schedules if schedule.length in lengths]
    curves = LengthCurves(
        chunk=[get_point(length, f"chunk:{length}") for length in lengths],
        window=[get_point(length, f"window:{length}") for length in grid.window_lengths],
        shifted=[get_point(schedule.length, schedule.average_key) for schedule in schedules],
    )
    scaled = aggregator.view_metrics.get(View(is_scaled=True))
    if scaled and scaled.norm_ratio is None:
        raise InputError(
            "optimizer moves no weight in response to this gradient, as at a learning rate of 0, "
            "so it has no scaled error; measure at another update, or omit optimizer"
        )
    has_step_lags = grid.segment_length == 1  # the lags within a segment cannot be separated
    return MeasurementResults(
        source=inputs.source,
        network=inputs.network,
        states=aggregator.state_names,
        data=inputs.data,
        tolerance=float(tolerance),
        asked=get_point(chunk, requested_rule),
        scaled=scaled,
        assumed_optimizer=assumed_optimizer,
        unseen=metrics[f"window:{grid.requested_chunk}"] if has_step_lags else None,
        cuts=metrics[_CUT_PATHS_KEY] if has_step_lags else None,
        needed=find_minimum_lengths(aggregator, grid, curves, chunk_length, tolerance),
        remedies=recommendations,
        norm=compute_norm(aggregator.full_gradient),
        noise=aggregator.noise,
        rounding_floor=aggregator.rounding_floor,
        curves=curves,
        parts=list(_compute_part_metrics(inputs, aggregator, grid, tolerance)),
        rules=[RuleMetrics(**vars(metrics[rule]), rule=rule) for rule in baseline_rules],
        stops=stops,
    )


def _create_grid(data: DataSummary, chunk: int | None, longest: int) -> tuple[int, LengthGrid]:
    """Return `chunk` or its default, and the lengths to evaluate."""
    steps, every = data.steps, data.every
    if chunk is None:
        chunk = round_to_segments(min(_DEFAULT_CHUNK_LENGTH, steps // 2), steps, every)
    if (chunk := validate_integer(chunk, "chunk")) < steps and chunk % every:
        raise InputError(f"chunk must be a multiple of {every} with every={every}, got {chunk}")
    max_window = round_to_segments(validate_integer(longest, "longest"), steps, every)
    return chunk, LengthGrid(steps, every, min(chunk, steps), min(max_window, steps))


def _check_resources(inputs: AnalysisInput, grid: LengthGrid, baseline_count: int) -> None:
    rule_count = len(grid.chunk_lengths) + baseline_count
    difference_count = rule_count + len(grid.window_lengths) + len(grid.schedules)
    vector_count = _WORKING_VECTOR_COUNT + (difference_count if len(inputs.cases) > 1 else 0)
    pass_count = rule_count + grid.max_window / grid.segment_length
    # The batch size of a step function is unknown, so its estimate is a lower bound.
    row_count = sum(x.steps * (x.batch if isinstance(x, Case) else 1) for x in inputs.cases)
    check_resource_limits(
        "this measurement",
        float_count=vector_count * inputs.network.parameters,
        operation_count=2 * pass_count * row_count * inputs.network.parameters,
        sizes_to_reduce="the data or the longest window, or measure one batch at a time",
    )


def _compute_differences(
    grid: LengthGrid, baseline_rules: list[str], tolerance: float, batch: LinearizedBatch
) -> Iterator[GradientDifference]:
    """Yield the batch's difference for every chunk length, baseline rule, window and schedule."""
    rules = [f"chunk:{length}" for length in grid.chunk_lengths if length != grid.requested_chunk]
    rules += baseline_rules
    for rule in track_progress(rules, f"{batch.label}chunks", len(rules)):
        yield batch.compute_difference(rule)
    yield (requested := batch.compute_difference(f"chunk:{grid.requested_chunk}"))
    for difference in compute_lag_differences(batch, grid, tolerance):
        yield difference
        if difference.key == f"window:{grid.requested_chunk}":
            vector = requested.vector - difference.vector
            yield GradientDifference(_CUT_PATHS_KEY, vector, difference.remainder_bound)


def _validate_recurrence(inputs: AnalysisInput, aggregator: BatchAggregator) -> None:
    if not isinstance(inputs.source, StepSource) or inputs.data.steps <= inputs.data.every:
        return
    if aggregator.metrics[f"chunk:{inputs.data.every}"].error == 0:
        raise InputError(
            "no gradient passes from any step to the previous one, so there is nothing to "
            "truncate; check that step uses its state argument and returns the new state"
        )


def _compute_part_metrics(
    inputs: AnalysisInput, aggregator: BatchAggregator, grid: LengthGrid, tolerance: float
) -> Iterator[PartMetrics]:
    full_gradient = aggregator.full_gradient
    for part, slices in inputs.parts.items():
        groups = {name for name, inner in inputs.groups.items() if set(inner) <= set(slices)}
        scaled = aggregator.view_metrics.get(View(part.name, is_scaled=True))
        part_norm = compute_norm(gather_slices(full_gradient, slices))
        yield PartMetrics(
            **vars(aggregator.view_metrics[View(part.name)]),
            **part._asdict(),
            share=(part_norm / compute_norm(full_gradient)) ** 2,
            needed=find_minimum_chunk(groups, aggregator, grid, tolerance),
            scaled_error=scaled.error if scaled and scaled.norm_ratio is not None else None,
        )

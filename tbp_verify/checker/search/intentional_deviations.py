"""Separation of faults from intentional deviations: clipping, and guards against log(0)."""

import math
from collections.abc import Iterator

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.finite_differences.block_evaluation import iter_block_results
from tbp_verify.checker.finite_differences.comparison import BEST_RESOLUTION, DirectionalComparison
from tbp_verify.checker.finite_differences.fitting import STENCIL_5, STENCIL_9
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.points import Point
from tbp_verify.checker.finite_differences.vectors import add_scaled, compute_ratio
from tbp_verify.checker.search.clipping import detect_clipping
from tbp_verify.core.arrays import FLOAT64_EPSILON

_BISECTION_COUNT = 14
# A relative distance past the onset, and the ratio of a clip's error to the noise at that distance.
_ONSET_TEST_FLOAT64, _ONSET_TEST_LOW_PRECISION = (0.02, 30), (0.3, 4)
_STEEP_GROWTH = 4  # twice the growth of a linear error when the distance from its onset doubles
_MIN_FRACTION = 0.01  # of the segment from the given weights to the random ones


def find_unclipped_wrong_blocks(check: GradientCheck) -> Iterator[str]:
    """Yield the wrong blocks whose error clipping does not explain."""
    for name, result in iter_block_results(check):
        if result.is_wrong and not detect_clipping(check, name):
            yield name


def find_wrong_blocks(check: GradientCheck) -> Iterator[str]:
    """Return the wrong blocks, lazily. Clipping counts at the given weights, not at random ones."""
    if check.point.kind != "given":
        return find_unclipped_wrong_blocks(check)
    return (name for name, result in iter_block_results(check) if result.is_wrong)


def has_wrong_block(check: GradientCheck) -> bool:
    """Return whether `find_wrong_blocks` finds any. It evaluates no block after the first."""
    return next(find_wrong_blocks(check), None) is not None


def is_consistent(check: GradientCheck) -> bool:
    """Return whether a check with no wrong block matches jointly, but for clips and `rtol`."""
    joint = check.joint_comparison
    if joint.is_match or any(result.is_wrong for result in check.block_results.values()):
        return True
    return joint.difference <= 2 * check.get_allowed_difference(check.names)


def has_abrupt_onset(check: GradientCheck, given: Point) -> bool:
    """Return whether the error starts like a clip's, between `given` and the point of `check`.

    The error of a wrong formula fades smoothly as the weights shrink, and that of a long truncation
    exponentially. A clip inside the backward pass, which the final gradient does not show, has no
    error up to its threshold and a linear one after it. A derivative that is wrong beyond a
    threshold jumps instead. So does a clamp in the loss, which correct code may reach at saturated
    points, so there a jump counts too.
    """
    name = next(find_wrong_blocks(check))
    segment = add_scaled(check.point.blocks, given.blocks, -1)
    direction = check.sample_direction([name])

    def compare_at(fraction: float, target_error: float = 0.0) -> DirectionalComparison | None:
        between = check.try_replace(add_scaled(given.blocks, segment, fraction), names=[name])
        if between and check.calibration.stencil is STENCIL_5:
            between.calibration = check.calibration
        return between.compare_along(direction, target_error=target_error) if between else None

    low, high = _MIN_FRACTION, 1.0
    difference = check.block_results[name].difference
    start = compare_at(low, difference / thresholds.MIN_SIGNAL_TO_NOISE**2)
    if start and start.is_match:
        start = compare_at(low)
    if start is None or not start.is_match:
        return False
    start_error = compute_ratio(start.difference, start.magnitude or math.inf)
    roundoff = max(BEST_RESOLUTION, thresholds.ERROR_BOUND_SIGMAS * start_error)

    def estimate_noise(comparison: DirectionalComparison) -> float:
        return comparison.numerical.error_bound + roundoff * comparison.magnitude

    noise = estimate_noise(start)
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        comparison = compare_at(middle)
        if comparison and comparison.difference <= estimate_noise(comparison):
            low, noise = middle, estimate_noise(comparison)
        else:
            high = middle
    is_float64 = check.epsilon == FLOAT64_EPSILON
    stride, min_ratio = _ONSET_TEST_FLOAT64 if is_float64 else _ONSET_TEST_LOW_PRECISION
    onset, first, second = (compare_at(high * (1 + index * stride)) for index in range(3))
    if onset is None or first is None or second is None:
        return False
    max_growth = max(min_ratio / 3, _STEEP_GROWTH)
    if first.difference <= min_ratio * noise or second.difference > max_growth * first.difference:
        return False
    return first.difference > _STEEP_GROWTH * onset.difference or check.point.kind == "saturated"


def estimate_shared_error(check: GradientCheck) -> float:
    """Return the largest relative error if all of several blocks have one, and otherwise infinity.

    An error in every block is the symptom of an epsilon guard in the loss.
    """
    errors = []
    for name in reversed(check.names):  # a readout, which is rarely wrong, tends to be last
        entries = np.abs(check.analytical_gradient[name])
        is_unclipped = (entries < entries.max()) | (entries.size == 1)
        if not entries[is_unclipped].any():
            continue
        direction = check.sample_direction([name], mask=is_unclipped)
        comparison = check.compare_along(direction, STENCIL_9)
        if comparison.difference <= comparison.numerical.error_bound:
            return math.inf
        errors.append(comparison.difference / comparison.magnitude)
    return max(errors) if len(errors) > 1 else math.inf

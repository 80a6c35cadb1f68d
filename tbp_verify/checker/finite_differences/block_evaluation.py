"""The decision, for each block of a `GradientCheck`, whether its gradient is wrong."""

import math
from collections.abc import Iterator

from tbp_verify.checker import thresholds
from tbp_verify.checker.finite_differences.comparison import BlockResult
from tbp_verify.checker.finite_differences.confirmation import add_gradient_noise, confirm_mismatch
from tbp_verify.checker.finite_differences.fitting import STENCIL_5
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.sampling import accept_within_tolerance
from tbp_verify.checker.finite_differences.vectors import compute_ratio

_COARSE_RESOLUTION = thresholds.RESOLUTION / 4  # still fine enough to pass a block


def evaluate_block(check: GradientCheck, name: str, target_error: float = 0.0) -> BlockResult:
    """Return the result for one block, and store it in `check`.

    A block is wrong only if the mismatch recurs at a nearby point, along another direction.
    """
    direction = check.sample_direction([name])
    first = check.compare_along(direction, target_error=target_error)
    first = add_gradient_noise(check, direction, first)
    result = BlockResult(False, first.bound_relative_error(first.analytical))
    if not first.is_match:
        nearby = check.perturbed_check
        if first.is_clear_mismatch and first.numerical.stencil is STENCIL_5:
            nearby.calibration = check.calibration
            target_error = first.difference / thresholds.MIN_SIGNAL_TO_NOISE
        direction = nearby.sample_direction([name])
        comparison = nearby.compare_along(direction, target_error=target_error)
        if second := confirm_mismatch(nearby, direction, comparison):
            signal = math.hypot(first.numerical.value, second.numerical.value)
            if signal <= first.numerical.error_bound + second.numerical.error_bound:
                signal = 0.0  # the true gradient is zero, so the relative error is infinite
            difference = math.hypot(first.difference, second.difference)
            wrong = BlockResult(True, compute_ratio(difference, signal), difference)
            result = accept_within_tolerance(check, name, first.numerical) or wrong
    check.block_results[name] = result
    return result


def _passes_jointly(check: GradientCheck) -> bool:
    return check.joint_comparison.is_match and not check.joint_comparison.numerical.is_constant


def evaluate_small_blocks(check: GradientCheck) -> None:
    """Evaluate individually each block that is too small for the joint comparison to resolve."""
    if not _passes_jointly(check):
        return
    for name in check.names:
        bound = check.joint_comparison.bound_directional_error(check.magnitudes[name])
        if name not in check.block_results and bound > thresholds.JOINT_RESOLUTION:
            evaluate_block(check, name)


def iter_block_results(check: GradientCheck) -> Iterator[tuple[str, BlockResult]]:
    """Yield each block's result: from the joint comparison if that passes, or else its own."""
    for name in check.names:
        if name in check.block_results:
            yield name, check.block_results[name]
            continue
        joint, magnitude = check.joint_comparison, check.magnitudes[name]
        if _passes_jointly(check):
            yield name, BlockResult(False, joint.bound_relative_error(magnitude))
        elif joint.is_clear_mismatch:  # a coarse comparison suffices beside a large error
            detectable = joint.difference / thresholds.MIN_SIGNAL_TO_NOISE
            yield name, evaluate_block(check, name, min(detectable, magnitude * _COARSE_RESOLUTION))
        else:
            yield name, evaluate_block(check, name)

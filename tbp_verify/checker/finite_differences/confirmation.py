"""Tests that rule out numerical artifacts before a mismatch counts as a wrong gradient."""

import math

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.values import FLOAT32_EPSILON
from tbp_verify.checker.finite_differences import fitting
from tbp_verify.checker.finite_differences.comparison import DirectionalComparison
from tbp_verify.checker.finite_differences.fitting import STENCIL_5, STENCIL_9, Stencil
from tbp_verify.checker.finite_differences.gradient_check import (
    LARGE_STEP,
    SMALL_STEP,
    GradientCheck,
)
from tbp_verify.checker.finite_differences.vectors import dot_blocks
from tbp_verify.core.arrays import Blocks


def _estimate_gradient_noise(
    check: GradientCheck, direction: Blocks, displacement: Blocks, stencil: Stencil, step: float
) -> float:
    """Bound the noise in the derivative along `direction`, as the point moves by `displacement`."""

    def compute_derivative(blocks: Blocks) -> float:
        result = check.function.compute_loss_and_gradient(blocks, check.steps)
        return dot_blocks(result.gradient, direction)

    base_value = check.project_gradient(direction)
    line = check.restrict_to_line(compute_derivative, displacement, base_value)
    return stencil.estimate_roughness(line, step)


def add_gradient_noise(
    check: GradientCheck, direction: Blocks, comparison: DirectionalComparison
) -> DirectionalComparison:
    """Return `comparison` with the analytical gradient's own noise added, if it is a mismatch.

    A nearby kink or chaos makes the analytical derivative jump along the line, unless the loss is
    smooth. Its rounding error may show only over a larger step, and through other blocks.
    """
    stencil, step = comparison.numerical.stencil, comparison.numerical.step
    if not comparison.is_match and stencil is not STENCIL_5:
        noise = _estimate_gradient_noise(check, direction, direction, stencil, step)
        comparison = comparison.add_uncertainty(noise)
    epsilon = max(FLOAT32_EPSILON, check.function.original_epsilon)
    roundoff = min(math.sqrt(epsilon), thresholds.SUMMATION_ULPS * epsilon) * check.total_magnitude
    if not comparison.is_match and comparison.difference < roundoff:
        stencil = STENCIL_9 if epsilon > FLOAT32_EPSILON else STENCIL_5
        step = max(SMALL_STEP, thresholds.DTYPE_ROUNDING_ULPS * epsilon)
        displacement = check.sample_direction(check.all_names)
        noise = _estimate_gradient_noise(check, direction, displacement, stencil, step)
        comparison = comparison.add_uncertainty(noise)
    return comparison


def confirm_mismatch(
    check: GradientCheck, direction: Blocks, comparison: DirectionalComparison
) -> DirectionalComparison | None:
    """Return `comparison` if it is a mismatch that neither noise nor quantization explains.

    Half precision inside the code hides part of the derivative from a small step. A large step
    then recovers it, or meets jumps in the loss that no kink in the analytical gradient explains.
    """
    comparison = add_gradient_noise(check, direction, comparison)
    fine, line = comparison.numerical, check.make_line_function(direction)
    if comparison.is_match:
        return None
    if fine.step > LARGE_STEP / 4:
        return comparison
    secant = fitting.compute_central_difference(line, LARGE_STEP)
    if abs(secant - fine.value) < comparison.difference / thresholds.ERROR_BOUND_SIGMAS:
        return comparison
    coarse = STENCIL_9.fit_derivative(line, LARGE_STEP, fine.noise)
    is_smooth = coarse.noise < thresholds.SUMMATION_ULPS * fine.noise
    if is_smooth or abs(coarse.value - comparison.analytical) > coarse.error_bound:
        return comparison
    if coarse.error_bound < abs(coarse.value - fine.value):
        return None
    kink_noise = _estimate_gradient_noise(check, direction, direction, STENCIL_9, LARGE_STEP)
    return None if coarse.error_bound > thresholds.ERROR_BOUND_SIGMAS * kink_noise else comparison

"""Detection of code that computes one function in its original dtype and another in float64."""

import math
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np

from tbp_verify.checker.adapters.function import UserFunction
from tbp_verify.checker.adapters.results import UserCodeError
from tbp_verify.checker.finite_differences.fitting import STENCIL_49
from tbp_verify.checker.finite_differences.points import Point
from tbp_verify.checker.finite_differences.vectors import add_scaled, dot_blocks
from tbp_verify.checker.search.precision import PrecisionComparison, evaluate_both_dtypes

_MIN_STANDARD_ERRORS = 3
_STEP_SIZES = (0.1, 0.04, 0.016, 0.005, 1e-3, 1e-4)  # an epsilon may add curvature at any scale


def is_dtype_dependent(
    function: UserFunction, given: Point, precision: PrecisionComparison
) -> bool:
    """Return whether the two losses diverge at the rate by which their gradients differ.

    They do if an epsilon depends on the dtype. A fault in the backward pass leaves the loss equal.
    """
    names = () if precision.non_finite_blocks else precision.unexplained_blocks
    return any(_do_losses_diverge(function, given, name, precision.steps) for name in names)


def _do_losses_diverge(function: UserFunction, given: Point, name: str, steps: int) -> bool:
    """Differentiate the difference of the losses along the gradient error of block `name`."""
    pair = evaluate_both_dtypes(function, given.blocks, steps)
    error_direction = pair.compute_error_direction(name)
    direction = {name: given.scales[name] * error_direction / np.abs(error_direction).max()}
    float64_derivative = dot_blocks(pair.float64.gradient, direction)
    expected = dot_blocks(pair.low_precision.gradient, direction) - float64_derivative

    def subtract_losses(use_tangent: bool, distance: float) -> float:
        blocks = function.weights.round_to_dtypes(add_scaled(given.blocks, direction, distance))
        with suppress(UserCodeError):
            tangent = distance * float64_derivative
            baseline = tangent if use_tangent else function.compute_loss(blocks, steps)
            with function.use_original_dtypes():
                return function.compute_loss(blocks, steps) - baseline
        return math.nan

    # The float64 loss cancels shared curvature. Its tangent serves where only that loss is curved.
    lines = (partial(subtract_losses, use_tangent) for use_tangent in (False, True))
    # A smaller step would be lost to rounding in the original dtype.
    step_sizes = (step for step in _STEP_SIZES if step > 2 * function.original_epsilon)
    for line, step in product(lines, step_sizes):
        fit = STENCIL_49.fit_derivative(line, step, min_noise=0.0)
        if max(expected / 2, _MIN_STANDARD_ERRORS * fit.standard_error) < fit.value < 2 * expected:
            return True
    return False

"""Classification of blocks whose numerical derivative is zero."""

from typing import Literal

from tbp_verify.backends.arrays import are_values_equal
from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.values import FLOAT32_EPSILON
from tbp_verify.checker.finite_differences.fitting import compute_central_difference
from tbp_verify.checker.finite_differences.gradient_check import LARGE_STEP, GradientCheck
from tbp_verify.checker.finite_differences.vectors import add_scaled, compute_ratio

_MIN_STEP = 1e-7  # so small that a spike rarely appears or vanishes within it
_DISTANT_STEPS = (1.0, -1.0, 4.0, -4.0)
_SECANT_STEPS = (2 * LARGE_STEP, 4 * LARGE_STEP)  # each spans many quantization levels
_SECANT_ALIGNMENT = 4.0  # with the gradient, so that the loss changes by far more than one level

type ZeroDerivativeCause = Literal["unused", "surrogate", "quantized"]


def is_unused(check: GradientCheck, name: str) -> bool:
    """Return whether the loss stays bitwise equal under large changes to block `name`."""
    exact = check.derive_check(reference=check.function.make_exact_objective)
    line = exact.make_line_function(check.sample_direction([name]))
    return all(line(step) == line(0) for step in _DISTANT_STEPS)


def _matches_secants(check: GradientCheck, name: str) -> bool:
    """Return whether a half-precision loss follows its gradient over large steps."""
    if check.function.original_epsilon <= FLOAT32_EPSILON:
        return False
    direction = check.sample_direction([name], _SECANT_ALIGNMENT)
    line, analytical = check.make_line_function(direction), check.project_gradient(direction)
    secants = (compute_central_difference(line, step) for step in _SECANT_STEPS)
    tolerance = thresholds.MAX_USABLE_ERROR * abs(analytical)
    return all(abs(secant - analytical) < tolerance for secant in secants)


def classify_zero_derivative(check: GradientCheck, name: str) -> ZeroDerivativeCause | None:
    """Return why the loss is constant over a step where the gradient predicts a change, if it is.

    If the weights are quantized, the gradient is constant too, and the plateaus are narrow. With a
    surrogate gradient, the gradient varies or the plateaus are wide. If only the results are
    quantized, the gradient varies too, but it matches the secants across the plateaus.
    """
    direction = check.sample_direction([name])
    roundoff = thresholds.SUMMATION_ULPS * check.epsilon * abs(check.loss)
    step = max(_MIN_STEP, compute_ratio(roundoff, check.project_gradient(direction)))
    line = check.make_line_function(direction)
    if step > LARGE_STEP or line(0) not in (line(step), line(-step)):
        return None
    if is_unused(check, name):
        return "unused"
    if _matches_secants(check, name):
        return "quantized"
    nearby = check.try_replace(add_scaled(check.point.blocks, direction, step))
    gradient = check.analytical_gradient[name]
    if nearby and not are_values_equal(nearby.analytical_gradient[name], gradient):
        return "surrogate"
    return "surrogate" if line(0) in (line(LARGE_STEP), line(-LARGE_STEP)) else "quantized"

"""The derivative of a scalar function at 0, with a measured error bound.

A polynomial is fitted to more samples than it has coefficients. Whatever corrupts the derivative
(rounding, curvature, a kink) also leaves a residual, and the step size is tuned to minimize that.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.values import infer_epsilon
from tbp_verify.core.arrays import FLOAT64_EPSILON, Array, compute_norm

type LineFunction = Callable[[float], float]  # a function restricted to a line through a point

# The tuning of the step size. These affect the number of fits, and not the validity of a fit.
_MIN_STEP, MAX_STEP = 1e-12, 0.5
_REDUCTION_FACTOR, _GROWTH_FACTOR, _GROWTH_FACTOR_IF_CONSTANT = 16, 8, 32
_SLOW_GROWTH_STEP, _SLOW_GROWTH_FACTOR = 0.005, 2.5
_ROUNDOFF_MARGIN = 8  # times the noise of a single rounding, which is a quarter of an epsilon

# At this step size, the rounding and truncation errors of a forward difference are about equal.
_FORWARD_STEP = math.sqrt(FLOAT64_EPSILON)


def compute_central_difference(line: LineFunction, step: float) -> float:
    """Return the two-point estimate of the derivative of `line` at 0."""
    return (line(step) - line(-step)) / (2 * step)


class Stencil:
    """Sample nodes in [-1, 1], and the least-squares polynomial fit through them."""

    def __init__(self, pair_count: int, degree: int, safety_factor: float = 1.0) -> None:
        # The spacing is uneven, so that the plateaus of a rounded function cannot align with it.
        positive = np.sin(np.pi / 2 * np.arange(1, pair_count + 1) / (pair_count + 0.5))
        self.nodes = np.concatenate([[0.0], positive, -positive])
        powers = np.vander(self.nodes, degree + 1, increasing=True)
        self._linear_weights, self._quadratic_weights = np.linalg.pinv(powers)[1:3]
        self._to_residual = self._make_projector(degree) / math.sqrt(2 * pair_count - degree)
        self._to_derivative_residual = self._make_projector(degree - 1)
        self._noise_gain = safety_factor * compute_norm(self._linear_weights)
        self.safety_factor = safety_factor

    def _make_projector(self, degree: int) -> Array:
        """Return the matrix that maps samples to their residual from a polynomial of `degree`."""
        basis = np.linalg.qr(np.vander(self.nodes, degree + 1))[0]
        return np.asarray(np.eye(len(self.nodes)) - basis @ basis.T)

    def fit_derivative(self, line: LineFunction, step: float, min_noise: float) -> Derivative:
        """Estimate the derivative of `line` at 0, from samples within `step` of 0."""
        values = np.array([line(step * node) for node in self.nodes])
        changes = values - values[0]
        if not np.isfinite(changes).all():
            return Derivative(0.0, math.inf, self, step, noise=math.inf)
        roundoff = max(min_noise, infer_epsilon(values) * np.abs(values).max() / 4, math.ulp(0))
        noise = max(compute_norm(self._to_residual @ changes), float(roundoff))
        return Derivative(
            value=float(self._linear_weights @ changes) / step,
            error_bound=thresholds.ERROR_BOUND_SIGMAS * self._noise_gain * noise / step,
            stencil=self,
            step=step,
            noise=noise,
            quadratic_coefficient=abs(float(self._quadratic_weights @ changes)) / step**2,
            is_roundoff_limited=noise <= _ROUNDOFF_MARGIN * roundoff,
            is_constant=len(set(values)) <= len(values) // 2 + 1,
        )

    def estimate_roughness(self, derivative: LineFunction, step: float) -> float:
        """Return an error bound for an analytical `derivative`, from its residual along a line."""
        values = np.array([derivative(step * node) for node in self.nodes])
        residual = self._to_derivative_residual @ (values - values[0])
        noise = compute_norm(residual) / math.sqrt(len(values))
        return thresholds.ERROR_BOUND_SIGMAS * noise if math.isfinite(noise) else math.inf


STENCIL_5 = Stencil(pair_count=2, degree=2)
STENCIL_9 = Stencil(pair_count=4, degree=4)
# Its many degrees of freedom estimate the noise accurately, so it needs a smaller safety factor.
STENCIL_49 = Stencil(pair_count=24, degree=4, safety_factor=0.5)


class Derivative(NamedTuple):
    """A numerical derivative, and the properties of the fit that gave it."""

    value: float
    error_bound: float  # on the distance from `value` to the true derivative
    stencil: Stencil
    step: float
    noise: float  # the standard deviation of the function's values about the fit
    quadratic_coefficient: float = 0.0  # half the absolute second derivative
    is_roundoff_limited: bool = False  # the noise is rounding, so a smaller step cannot help
    is_constant: bool = False  # most samples were equal: a flat function, or too small a step

    @property
    def standard_error(self) -> float:
        return self.error_bound / (thresholds.ERROR_BOUND_SIGMAS * self.stencil.safety_factor)

    def estimate_low_order(
        self, line: LineFunction, magnitude: float, target_error: float
    ) -> Derivative | None:
        """Differentiate an equally smooth `line` with 1 or 2 samples, if that meets the target."""
        if self.stencil is not STENCIL_5:
            return None
        step, sigmas = _FORWARD_STEP, thresholds.ERROR_BOUND_SIGMAS
        bound = sigmas * (self.noise / step + (self.quadratic_coefficient + magnitude) * step)
        if bound <= target_error:
            value = (line(step) - line(0)) / step
        elif (bound := sigmas * self.error_bound) <= target_error:
            value = compute_central_difference(line, self.step)
        else:
            return None
        return self._replace(value=value, error_bound=bound) if math.isfinite(value) else None


def _select_best_fit(fits: list[Derivative]) -> Derivative:
    """Return the fit with the smallest error bound, or the widest one if all are constant."""
    finite = [fit for fit in fits if fit.error_bound < math.inf]
    if varying := [fit for fit in finite if not fit.is_constant]:
        return min(varying, key=lambda fit: fit.error_bound)
    return max(finite or fits, key=lambda fit: fit.step)


def estimate_derivative(
    line: LineFunction,
    analytical: float,
    target_error: float,
    stencil: Stencil,
    step: float,
    min_noise: float = 0.0,
) -> Derivative:
    """Return the derivative of `line` at 0, with an adaptive step size.

    Args:
        line: The function to differentiate.
        analytical: The derivative under test. It never biases a fit: it only widens the error
            bound where two step sizes contradict each other and one of them agrees with it.
        target_error: Tuning stops when the error bound is within this, or at its minimum.
        stencil: The nodes of each fit.
        step: The initial step size.
        min_noise: The noise that `line` is known to have.
    """
    fits = [stencil.fit_derivative(line, step, min_noise)]

    def has_converged() -> bool:
        best = _select_best_fit(fits)
        return not best.is_constant and best.error_bound <= target_error

    last = fits[0]
    while last.step > _MIN_STEP and not (
        has_converged() or last.is_roundoff_limited or last.is_constant
    ):
        previous, last = (
            last,
            stencil.fit_derivative(line, last.step / _REDUCTION_FACTOR, min_noise),
        )
        fits.append(last)
        # A residual that persists is noise, unless it exceeds the derivative, as in chaos.
        is_persistent = last.noise > previous.noise / math.sqrt(_REDUCTION_FACTOR)
        if is_persistent and previous.error_bound < abs(previous.value):
            break
    last = fits[0]
    while not has_converged() and _select_best_fit(fits) is last:
        if not (last.error_bound < math.inf and last.step < MAX_STEP):
            break
        growth = _GROWTH_FACTOR if last.step < _SLOW_GROWTH_STEP else _SLOW_GROWTH_FACTOR
        step = last.step * (_GROWTH_FACTOR_IF_CONSTANT if last.is_constant else growth)
        last = stencil.fit_derivative(line, min(step, MAX_STEP), min_noise)
        fits.append(last)

    best = _select_best_fit(fits)
    for fit in fits:
        is_supporting = not fit.is_constant and abs(fit.value - analytical) <= fit.error_bound
        if is_supporting and fit.error_bound < abs(fit.value - best.value):
            return fit._replace(error_bound=max(fit.error_bound, abs(best.value - analytical)))
    return best

"""The relative error of a block, from comparisons along many random directions.

Along one direction the errors of several entries may cancel. Over many, the mean squared difference
is the squared error plus the squared noise, so it bounds the error without a model of the noise.
"""

import math

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.finite_differences import fitting
from tbp_verify.checker.finite_differences.comparison import BlockResult, DirectionalComparison
from tbp_verify.checker.finite_differences.confirmation import confirm_mismatch
from tbp_verify.checker.finite_differences.fitting import STENCIL_9, STENCIL_49, Derivative, Stencil
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.vectors import compute_ratio, compute_rms
from tbp_verify.core.arrays import Blocks, compute_norm

# For each number of directions, the factor by which the error exceeds the RMS difference with a
# probability below 1e-3, from the chi-squared distribution.
CONFIDENCE_FACTORS = {4: 6.7, 8: 3.1, 16: 2.1, 32: 1.6}
_OVERESTIMATE_FACTOR = 1.4  # the RMS over 32 directions exceeds the error by this just as rarely
MIN_DIRECTION_COUNT = 16  # gives the error to within a third
_STEP_GROWTH_FACTOR = 2.5
_TUNING_STOP_RATIO = 4  # no larger step is tried once the error bound is this times its minimum
_TUNING_DIRECTION_COUNT = 3
_NEAR_OPTIMAL_RATIO = 1.3  # of the steps this close to the minimum, the smallest has least bias
_RETUNING_RATIO = 4  # a line with this times the usual error bound met a kink or left the domain
_STENCIL_49_GAIN = 3  # the largest factor by which `STENCIL_49` reduces the noise


class DirectionSample:
    """Comparisons of one block along random directions, all with the step size of `calibration`."""

    def __init__(
        self, check: GradientCheck, name: str, calibration: Derivative, stencil: Stencil
    ) -> None:
        self._check, self._name, self._stencil = check, name, stencil
        self._step, self._target_error = calibration.step, _RETUNING_RATIO * calibration.error_bound
        self._directions: list[Blocks] = []
        self._comparisons: list[DirectionalComparison] = []

    def extend_to(self, count: int) -> None:
        """Add comparisons until there are `count` of them."""
        while len(self._comparisons) < count:
            direction = self._check.sample_direction([self._name], max_scale=1.0)
            self._directions.append(direction)
            self._comparisons.append(
                self._check.compare_with_step(
                    self._step, direction, self._stencil, self._target_error
                )
            )

    @property
    def rms_difference(self) -> float:
        return compute_rms([comparison.difference for comparison in self._comparisons])

    @property
    def _noise_threshold(self) -> float:
        errors = [comparison.numerical.standard_error for comparison in self._comparisons]
        return thresholds.MIN_RMS_TO_NOISE * compute_rms(errors)

    @property
    def exceeds_noise(self) -> bool:
        return self.rms_difference > self._noise_threshold

    @property
    def relative_error(self) -> float:
        """The RMS difference relative to the true gradient: infinite if noise hides that."""
        signal = compute_rms([comparison.numerical.value for comparison in self._comparisons])
        return compute_ratio(self.rms_difference, signal if signal > self._noise_threshold else 0.0)

    def bound_relative_error(self, count: int) -> float:
        """Return the upper confidence bound on the relative error, for `count` directions."""
        bound = CONFIDENCE_FACTORS[count] * self.rms_difference
        magnitude = self._check.magnitudes[self._name]
        return bound / (magnitude - bound) if bound < magnitude else math.inf

    def _confirm_error(self, check: GradientCheck, half: slice) -> bool:
        """Return whether `check` fails along the error direction that `half` of the sample gives.

        The sum of the directions, weighted by their signed differences, points toward the error
        and so amplifies it.
        """
        comparisons = self._comparisons[half]
        weights = np.array([item.analytical - item.numerical.value for item in comparisons])
        parts = np.array([direction[self._name] for direction in self._directions[half]])
        direction = {self._name: np.tensordot(weights / (compute_norm(weights) or 1), parts, 1)}
        return any(
            confirm_mismatch(check, direction, check.compare_with_step(step, direction, STENCIL_49))
            for step in (self._step / 2, self._step)
        )

    def _is_wrong(self) -> bool:
        """Return whether new comparisons confirm the error, both here and at a nearby point."""
        allowed_difference = self._check.get_allowed_difference([self._name])
        return (
            self.rms_difference > _OVERESTIMATE_FACTOR * allowed_difference
            and self._confirm_error(self._check, np.s_[0::2])
            and self._confirm_error(self._check.perturbed_check, np.s_[1::2])
        )

    def evaluate_block(self, resolution: float) -> BlockResult:
        """Extend the sample while that may reach `resolution`, or may confirm an error."""
        for count in CONFIDENCE_FACTORS:
            self.extend_to(count)
            if self.bound_relative_error(count) <= resolution:
                break
            if count >= MIN_DIRECTION_COUNT and self.exceeds_noise and self._is_wrong():
                return BlockResult(True, self.relative_error, self.rms_difference)
            is_unreachable = self.bound_relative_error(max(CONFIDENCE_FACTORS)) > resolution
            if is_unreachable and count > min(CONFIDENCE_FACTORS) and not self.exceeds_noise:
                break
        return BlockResult(False, self.bound_relative_error(count))


def create_samples(check: GradientCheck, name: str) -> list[DirectionSample]:
    """Return a cheap and an accurate empty sample, or none if no derivative is measurable."""
    count = _TUNING_DIRECTION_COUNT
    directions = [check.sample_direction([name], max_scale=1.0) for _ in range(count)]
    calibration = check.compare_along(directions[0], STENCIL_9).numerical
    if calibration.is_constant or calibration.error_bound == math.inf:
        return []
    bounds: dict[float, float] = {}  # the RMS error bound at each step size
    step = calibration.step / _STEP_GROWTH_FACTOR**2
    while step not in bounds:
        fits = [check.compare_with_step(step, item, STENCIL_9).numerical for item in directions]
        bounds[step] = compute_rms([math.inf if f.is_constant else f.error_bound for f in fits])
        if bounds[step] <= _TUNING_STOP_RATIO * min(bounds.values()):
            step = min(_STEP_GROWTH_FACTOR * step, fitting.MAX_STEP)
    max_bound = _NEAR_OPTIMAL_RATIO * min(bounds.values())
    step = next(step for step in bounds if not bounds[step] > max_bound)
    if bounds[step] < math.inf:
        calibration = calibration._replace(step=step, error_bound=bounds[step])
    return [
        DirectionSample(check, name, calibration, stencil) for stencil in (STENCIL_9, STENCIL_49)
    ]


def evaluate_by_sampling(
    check: GradientCheck, name: str, resolution: float, cheap_only: bool = False
) -> BlockResult:
    """Evaluate a block to `resolution` if sampling can, and store the result in `check`."""
    best = BlockResult(False, math.inf)
    for sample in create_samples(check, name):
        result = sample.evaluate_block(resolution)
        if result.is_wrong or result.error <= resolution or cheap_only:
            best = result
            break
        best = min(best, result)
        max_difference = _STENCIL_49_GAIN * resolution * check.magnitudes[name]
        if sample.rms_difference > max_difference and not sample.exceeds_noise:
            break
    check.block_results[name] = best
    return best


def accept_within_tolerance(
    check: GradientCheck, name: str, calibration: Derivative
) -> BlockResult | None:
    """Return a passing result if sampling shows a block's error to be within `rtol` and `atol`."""
    if not (allowed := check.get_allowed_difference([name])):
        return None
    samples = create_samples(check, name) if check.is_noisy else []
    sample = (
        samples[-1] if samples else DirectionSample(check, name, calibration, calibration.stencil)
    )
    for count, factor in CONFIDENCE_FACTORS.items():
        sample.extend_to(count)
        difference = sample.rms_difference
        if factor * difference <= allowed or difference > factor * _OVERESTIMATE_FACTOR * allowed:
            break
    is_allowed = difference <= _OVERESTIMATE_FACTOR * allowed
    return BlockResult(False, sample.bound_relative_error(count)) if is_allowed else None

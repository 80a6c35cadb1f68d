"""The comparison of two derivatives along one direction, and the result for one block."""

import math
from typing import NamedTuple

from tbp_verify.checker import thresholds
from tbp_verify.checker.finite_differences.fitting import Derivative
from tbp_verify.checker.finite_differences.vectors import compute_ratio
from tbp_verify.core.arrays import FLOAT64_EPSILON

BEST_RESOLUTION = math.sqrt(FLOAT64_EPSILON)  # the best relative accuracy of a derivative


class DirectionalComparison(NamedTuple):
    """The analytical and the numerical derivative along one direction."""

    analytical: float
    numerical: Derivative
    magnitude: float  # the typical analytical derivative along such a direction

    @property
    def difference(self) -> float:
        return abs(self.analytical - self.numerical.value)

    @property
    def tolerance(self) -> float:
        return self.numerical.error_bound + thresholds.ROUNDING_FLOOR * self.magnitude

    @property
    def is_match(self) -> bool:
        return self.difference <= self.tolerance

    @property
    def is_clear_mismatch(self) -> bool:
        return self.difference > thresholds.MIN_SIGNAL_TO_NOISE * self.tolerance

    def bound_directional_error(self, signal: float) -> float:
        """Return the smallest detectable error along this direction, relative to `signal`."""
        uncertainty = self.numerical.error_bound + BEST_RESOLUTION * self.magnitude
        return compute_ratio(2 * max(uncertainty, self.difference), signal)

    def bound_relative_error(self, signal: float) -> float:
        """Return the same for an error in any direction, which may mostly cancel along this one."""
        uncancelled = compute_ratio(thresholds.CANCELLATION_FACTOR * self.difference, signal)
        return max(self.bound_directional_error(signal), uncancelled)

    def add_uncertainty(self, uncertainty: float) -> DirectionalComparison:
        """Return a copy whose error bound is larger by `uncertainty`."""
        error_bound = self.numerical.error_bound + uncertainty
        return self._replace(numerical=self.numerical._replace(error_bound=error_bound))


class BlockResult(NamedTuple):
    """The result of one check for one block."""

    is_wrong: bool
    error: float  # a rough relative error if the block is wrong, and otherwise an upper bound
    difference: float = 0.0  # between the analytical and numerical derivatives, if it is wrong

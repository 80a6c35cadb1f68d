"""Estimate the bias of the population mean gradient from a few batches, with an interval.

The squared norm of a sample mean overestimates that of the population mean by the variance over n.
The mean inner product of *distinct* batches is unbiased. The jackknife estimates its variance, and
Fieller's method gives a confidence interval for the ratio of two such estimates.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import stdtrit

from tbp_verify.core.arrays import Array

CONFIDENCE_LEVEL = 0.95
# The jackknife runs on random projections of a fixed number of groups of batches, so its memory is
# constant. The projection noise only widens the intervals. A prime size avoids aliasing with the
# rows of a weight matrix.
_PROJECTION_SIZE, _GROUP_COUNT = 2039, 24


@lru_cache(maxsize=1)
def _sample_signs(count: int) -> NDArray[np.int8]:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8), count)


def _project_vector(vector: Array, max_size: int) -> Array:
    """Return a projection that preserves inner products: in expectation, or exactly if short."""
    signed = vector * _sample_signs(max_size)[: len(vector)]
    prefix_size = len(signed) - len(signed) % _PROJECTION_SIZE
    projection: Array = signed[:prefix_size].reshape(-1, _PROJECTION_SIZE).sum(axis=0)
    projection[: len(signed) - prefix_size] += signed[prefix_size:]
    return projection


class JackknifeAccumulator:
    """Running sums over one vector per batch. Each vector has at most `max_size` entries."""

    def __init__(self, max_size: int) -> None:
        self._max_size, self.count, self.sum_of_squares = max_size, 0, 0.0
        self._group_sums = np.zeros((_GROUP_COUNT, _PROJECTION_SIZE))
        self._group_squares, self._group_counts = np.zeros(_GROUP_COUNT), np.zeros(_GROUP_COUNT)

    def add_vector(self, vector: Array) -> None:
        """Add the vector of the next batch."""
        group, projection = self.count % _GROUP_COUNT, _project_vector(vector, self._max_size)
        self._group_sums[group] += projection
        self._group_squares[group] += projection @ projection
        self._group_counts[group] += 1
        self.sum_of_squares += float(vector @ vector)
        self.count += 1

    def estimate_squared_norm(self, mean_norm: float) -> float:
        """Return an unbiased, possibly negative, estimate of the population mean's squared norm."""
        return (self.count * mean_norm**2 - self.sum_of_squares / self.count) / (self.count - 1)

    def compute_deviations(self) -> Array:
        """Return the leave-one-group-out deviations, whose squares sum to the variance."""
        sums, squares, counts = (
            values.sum(axis=0) - values[: self.count]
            for values in (self._group_sums, self._group_squares, self._group_counts)
        )
        cross_products = (sums**2).sum(axis=1) - squares
        estimates: Array = cross_products / (counts * (counts - 1))
        estimates -= estimates.mean()
        return estimates * math.sqrt(1 - 1 / len(estimates))


def estimate_norm_ratio(
    numerator: JackknifeAccumulator,
    numerator_norm: float,
    denominator: JackknifeAccumulator,
    denominator_norm: float,
) -> tuple[float | None, float | None, float | None]:
    """Estimate the ratio of the norms of two population means.

    Args:
        numerator: The samples of the first vector.
        numerator_norm: The norm of their mean.
        denominator: The samples of the second vector, from the same batches.
        denominator_norm: The norm of their mean.

    Returns:
        The estimate and both ends of its confidence interval, each None if it is undefined.
    """
    if numerator.count < 2 or not denominator_norm:
        return None, None, None
    x = numerator.estimate_squared_norm(numerator_norm)
    y = denominator.estimate_squared_norm(denominator_norm)
    # A negative squared norm means that the noise dominates the mean, not that the mean is 0.
    is_estimable = y > 0 and (x > 0 or not numerator.sum_of_squares)
    estimate = math.sqrt(x / y) if is_estimable else None
    if numerator.count < 3:
        return estimate, None, None
    dx, dy = numerator.compute_deviations(), denominator.compute_deviations()
    t2 = float(stdtrit(len(dx) - 1, (1 + CONFIDENCE_LEVEL) / 2)) ** 2
    # The squared ratios r for which x - r y is within t standard errors of 0: a r² - 2 b r + c ≤ 0.
    x = max(x, 0)
    a, b, c = map(float, (y**2 - t2 * dy @ dy, x * y - t2 * dx @ dy, x**2 - t2 * dx @ dx))
    if y <= 0 or a <= 0:  # the denominator does not differ significantly from 0
        return None, 0.0, None
    root = math.sqrt(max(0, b * b - a * c))
    return estimate, math.sqrt(max(0, (b - root) / a)), math.sqrt(max(0, (b + root) / a))

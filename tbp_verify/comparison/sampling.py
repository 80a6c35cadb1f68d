"""Confidence limits for the norm of the mean of a stream of random vectors.

No sample bounds a mean without an assumption on the tail. The assumption here is that, over the
largest deviations, the survival function is concave on log-log axes: the tail decays no
slower further out than where it was observed. Bounded, normal, lognormal, Student's and
Pareto distributions satisfy it. A separate mode that is too rare to be sampled does not, nor
does a heavy tail that lighter noise hides.

A limit has three parts, and each gets a third of its risk:

1. The mean of the vectors up to the largest deviation, by Student's t approximation.
2. The probability p of a larger deviation. All n draws miss it with probability (1 - p)^n, so
   p <= log(1 / risk) / n for any distribution.
3. The mean size of such a deviation, which is at most largest / (1 - tail_index). The log-excesses
   of a Pareto tail are exponential, so their sum gives an exact gamma limit for the tail index.
   The limit is conservative for any other tail that satisfies the assumption.

A tail index of 1 allows an infinite mean, and then the limits are infinite.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tbp_verify.core.arrays import Array

_MIN_TAIL_COUNT = 20  # with fewer, the limit for the tail index exceeds 1 even on normal noise


class MeanNorm(NamedTuple):
    """The norm of the true mean, and the root mean square distance of a vector from that mean."""

    lower_bound: float
    estimate: float
    upper_bound: float
    noise: float


class VectorAccumulator:
    """Streaming statistics of vectors made of blocks, in the memory of a few vectors."""

    def __init__(self, block_sizes: Sequence[int], capacity: int) -> None:
        self._nonempty_blocks = np.flatnonzero(block_sizes)  # reduceat cannot sum an empty block
        self._offsets = (np.cumsum(block_sizes) - block_sizes)[self._nonempty_blocks]
        self._mean, self._count = np.zeros(sum(block_sizes)), 0
        # For each vector and block, with m the mean so far and d = vector - m: d·d and d·m.
        self._products = np.zeros((capacity, 2, len(self._nonempty_blocks)))
        self._scratch = np.empty((2, sum(block_sizes)))

    def add_vector(self, vector: Array) -> None:
        """Add a vector to the sample, overwriting it."""
        deviation = np.subtract(vector, self._mean, out=vector)
        np.multiply(deviation, deviation, out=self._scratch[0])
        np.multiply(deviation, self._mean, out=self._scratch[1])
        np.add.reduceat(self._scratch, self._offsets, axis=1, out=self._products[self._count])
        self._count += 1
        self._mean += np.multiply(deviation, 1 / self._count, out=deviation)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._products.sum()))

    def estimate_mean_norm(
        self, blocks: Sequence[int], risk_below: float, risk_above: float, resolution: float
    ) -> MeanNorm:
        """Estimate the norm of the mean over `blocks`, with one-sided limits at these risks.

        Deviations below `resolution` are rounding errors, and do not count as a tail.

        Returns:
            The estimate, with limits that are infinite if the sample does not bound the tail.
        """
        n, counts = self._count, np.arange(1, self._count + 1)
        dd, dm = self._products[:n, :, np.isin(self._nonempty_blocks, blocks)].sum(axis=-1).T
        deviations = np.sqrt(dd * (1 - 1 / counts))[1:]  # scaled to the variance of one vector
        noise = math.sqrt(np.mean(deviations**2))
        squared_means = np.cumsum((2 * dm + dd / counts) / counts).clip(min=0)
        mm, squared_mean = np.append(0.0, squared_means[:-1]), squared_means[-1]
        # Each vector is projected on the direction of the mean of the preceding vectors. The
        # expected projection is at most the norm of the true mean, for any noise distribution.
        projections = np.divide(dm + mm, np.sqrt(mm), out=np.zeros(n), where=mm > 0)[1:]

        # The lower limit needs only the deviations along that direction. Here it includes
        # the vector itself, so that an outlier which rotates the mean counts at its full size.
        norms = np.sqrt(squared_means)
        components = np.divide(dm + dd / counts, norms, out=np.zeros(n), where=norms > 0)[1:]

        # A bias hides the tail of the vectors' norms. An outlier shifts the running mean, which
        # hides the tail of the later deviations. So the tail index is the larger of the two.
        distances = deviations, np.sqrt((dd + 2 * dm + mm).clip(min=0))

        def compute_margin(standard_deviation: float, largest: float, risk: float) -> float:
            tail_index = max(_bound_tail_index(each, risk / 3, resolution) for each in distances)
            if tail_index >= 1:
                return math.inf
            quantile = special.stdtrit(max(1, n - 2), 1 - risk / 3)
            unseen_mean = math.log(3 / risk) / (n - 1) * largest / (1 - tail_index)
            return float(quantile * standard_deviation / math.sqrt(n - 1) + unseen_mean)

        margin_below = compute_margin(projections.std(), abs(components).max(), risk_below)
        # The standard deviation along the true mean is unknown, but at most the total noise.
        margin_above = compute_margin(noise, deviations.max(), risk_above)
        return MeanNorm(
            lower_bound=float(projections.mean()) - margin_below,
            estimate=math.sqrt(max(0.0, squared_mean - noise**2 / n)),
            upper_bound=math.sqrt(squared_mean) + margin_above,
            noise=noise,
        )


def _bound_tail_index(deviations: Array, risk: float, resolution: float) -> float:
    """Return an upper confidence limit for the tail index, the inverse of a Pareto exponent."""
    if deviations.max() <= resolution:
        return 0.0
    if len(deviations) < 2:
        return math.inf
    logarithms = np.log(np.sort(deviations.clip(min=resolution))[::-1])
    # The tail holds sqrt(n) to 2 sqrt(n) deviations, and at most half of them. Each of those counts
    # gives a valid limit. Their maximum is valid too, and is robust to discrete distributions.
    root = math.isqrt(len(deviations))
    tail_counts = np.arange(root, 2 * root + 1).clip(_MIN_TAIL_COUNT).clip(max=len(deviations) // 2)
    log_excesses = np.cumsum(logarithms)[tail_counts - 1] - tail_counts * logarithms[tail_counts]
    return float(np.max(log_excesses / special.gammaincinv(tail_counts, risk)))

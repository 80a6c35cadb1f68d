"""Fits the weight of each step's loss in the loss that `fn` returns."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.function import UserFunction
from tbp_verify.checker.adapters.results import UserCodeError
from tbp_verify.checker.adapters.values import FLOAT32_EPSILON, infer_epsilon
from tbp_verify.core.arrays import Array, Blocks

_STANDARD_REDUCTIONS: list[Callable[[int], Array]] = [
    np.ones,  # the sum
    lambda steps: np.ones(steps) / steps,  # the mean
    lambda steps: np.eye(1, steps, steps - 1)[0],  # the last step
]
_EXTRA_SAMPLE_COUNT = 4  # beyond the unknowns, so that a wrong grouping cannot fit by chance
_MAX_UNKNOWN_COUNT = 64


class _LossSample(NamedTuple):
    total: float
    by_step: Array

    def compute_residual(self, weights: Array) -> float:
        scale = np.abs(weights) @ np.abs(self.by_step) + abs(self.total)
        return float(abs(weights @ self.by_step - self.total) / (scale or 1))


def _generate_groupings(steps: int) -> Iterator[Array]:
    """Yield labels for steps that share a weight: one group, a prefix and a suffix, or chunks."""
    indices = np.arange(steps)
    yield np.zeros(steps)
    yield from ((indices >= boundary).astype(float) for boundary in range(1, steps))
    for length in range((steps - 1) // 2, (steps - 1) // _MAX_UNKNOWN_COUNT, -1):
        yield np.floor(indices / length)


class LossWeights:
    """Compares fn's loss with the steps' losses, at the parameters that `get_point(n)` returns.

    Attributes:
        residual: The relative residual of the closest standard reduction.
    """

    def __init__(
        self,
        function: UserFunction,
        compute_step_losses: Callable[[Blocks, int], Array],
        get_point: Callable[[int], Blocks],
    ) -> None:
        self._function, self._get_point = function, get_point
        self._compute_step_losses = compute_step_losses
        self._fitted: dict[int, Array] = {}
        samples = [
            *self._sample_losses(function.data.round_up_length(2), 1, 2),
            *self._sample_losses(function.data.steps, 0, 1),
        ]

        def compute_max_residual(reduction: Callable[[int], Array]) -> float:
            residuals = (
                sample.compute_residual(reduction(len(sample.by_step))) for sample in samples
            )
            return max(residuals, default=0.0)

        self._reduction = min(_STANDARD_REDUCTIONS, key=compute_max_residual)
        self.residual = compute_max_residual(self._reduction)
        tolerance = thresholds.SUMMATION_ULPS * max(FLOAT32_EPSILON, function.epsilon)
        self._is_standard = self.residual <= tolerance

    def _sample_losses(self, steps: int, start: int, stop: int) -> Iterator[_LossSample]:
        for blocks in map(self._get_point, range(start, stop)):
            with suppress(UserCodeError):
                total = self._function.compute_loss(blocks, steps)
                by_step = self._compute_step_losses(blocks, steps)
                if np.isfinite([total, *by_step]).all():
                    yield _LossSample(total, by_step)

    def get_weights(self, steps: int) -> Array:
        """Return the fitted weights, or else the closest reduction, which the caller rejects."""
        if self._is_standard:
            return self._reduction(steps)
        if steps not in self._fitted:
            self._fitted[steps] = next(self._fit_weights(steps), self._reduction(steps))
        return self._fitted[steps]

    def _fit_weights(self, steps: int) -> Iterator[Array]:
        samples: list[_LossSample] = []
        point_count = 0
        for labels in _generate_groupings(steps):
            membership = 1.0 * (labels[:, None] == np.unique(labels))
            required_count = membership.shape[1] + _EXTRA_SAMPLE_COUNT
            samples += self._sample_losses(steps, point_count, required_count)
            point_count = max(point_count, required_count)
            if len(samples) <= membership.shape[1] + 1:
                continue
            totals, by_step = map(np.array, zip(*samples, strict=True))
            weights = membership @ np.linalg.lstsq(by_step @ membership, totals)[0]
            epsilon = max(self._function.epsilon, infer_epsilon(totals), infer_epsilon(by_step))
            tolerance = thresholds.SUMMATION_ULPS * epsilon
            if all(sample.compute_residual(weights) <= tolerance for sample in samples):
                yield weights

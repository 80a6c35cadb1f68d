"""Detection of an impure `fn`, whose results differ between calls with equal arguments."""

import math
from contextlib import suppress
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from tbp_verify.backends.arrays import are_values_equal
from tbp_verify.backends.randomness import RandomState
from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.function import LossAndGradient, UserFunction
from tbp_verify.checker.adapters.results import UserCodeError
from tbp_verify.checker.adapters.values import FLOAT32_EPSILON, infer_epsilon
from tbp_verify.checker.finite_differences.points import LARGE_PERTURBATION, Point
from tbp_verify.checker.finite_differences.vectors import compute_total_norm, dot_arrays
from tbp_verify.core.arrays import Array, Blocks, compute_norm, flatten_blocks

_CYCLE_COUNT = 10  # a pattern repeats this often by chance with a probability below 1e-6
_MIN_TREND_LENGTH = 7  # the number of changes that distinguishes a trend from chance

type _StateKind = Literal["accumulated_gradient", "carried_state", "unknown"]


class Impurity(NamedTuple):
    """The reason why equal calls differ, and the blocks in which they do."""

    kind: _StateKind | Literal["random_gradient", "random_loss"]
    blocks: list[str]


def _find_differing_blocks(first: Blocks, second: Blocks, epsilon: float) -> list[str]:
    """Return the blocks that differ by more than a change of summation order explains."""
    atol = thresholds.SUMMATION_ULPS * epsilon * compute_total_norm(first)
    return [
        name
        for name, block in first.items()
        if not are_values_equal(block, second[name])
        and not compute_norm(block - second[name]) <= epsilon**0.5 * compute_norm(block) + atol
    ]


def detect_impurity(
    function: UserFunction, point: Point, steps: int, first: LossAndGradient, repeat_count: int = 1
) -> Impurity | None:
    """Repeat the call that gave `first`, after other calls, and classify any difference."""
    # Code that receives float64 may still compute in float32 internally.
    internal_epsilon = min(function.original_epsilon, FLOAT32_EPSILON)
    epsilon = max(function.epsilon, internal_epsilon, infer_epsilon(first.loss))
    random_state = RandomState()
    for _ in range(repeat_count):
        repeat = function.compute_loss_and_gradient(point.blocks, steps)
        blocks = _find_differing_blocks(first.gradient, repeat.gradient, epsilon)
        loss_differs = abs(first.loss - repeat.loss) > math.sqrt(epsilon) * abs(first.loss)
        if blocks or loss_differs:
            kind = None if random_state.has_advanced() else _detect_state(function, point, steps)
            return Impurity(kind or ("random_loss" if loss_differs else "random_gradient"), blocks)
    return None


def _detect_state(function: UserFunction, point: Point, steps: int) -> _StateKind | None:
    """Detect state kept between calls: unlike randomness, it repeats in each cycle of calls."""
    other_point = point.perturb_blocks(LARGE_PERTURBATION)

    def compute_flat_result() -> Array:
        loss, gradient, _ = function.compute_loss_and_gradient(point.blocks, steps)
        return np.append(flatten_blocks(gradient, gradient), loss)

    def run_cycle() -> tuple[Array, Array]:
        with suppress(UserCodeError):
            function.compute_loss_and_gradient(other_point.blocks, steps)
        return compute_flat_result(), compute_flat_result()

    cycles = [run_cycle() for _ in range(_CYCLE_COUNT)]
    after_other, after_same = map(np.array, zip(*cycles, strict=True))
    steady = slice(_CYCLE_COUNT // 3, None)
    drift = max(compute_norm(np.ptp(rows[steady], axis=0)) for rows in (after_other, after_same))
    if thresholds.ERROR_BOUND_SIGMAS * drift < compute_norm(after_other[-1] - after_same[-1]):
        return "carried_state"
    increments = np.diff(after_same, axis=0)
    changes = increments[increments.any(axis=1)]
    if not all(dot_arrays(*pair) > 0 for pair in pairwise(changes)):
        return None
    if len(changes) < _MIN_TREND_LENGTH:  # a saturated buffer resembles a rare random event
        return "unknown"
    return "carried_state" if increments[:, -1].any() else "accumulated_gradient"

"""Promotion of low-precision code to float64, and the comparison of the two gradients."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.function import LossAndGradient, UserFunction
from tbp_verify.checker.adapters.results import UserCodeError
from tbp_verify.checker.finite_differences.comparison import BEST_RESOLUTION
from tbp_verify.checker.finite_differences.points import LARGE_PERTURBATION
from tbp_verify.checker.finite_differences.vectors import (
    compute_ratio,
    compute_total_norm,
    dot_arrays,
)
from tbp_verify.core.arrays import FLOAT64_EPSILON, Array, Blocks, compute_norm
from tbp_verify.core.rng import create_rng

_BFLOAT16_EPSILON = 2.0**-7  # the coarsest rounding that hardware may apply to a product
_SPARSE_FRACTION = 0.25  # of the entries: enough to change every later rounding error
_SPARSE_SAMPLE_COUNT = 4  # samples of the rounding error, of which the largest counts
_DENSE_SAMPLE_COUNT = 32  # a single entry's rounding error rarely keeps its sign in most of these
_DENSE_MAX_ULPS = 3  # enough to change nearly every rounding error
_CANCELLED_FRACTION = 0.1  # of the full gradient's norm, prorated to the length of the prefix
_PREFIX_MARGIN = 4  # a few steps do not average out rounding, and many prefixes are tested
_CONFIRMATION_COUNT = 6  # a single entry's error keeps its sign by chance half of the time


class PrecisionComparison(NamedTuple):
    """The distance of each block's low-precision gradient from its float64 gradient."""

    errors: dict[str, float]  # relative to the float64 gradient
    rounding_bounds: dict[str, float]  # the relative error that rounding could explain
    steps: int
    non_finite_blocks: list[str]  # finite only in float64

    @property
    def unexplained_blocks(self) -> list[str]:
        return [name for name in self.errors if not self.errors[name] <= self.rounding_bounds[name]]

    @property
    def max_error(self) -> float:
        return max(self.errors.values())


class ResultPair(NamedTuple):
    """The results of `fn` for the same values in the original dtypes and in float64."""

    low_precision: LossAndGradient
    float64: LossAndGradient

    @property
    def non_finite_blocks(self) -> list[str]:
        return [
            name
            for name, block in self.float64.gradient.items()
            if math.isfinite(compute_norm(block))
            and not math.isfinite(compute_norm(self.low_precision.gradient[name]))
        ]

    def compute_difference_norm(self, name: str) -> float:
        """Return the norm of the difference between the two gradients of a block."""
        return compute_norm(self.low_precision.gradient[name] - self.float64.gradient[name])

    def compute_error_direction(self, name: str) -> Array:
        """Return that difference as a unit vector."""
        difference = self.low_precision.gradient[name] - self.float64.gradient[name]
        return difference / (compute_norm(difference) or 1)

    def compute_error_cosine(self, other: ResultPair, name: str) -> float:
        """Return the cosine between a block's differences in this pair and in `other`."""
        return dot_arrays(self.compute_error_direction(name), other.compute_error_direction(name))


def evaluate_both_dtypes(function: UserFunction, blocks: Blocks, steps: int) -> ResultPair:
    """Call a promoted `function` in float64, and then in its original dtypes."""
    float64 = function.compute_loss_and_gradient(blocks, steps)
    with function.use_original_dtypes():
        return ResultPair(function.compute_loss_and_gradient(blocks, steps), float64)


def _evaluate_scaled(
    function: UserFunction, steps: int, sample_factors: Callable[[tuple[int, ...]], Any]
) -> ResultPair:
    """Evaluate both dtypes with each given block multiplied by `sample_factors(shape)`."""
    blocks = {
        k: np.asarray(v * sample_factors(v.shape)) for k, v in function.initial_blocks.items()
    }
    return evaluate_both_dtypes(function, function.weights.round_to_dtypes(blocks), steps)


def promote_to_float64(function: UserFunction) -> LossAndGradient | None:
    """Switch `function` to float64 if that gives the same loss. Return its result if so."""
    blocks, function.use_float64 = function.initial_blocks, True
    with suppress(UserCodeError):
        result = function.compute_loss_and_gradient(blocks, function.data.steps)
        sensitivity = sum(compute_norm(result.gradient[name] * blocks[name]) for name in blocks)
        tolerance = function.original_epsilon**0.5 * (abs(result.loss) + sensitivity)
        if abs(result.loss - function.initial_result.loss) <= tolerance:
            return result
    function.use_float64 = False
    return None


def compare_precisions(
    function: UserFunction, float64: LossAndGradient, seed: int
) -> PrecisionComparison:
    """Return the comparison on all steps, unless that passes and one on a prefix fails."""
    rng, norms = create_rng(seed, "rounding"), _compute_reference_norms(float64)
    pair = ResultPair(function.initial_result, float64)
    comparison = _compare_pair(function, pair, function.data.steps, norms, rng)
    if comparison.unexplained_blocks:
        return comparison
    for steps in list(function.data.make_length_grid())[:-1]:
        with suppress(UserCodeError):
            if prefix_comparison := _find_prefix_fault(function, steps, norms, rng):
                return prefix_comparison
    return comparison


def _find_prefix_fault(
    function: UserFunction, steps: int, full_norms: dict[str, float], rng: np.random.Generator
) -> PrecisionComparison | None:
    """Return the comparison on a prefix, if it confirms an error that rounding does not explain.

    On a few steps, one unit that rounding moves across a kink causes a large error too. So the
    error must recur at other weights, in the same direction. A block may also cancel there, as
    under a softmax over one step, so its error is also taken relative to the other blocks, or to
    its norm on all steps, `full_norms`.
    """
    pair = evaluate_both_dtypes(function, function.initial_blocks, steps)
    total_norm = compute_total_norm(pair.float64.gradient)
    if not math.isfinite(pair.float64.loss + total_norm):
        return None
    min_fraction = _CANCELLED_FRACTION * steps / function.data.steps
    own_norms, norms = _compute_reference_norms(pair.float64), {}
    for name, norm in own_norms.items():
        is_cancelled = compute_norm(pair.float64.gradient[name]) <= min_fraction * full_norms[name]
        norms[name] = max(norm, total_norm / _PREFIX_MARGIN, full_norms[name] * is_cancelled)
    comparison = _compare_pair(function, pair, steps, norms, rng, _PREFIX_MARGIN)
    names = comparison.unexplained_blocks
    bounds = {name: comparison.rounding_bounds[name] * norms[name] for name in names}
    for _ in range(_CONFIRMATION_COUNT if names else 0):
        other = _evaluate_scaled(function, steps, partial(rng.uniform, 1 - LARGE_PERTURBATION, 1))
        names = [
            name
            for name in names
            if not other.compute_difference_norm(name) <= bounds[name]
            and not pair.compute_error_cosine(other, name) < 1 / 2
        ]
    if not names:
        return None
    return PrecisionComparison(
        errors={name: pair.compute_difference_norm(name) / own_norms[name] for name in names},
        rounding_bounds={name: bounds[name] / own_norms[name] for name in names},
        steps=steps,
        non_finite_blocks=[name for name in names if name in pair.non_finite_blocks],
    )


def _compare_pair(
    function: UserFunction,
    given: ResultPair,
    steps: int,
    norms: dict[str, float],
    rng: np.random.Generator,
    margin: float = 1.0,
) -> PrecisionComparison:
    """Return the errors of `given`, with rounding bounds measured by perturbing the inputs.

    Perturbed data model the rounding errors within steps. Perturbed weights model those that every
    step repeats, and count only as far as the low-precision loss shows such errors. An error whose
    direction changes between neighboring weights is rounding, however large it is.
    """
    epsilon = function.original_epsilon

    def compute_error(result: LossAndGradient, name: str) -> float:
        difference = compute_norm(result.gradient[name] - given.float64.gradient[name])
        return difference and compute_ratio(difference, norms[name])

    def perturb_data(values: Array) -> Array:
        return np.asarray(values * rng.uniform(1 - epsilon, 1 + epsilon, values.shape))

    def sample_sparse_factors(shape: tuple[int, ...]) -> Array:
        """Reduce a few entries by one ULP. None grows, since a decay could exceed 1 and explode."""
        return 1 - epsilon * (rng.random(shape) < _SPARSE_FRACTION)

    def sample_dense_factors(shape: tuple[int, ...]) -> Array:
        """Reduce most entries, so that even a function of few entries rounds differently."""
        return 1 - epsilon * rng.uniform(0, _DENSE_MAX_ULPS, shape)

    errors = {name: compute_error(given.low_precision, name) for name in norms}
    ulps = thresholds.DTYPE_ROUNDING_ULPS + math.sqrt(steps) / 4
    base_bound = margin * max(thresholds.RESOLUTION, epsilon * ulps)
    compute_rtol = function.tolerance.compute_relative_tolerance
    bounds = {name: base_bound + compute_rtol(given.float64.gradient[name]) for name in norms}
    comparison = PrecisionComparison(errors, bounds, steps, given.non_finite_blocks)
    if not (names := comparison.unexplained_blocks):
        return comparison

    data_results, sparse_pairs, dense_pairs = [], [], []
    for _ in range(_SPARSE_SAMPLE_COUNT):
        with suppress(UserCodeError):
            data = function.data.map_floats(perturb_data)
            data_results.append(
                function.compute_loss_and_gradient(function.initial_blocks, steps, data)
            )
            sparse_pairs.append(_evaluate_scaled(function, steps, sample_sparse_factors))
    for _ in range(_DENSE_SAMPLE_COUNT):
        with suppress(UserCodeError):
            dense_pairs.append(_evaluate_scaled(function, steps, sample_dense_factors))
    weight_rounding = _estimate_weight_rounding(given, sparse_pairs, epsilon)
    for name in names:
        changes = [compute_error(result, name) for result in data_results]
        changes += [weight_rounding * compute_error(pair.float64, name) for pair in sparse_pairs]
        bounds[name] += thresholds.DTYPE_ROUNDING_ULPS * max(changes, default=0.0)
        for pairs in (sparse_pairs, dense_pairs):
            similar = [pair for pair in pairs if compute_error(pair.float64, name) < errors[name]]
            cosines = [given.compute_error_cosine(pair, name) for pair in similar]
            if sum(cosines) < len(cosines) / 2 and math.isfinite(errors[name]):
                bounds[name] = max(bounds[name], errors[name])
    return comparison._replace(rounding_bounds=bounds)


def _compute_reference_norms(float64: LossAndGradient) -> dict[str, float]:
    """Return the denominators of relative errors. A block that cancels uses the total norm."""
    total, loss = compute_total_norm(float64.gradient), abs(float64.loss)
    min_norm = max(BEST_RESOLUTION * total, thresholds.SUMMATION_ULPS * FLOAT64_EPSILON * loss)
    norms = {name: compute_norm(block) for name, block in float64.gradient.items()}
    return {name: norm if norm > min_norm else max(total, loss) for name, norm in norms.items()}


def _estimate_weight_rounding(
    given: ResultPair, neighbors: list[ResultPair], epsilon: float
) -> float:
    """Return the error of the low-precision loss, relative to the effect of rounding weights."""
    effect = max((abs(pair.float64.loss - given.float64.loss) for pair in neighbors), default=0.0)
    error = max(abs(pair.low_precision.loss - pair.float64.loss) for pair in (given, *neighbors))
    # Rounding the outputs adds a few ULPs of `effect`, which is no evidence about the weights.
    ratio = compute_ratio(error, effect) - thresholds.DTYPE_ROUNDING_ULPS * epsilon
    return min(max(0.0, ratio), max(1.0, _BFLOAT16_EPSILON / epsilon))

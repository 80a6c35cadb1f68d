"""Comparisons of the analytical gradient with numerical derivatives, at one point and length."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.function import LossAndGradient, Reference, UserFunction
from tbp_verify.checker.adapters.results import UserCodeError
from tbp_verify.checker.adapters.values import FLOAT32_EPSILON, infer_epsilon
from tbp_verify.checker.errors import EVALUATION_ERRORS, EvaluationError, ForwardMismatchError
from tbp_verify.checker.finite_differences import fitting, vectors
from tbp_verify.checker.finite_differences.comparison import (
    BEST_RESOLUTION,
    BlockResult,
    DirectionalComparison,
)
from tbp_verify.checker.finite_differences.fitting import STENCIL_5, STENCIL_9, Derivative, Stencil
from tbp_verify.checker.finite_differences.points import Point
from tbp_verify.core.arrays import FLOAT64_EPSILON, Blocks, compute_norm

SMALL_STEP = 2e-5  # the step size of `STENCIL_5`
LARGE_STEP = 0.01  # larger than the spacing of half-precision floats


class GradientCheck:
    """The analytical gradient at one point and length, and the objective that it should match.

    Attributes:
        all_names: The blocks that are not empty.
        names: The blocks under test: by default, `all_names`.
        analytical_gradient: The user's gradient, with zeros for `non_finite_blocks`.
        magnitudes: Each block's analytical derivative along a typical direction.
        block_results: The blocks that `block_evaluation` has evaluated individually.
    """

    def __init__(
        self,
        function: UserFunction,
        reference: Reference,
        point: Point,
        steps: int,
        names: list[str] | None = None,
        result: LossAndGradient | None = None,
    ) -> None:
        self.function, self.reference, self.point, self.steps = function, reference, point, steps
        self.result = result or function.compute_loss_and_gradient(point.blocks, steps)
        self.loss, gradient, _ = self.result
        if not math.isfinite(self.loss):
            raise EvaluationError(f"the loss is {self.loss} at T={steps}")
        self.all_names = [name for name, block in gradient.items() if block.size]
        self.names = names or self.all_names
        norms = {name: compute_norm(block) for name, block in gradient.items()}
        self.non_finite_blocks = [name for name in gradient if not math.isfinite(norms[name])]
        self.analytical_gradient = dict(gradient)
        self.magnitudes = {name: point.scales[name] * norm for name, norm in norms.items()}
        for name in self.non_finite_blocks:
            self.analytical_gradient[name] = np.zeros_like(gradient[name])
            self.magnitudes[name] = 0.0
        self.epsilon = max(function.epsilon, infer_epsilon(self.loss))
        self.block_results: dict[str, BlockResult] = {}
        self.rng = np.random.default_rng((*point.seed, 0, 0, steps))
        self._objective, base_value = reference(point.blocks, steps)
        self._base_value = self.loss if base_value is None else base_value
        self._validate_forward_pass()

    def _validate_forward_pass(self) -> None:
        """Raise `ForwardMismatchError` unless the objective equals the loss, to within noise."""
        difference = abs(self._base_value - self.loss)
        roundoff = max(BEST_RESOLUTION, thresholds.DTYPE_ROUNDING_ULPS * self.epsilon)
        if difference <= roundoff * abs(self.loss):
            return
        noise = self.joint_comparison.numerical.noise
        exact = self.derive_check(reference=self.function.make_exact_objective)
        noise += exact.joint_comparison.numerical.noise
        if not difference <= thresholds.MIN_SIGNAL_TO_NOISE * noise < math.inf:
            raise ForwardMismatchError(
                f"step does not reproduce fn's loss: {self._base_value:.12g} against "
                f"{self.loss:.12g}, at T={self.steps} and {self.point.describe_kind()}"
            )

    def derive_check(
        self,
        steps: int | None = None,
        point: Point | None = None,
        reference: Reference | None = None,
        names: list[str] | None = None,
    ) -> GradientCheck:
        """Return a check that differs in the arguments passed. `names` defaults to all blocks."""
        steps, point = steps or self.steps, point or self.point
        result = self.result if (steps, point) == (self.steps, self.point) else None
        reference = reference or self.reference
        return GradientCheck(self.function, reference, point, steps, names, result)

    def try_derive(self, **changes: Any) -> GradientCheck | None:
        """Call `derive_check`. Return None if the user's code raises or is not finite."""
        with suppress(*EVALUATION_ERRORS):
            check = self.derive_check(**changes)
            return None if check.non_finite_blocks else check
        return None

    def try_perturb(self, distance: float) -> GradientCheck | None:
        """Call `try_derive` at a random point within `distance`."""
        return self.try_derive(point=self.point.perturb_blocks(distance))

    def try_replace(self, blocks: Blocks, **changes: Any) -> GradientCheck | None:
        """Call `try_derive` at a point that has new values for `blocks`."""
        return self.try_derive(point=self.point.replace_blocks(blocks), **changes)

    @cached_property
    def perturbed_check(self) -> GradientCheck:
        """The same check at a nearby point: off any kink, and with other rounding errors."""
        distance = self.epsilon**0.25 if self.epsilon <= FLOAT32_EPSILON else LARGE_STEP
        nearby = self.try_perturb(distance) or self.try_perturb(distance**2)
        return nearby or self.derive_check(point=self.point.perturb_blocks(distance**3))

    def sum_magnitudes(self, names: Iterable[str]) -> float:
        """Return the analytical derivative along a typical direction in the blocks `names`."""
        return sum(self.magnitudes[name] for name in names)

    @property
    def total_magnitude(self) -> float:
        return self.sum_magnitudes(self.all_names)

    def _get_rtol(self, name: str) -> float:
        return self.function.tolerance.compute_relative_tolerance(self.analytical_gradient[name])

    def get_allowed_difference(self, names: Iterable[str]) -> float:
        """Return the difference that `rtol` and `atol` allow along a typical direction."""
        return sum(self._get_rtol(name) * self.magnitudes[name] for name in names)

    def get_target_resolution(self, name: str, resolution: float) -> float:
        """Return the relative error to rule out in a block: `resolution`, or more with `rtol`."""
        return max(resolution, 3 * self._get_rtol(name))

    def sample_direction(
        self,
        names: Iterable[str],
        alignment: float = 1.0,
        mask: Any = None,
        max_scale: float = 1.5,
    ) -> Blocks:
        """Return a random direction. No entry is small, so one wrong entry is always detected.

        Args:
            names: The blocks in which the direction lies.
            alignment: The component along the analytical gradient, as a multiple of the typical
                component. It is fixed so that a wrong scale is always detected.
            mask: A boolean array that selects the entries to move. The default is all of them.
            max_scale: Each block is scaled at random by up to this factor, so that the errors of
                two blocks do not cancel.
        """

        def sample_entries(count: int) -> Any:
            values = self.rng.uniform(-1, 1, count)
            return values + np.copysign(0.5, values)

        direction = {}
        for name in names:
            gradient = self.analytical_gradient[name]
            part = vectors.sample_like(gradient, sample_entries)
            if mask is not None:
                gradient, part = gradient * mask, part * mask
            if norm := compute_norm(gradient):
                unit_vector = gradient / norm
                part = part + (alignment - vectors.dot_arrays(part, unit_vector)) * unit_vector
            direction[name] = part * (self.point.scales[name] * self.rng.uniform(1, max_scale))
        return direction

    def project_gradient(self, direction: Blocks) -> float:
        """Return the analytical derivative along `direction`."""
        return vectors.dot_blocks(self.analytical_gradient, direction)

    def restrict_to_line(
        self, function: Callable[[Blocks], float], direction: Blocks, base_value: float
    ) -> fitting.LineFunction:
        """Return `function` as a function of the distance from the point along `direction`."""

        def evaluate_at(distance: float) -> float:
            if not distance:
                return base_value
            try:
                return function(vectors.add_scaled(self.point.blocks, direction, distance))
            except UserCodeError:  # a step may leave the domain; a smaller one is tried next
                return math.nan

        return evaluate_at

    def make_line_function(self, direction: Blocks) -> fitting.LineFunction:
        """Return the objective as a function of the distance along `direction`."""
        return self.restrict_to_line(self._objective, direction, self._base_value)

    def _compare(
        self, direction: Blocks, stencil: Stencil, prior: Derivative | None, target: float = 0.0
    ) -> DirectionalComparison:
        """Try ever costlier estimates until one has an error bound within `target`."""
        analytical, magnitude = self.project_gradient(direction), self.sum_magnitudes(direction)
        line = self.make_line_function(direction)
        if prior and (numerical := prior.estimate_low_order(line, magnitude, target)):
            return DirectionalComparison(analytical, numerical, magnitude)
        target = max(target, BEST_RESOLUTION * (magnitude or self.total_magnitude))
        min_noise = prior.noise if prior else 0.0
        tuned_step = prior.step if prior and prior.stencil is not STENCIL_5 else None
        if stencil is STENCIL_5 and not tuned_step and self.epsilon == FLOAT64_EPSILON:
            numerical = STENCIL_5.fit_derivative(line, SMALL_STEP, min_noise)
            # A huge analytical gradient makes any target easy to meet, even if the loss is noise.
            max_noise = BEST_RESOLUTION * (abs(self._base_value) + abs(numerical.value))
            is_accurate = numerical.error_bound <= target and numerical.noise <= max_noise
            if is_accurate and not (numerical.is_constant and (analytical or not prior)):
                return DirectionalComparison(analytical, numerical, magnitude)
        # Code that casts to half precision has plateaus, which a small step would not leave.
        original_epsilon = self.function.original_epsilon
        epsilon = original_epsilon if original_epsilon > FLOAT32_EPSILON else self.epsilon
        step = tuned_step or epsilon**0.2 / 2
        numerical = fitting.estimate_derivative(
            line, analytical, target, STENCIL_9, step, min_noise
        )
        return DirectionalComparison(analytical, numerical, magnitude)

    def compare_with_step(
        self, step: float, direction: Blocks, stencil: Stencil, target_error: float = math.inf
    ) -> DirectionalComparison:
        """Compare at step size `step`, which is tuned only if it misses `target_error`."""
        analytical, line = self.project_gradient(direction), self.make_line_function(direction)
        numerical = fitting.estimate_derivative(line, analytical, target_error, stencil, step)
        return DirectionalComparison(analytical, numerical, self.sum_magnitudes(direction))

    @cached_property
    def joint_comparison(self) -> DirectionalComparison:
        """The comparison along one direction in all the blocks under test."""
        comparison = self._compare(self.sample_direction(self.names), STENCIL_5, None)
        # A constant loss gives no estimate of its own quantization.
        is_constant = comparison.numerical.is_constant
        return comparison.add_uncertainty(math.inf) if is_constant else comparison

    @property
    def is_noisy(self) -> bool:
        """Whether one comparison is too coarse to call a block exact, as in half precision."""
        _, numerical, magnitude = self.joint_comparison
        signal = max(magnitude, abs(numerical.value))
        return thresholds.MATCH_TOLERANCE * signal < numerical.error_bound < math.inf

    @cached_property
    def calibration(self) -> Derivative:
        """The step size and noise that comparisons start from. Assign it to reuse another's."""
        if self.joint_comparison.numerical.is_constant and self.names != self.all_names:
            return self.derive_check().joint_comparison.numerical
        return self.joint_comparison.numerical

    def compare_along(
        self, direction: Blocks, stencil: Stencil = STENCIL_5, target_error: float = 0.0
    ) -> DirectionalComparison:
        """Return the cheapest comparison that meets `target_error`, or the most accurate one."""
        if self.calibration.error_bound == math.inf:
            return self.joint_comparison.add_uncertainty(math.inf)
        return self._compare(direction, stencil, self.calibration, target_error)

    def compare_blocks(self, names: list[str], resolution: float = 0.0) -> DirectionalComparison:
        """Compare the blocks `names` jointly, to the relative accuracy `resolution`."""
        if names == self.names and not resolution:
            return self.joint_comparison
        target_error = resolution * self.sum_magnitudes(names)
        return self.compare_along(self.sample_direction(names), target_error=target_error)

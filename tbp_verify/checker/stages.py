"""The stages of a check: repeatability, the time axis, the forward pass, and then the gradient."""

import itertools
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from tbp_verify.backends.randomness import preserve_random_state
from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.data import SequenceData
from tbp_verify.checker.adapters.expectation import Expectation
from tbp_verify.checker.adapters.function import LossAndGradient, Reference, UserFunction
from tbp_verify.checker.adapters.results import UserCodeError
from tbp_verify.checker.adapters.stepper import Stepper
from tbp_verify.checker.adapters.tolerance import Tolerance
from tbp_verify.checker.adapters.values import FLOAT32_EPSILON
from tbp_verify.checker.adapters.weights import Weights
from tbp_verify.checker.diagnosis.diagnose import diagnose_failure
from tbp_verify.checker.diagnosis.factors import retest_factor
from tbp_verify.checker.errors import EVALUATION_ERRORS, EvaluationError, ForwardMismatchError
from tbp_verify.checker.finite_differences.comparison import BEST_RESOLUTION
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.points import LARGE_PERTURBATION, Point, sample_points
from tbp_verify.checker.finite_differences.vectors import dot_blocks
from tbp_verify.checker.messages import preconditions
from tbp_verify.checker.messages.conclusion import make_final_verdict
from tbp_verify.checker.messages.context import CHECK, GRADCHECK
from tbp_verify.checker.messages.failure import describe_reproduction, make_failure_verdict
from tbp_verify.checker.search.dtype_consistency import is_dtype_dependent
from tbp_verify.checker.search.outcome import summarize_search
from tbp_verify.checker.search.precision import compare_precisions, promote_to_float64
from tbp_verify.checker.search.purity import Impurity, detect_impurity
from tbp_verify.checker.search.search import FailureSearch
from tbp_verify.checker.search.time_axis import SHORT_PREFIX_LENGTH, detect_time_axis
from tbp_verify.checker.verdict import Verdict
from tbp_verify.core.arrays import Blocks, validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.core.progress import track_progress
from tbp_verify.core.rules import FULL
lazy from tbp_verify.checker.adapters.outputs import OutputsAsLoss

_MIN_RESOLUTION, _MAX_RESOLUTION = 1e-7, 0.1
_PROGRESS_DELAY_SECONDS = 5
_REPEAT_COUNT = 2  # a rule that is rarely random may repeat its result once by chance
_SMALL_PERTURBATION = LARGE_PERTURBATION**2

# A dataclass evaluates its annotations, which would import autograd. An alias is not evaluated.
type _OptionalOutputs = OutputsAsLoss | None


@dataclass
class CheckRequest:
    """The arguments of `check` or `gradcheck`, wrapped in their adapters."""

    fn: Callable[..., Any]
    weights: Weights
    data: SequenceData
    expectation: Expectation
    seed: int
    fresh: bool
    resolution: float | None
    tolerance: Tolerance
    step: Callable[..., Any] | None = None
    state: Any = None
    outputs: _OptionalOutputs = None  # set by `gradcheck`, whose `fn` projects these outputs

    def __post_init__(self) -> None:
        self.seed = validate_integer(self.seed, "seed", minimum=0)
        self.context = GRADCHECK if self.outputs else CHECK
        resolution: Any = self.resolution
        is_number = isinstance(resolution, Real)
        if not (
            resolution is None or (is_number and _MIN_RESOLUTION <= resolution <= _MAX_RESOLUTION)
        ):
            raise InputError(f"resolution={resolution!r} is invalid; pass a number in [1e-7, 0.1]")


def run_check(request: CheckRequest) -> Verdict:
    """Run the stages, and restore the user's parameters and random state afterwards."""
    weights, context = request.weights, request.context
    label = f"{context.function_name}: calls of your code"
    calls: Any = iter(track_progress(itertools.count(), label, delay=_PROGRESS_DELAY_SECONDS))
    forward, name = (request.outputs.compute_loss, "f") if request.outputs else (None, "fn")
    with (
        closing(calls),
        weights.preserve_params(),
        preserve_random_state(),
        np.errstate(all="ignore"),
    ):
        function = UserFunction(
            request.fn, weights, request.data, calls.__next__, forward, name, request.tolerance
        )
        runner = _StageRunner(request, function)
        try:
            verdict = runner.run_stages()
        except EvaluationError as error:
            verdict = preconditions.make_evaluation_error_verdict(error, context)
        finally:
            function.reload_initial_weights()
    sizes = {name: block.size for name, block in function.initial_blocks.items()}
    details = (*verdict.details, *runner.notes)
    return replace(verdict, details=details, steps=function.data.steps, sizes=sizes)


class _StageRunner:
    """The state that the stages of one check share."""

    def __init__(self, request: CheckRequest, function: UserFunction) -> None:
        self._request, self._function, self._context = request, function, request.context
        self._given_point = Point(function.initial_blocks, "given", (request.seed,))
        # Small given weights can hide dropout, stale state and a `step` that differs from `fn`.
        if request.fresh:
            self._second_point = next(sample_points(self._given_point, "fresh"))
        else:
            self._second_point = self._given_point.perturb_blocks(_SMALL_PERTURBATION)
        self._float64_result: LossAndGradient | None = None
        self.notes = list(preconditions.describe_excluded_blocks(function, request.context))

    def run_stages(self) -> Verdict:
        """Check the preconditions, and then the gradient."""
        function, context, outputs = self._function, self._context, self._request.outputs
        if outputs and (overwritten := outputs.overwritten) and any(overwritten):
            return preconditions.make_backward_mutation_verdict(overwritten, context)
        if function.overwritten_arguments:
            return preconditions.make_mutation_verdict(function, context)
        if function.original_epsilon > BEST_RESOLUTION:
            self._float64_result = promote_to_float64(function)
        if impurity := self._detect_impurity():
            return preconditions.make_impurity_verdict(impurity, function, context)
        function.enable_jit()
        declared_axis = next(axis for axis in function.data.axes if axis is not None)
        if context.has_rules:
            axis = detect_time_axis(function, self._second_point, self._given_point)
            if axis is not None:
                self.notes.append(preconditions.describe_detected_axis(axis, declared_axis))
        return self._check_gradient(declared_axis)

    def _check_gradient(self, declared_axis: int) -> Verdict:
        """Search for a counterexample, and then compare the original dtype with float64."""
        function, request, context = self._function, self._request, self._context
        stepper = self._create_stepper()
        if stepper:  # it has reproduced the loss along the time axis
            function.is_order_sensitive = True
        given, resolution = self._create_given_check(stepper), self._get_resolution()
        search = FailureSearch(given, request.expectation, stepper, request.fresh, resolution)
        failing = search.find_first_failure(test_long_memory=context.has_rules)
        last = failing or given
        impurity = detect_impurity(function, last.point, last.steps, last.result, _REPEAT_COUNT)
        if impurity:
            return preconditions.make_impurity_verdict(impurity, function, context)
        if failing:
            if not function.is_order_sensitive and function.data.steps > 1:
                self.notes.append(preconditions.describe_unordered_axis(declared_axis))
            return self._report_failure(failing, search)

        float64_result = self._float64_result
        precision = float64_result and compare_precisions(function, float64_result, request.seed)
        if precision and is_dtype_dependent(function, self._given_point, precision):
            function.use_float64, self._float64_result = False, None
            verdict = self._check_gradient(declared_axis)
            return preconditions.add_dtype_dependence(verdict, precision, function)
        if precision and precision.unexplained_blocks and not given.non_finite_blocks:
            return preconditions.make_precision_verdict(precision, function, context)
        outcome = summarize_search(search, precision, context.has_rules)
        verdict = make_final_verdict(search, outcome, context)
        if verdict and precision and precision.max_error > thresholds.MAX_USABLE_ERROR:
            return preconditions.make_rounding_verdict(precision, function, context)
        return verdict

    def _get_resolution(self) -> float:
        """Return the requested resolution, or the default for the entry point and the dtype."""
        request, epsilon = self._request, self._function.original_epsilon
        if request.resolution is not None:
            return request.resolution
        resolution = thresholds.GRADCHECK_RESOLUTION if request.outputs else thresholds.RESOLUTION
        if epsilon > FLOAT32_EPSILON:
            resolution = max(resolution, thresholds.HALF_PRECISION_RESOLUTION_ULPS * epsilon)
        return min(_MAX_RESOLUTION, resolution)

    def _detect_impurity(self) -> Impurity | None:
        """Alternate two points on a short prefix, or on all steps if `fn` rejects the prefix."""
        function, data = self._function, self._function.data
        for steps in dict.fromkeys([data.round_up_length(SHORT_PREFIX_LENGTH), data.steps]):
            with suppress(UserCodeError):
                first_result = function.compute_loss_and_gradient(self._second_point.blocks, steps)
                function.compute_loss(self._given_point.blocks, steps)
                return detect_impurity(function, self._second_point, steps, first_result)
        return None

    def _sample_weights(self, index: int) -> Blocks:
        """Return weights at which to compare the losses of `step` with the loss of `fn`."""
        distance = 3 * LARGE_PERTURBATION if self._request.fresh else _SMALL_PERTURBATION
        point = self._second_point
        return (point.perturb_blocks(distance, index) if index else point).blocks

    def _create_stepper(self) -> Stepper | None:
        """Wrap `step`, if it was passed, and verify that it reproduces the loss of `fn`."""
        function, step, state = self._function, self._request.step, self._request.state
        if step is None:
            return None
        try:
            stepper = Stepper(function, step, state, self._sample_weights)
        except UserCodeError:
            if not function.use_float64:
                raise
            function.use_float64, self._float64_result = False, None
            stepper = Stepper(function, step, state, self._sample_weights)
        for rule in self._request.expectation.blocks_by_rule:
            rule.validate_links(stepper.links)
        if stepper.loss_weights.residual > BEST_RESOLUTION:
            reference = stepper.make_rule_reference(FULL)
            for point in (self._given_point, self._second_point):
                try:
                    GradientCheck(function, reference, point, function.data.steps)
                except ForwardMismatchError:
                    raise
                except EVALUATION_ERRORS:
                    continue
        return stepper

    def _create_given_check(self, stepper: Stepper | None) -> GradientCheck:
        """Create the check against the expected rules, at the given weights and on all steps."""
        function, steps = self._function, self._function.data.steps
        reference: Reference = function.make_exact_objective
        if stepper:
            reference = stepper.make_expected_reference(self._request.expectation)
        leaves = (function.weights.leaves[name] for name in function.weights.complex_names)
        if self._context.has_rules and any(isinstance(x, np.ndarray | complex) for x in leaves):
            self._detect_complex_convention(reference)
        result = self._float64_result or function.initial_result
        return GradientCheck(function, reference, self._given_point, steps, result=result)

    def _detect_complex_convention(self, reference: Reference) -> None:
        """Select PyTorch's or JAX's convention for complex NumPy code, whichever fits better."""
        function = self._function
        check = GradientCheck(function, reference, self._given_point, function.data.steps)
        off_real_axis = self._given_point.perturb_blocks(_SMALL_PERTURBATION)
        check = check.try_derive(point=off_real_axis) or check
        conjugated = check.result.conjugate_gradient().gradient
        residual = conjugated_residual = 0.0
        for name in function.weights.complex_names:
            direction = check.sample_direction([name])
            comparison = check.compare_along(direction)
            residual += comparison.difference
            conjugated_residual += abs(
                dot_blocks(conjugated, direction) - comparison.numerical.value
            )
        if conjugated_residual < residual:
            function.conjugates_gradient = True
            function.initial_result = function.initial_result.conjugate_gradient()
            if self._float64_result:
                self._float64_result = self._float64_result.conjugate_gradient()
        self.notes.append(preconditions.describe_complex_convention(function.conjugates_gradient))

    def _report_failure(self, failing: GradientCheck, search: FailureSearch) -> Verdict:
        """Diagnose a failing check, and build its verdict."""
        context, outputs = self._context, self._request.outputs
        if failing.non_finite_blocks:
            verdict = preconditions.make_non_finite_verdict(failing, search.expectation, context)
        else:
            diagnosis = diagnose_failure(failing, search)
            diagnostics, longest = diagnosis.diagnostics, diagnosis.failure.longest_check
            if outputs and any(diagnostic.signature == "factor" for diagnostic in diagnostics):
                with outputs.redraw_cotangents():
                    check = GradientCheck(
                        self._function, longest.reference, longest.point, longest.steps
                    )
                    diagnosis.diagnostics = [retest_factor(item, check) for item in diagnostics]
            verdict = make_failure_verdict(diagnosis, context)
        if verdict.status == "fail":
            self.notes.append(describe_reproduction(failing, search, context))
        return verdict

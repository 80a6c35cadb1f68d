"""The search for a failing check, from short prefixes to long, and the evidence it collects."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, product

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.expectation import Expectation
from tbp_verify.checker.adapters.stepper import Stepper
from tbp_verify.checker.errors import EVALUATION_ERRORS
from tbp_verify.checker.finite_differences import block_evaluation, points
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.points import Point, PointKind
from tbp_verify.checker.finite_differences.sampling import evaluate_by_sampling
from tbp_verify.checker.finite_differences.vectors import compute_ratio
from tbp_verify.checker.search import intentional_deviations as deviations
from tbp_verify.checker.search.clipping import Clip, detect_clipping
from tbp_verify.checker.search.memory_length import MemoryEstimator
from tbp_verify.checker.search.prefixes import find_shortest_failure
from tbp_verify.checker.search.zero_derivative import classify_zero_derivative
from tbp_verify.core.rules import FULL, Chunk, Rule, Shifted, Tbptt

_MAX_SAMPLING_GAIN = 1000  # the largest factor by which sampling was observed to tighten a bound
_SAMPLED_POINT_COUNT = 2  # for each block
_INFORMATIVE_ERROR = 0.01  # the largest relative error at which a comparison is informative


@dataclass
class Evidence:
    """The results of the checks that did not fail."""

    bounds: dict[str, float]  # each block's largest relative error that could be undetected
    resolved_blocks: set[str] = field(default_factory=set)  # their bound meets the resolution
    checks: list[GradientCheck] = field(default_factory=list)  # those on all steps
    skip_reasons: dict[PointKind, str] = field(default_factory=dict)
    passed_at_random_point: bool = False
    distinguished_rules: set[Rule] = field(default_factory=set)  # measurably not full BPTT
    reach: int = 0  # the largest lag at which a missing path would have been detected
    clip: Clip | None = None  # detected at a random point
    has_abrupt_onset: bool = False  # an error at a random point resembles an internal clip's


def get_truncation_length(rule: Rule) -> int | None:
    """Return the number of steps after which `rule` has cut every path, if there is one."""
    if isinstance(rule, Tbptt):
        return rule.reach
    return rule.length if isinstance(rule, Chunk | Shifted) else None


class FailureSearch:
    """The search over points and lengths. `given_check` is at the given weights, on all steps."""

    def __init__(
        self,
        given_check: GradientCheck,
        expectation: Expectation,
        stepper: Stepper | None,
        fresh: bool,
        resolution: float,
    ) -> None:
        self.given_check, self.expectation, self.stepper = given_check, expectation, stepper
        self.fresh, self.resolution, self.steps = fresh, resolution, given_check.steps
        self.points = [*self._sample_points("fresh"), given_check.point]
        self.evidence = Evidence(dict.fromkeys(given_check.names, math.inf))
        self._contrasted_count = 0  # of `evidence.checks`, by `_contrast_with_full_bptt`
        self._full_length_checks = {given_check.point: given_check}

    def _sample_points(self, kind: PointKind) -> Iterable[Point]:
        return points.sample_points(self.given_check.point, kind) if self.fresh else ()

    @property
    def unresolved_blocks(self) -> list[str]:
        return [name for name in self.evidence.bounds if name not in self.evidence.resolved_blocks]

    @property
    def undistinguished_rules(self) -> list[Rule]:
        distinguished = self.evidence.distinguished_rules
        return [rule for rule in self.expectation.truncations if rule not in distinguished]

    @property
    def max_lag(self) -> int:
        """The largest lag that a pass makes a claim about."""
        lengths = map(get_truncation_length, self.expectation.blocks_by_rule)
        return min(self.steps - 1, max(length or self.steps for length in lengths))

    def find_first_failure(self, test_long_memory: bool) -> GradientCheck | None:
        """Return the shortest failing check at the first point that fails."""
        passing_length = 0
        for steps in self.given_check.function.data.make_length_grid():
            for point in self.points:
                if failing := self._test_point(point, steps):
                    if failing.non_finite_blocks:
                        return failing
                    return find_shortest_failure(failing, passing_length)
            passing_length = steps
        for point in chain(
            self._sample_points("near_linear"),
            self._iter_long_memory_points() if test_long_memory else (),
            self._sample_points("saturated"),
            self._iter_fallback_points(),
        ):
            if failing := self._test_point(point, self.steps):
                return find_shortest_failure(failing)
        self._contrast_with_full_bptt()
        return self._sample_unresolved_blocks()

    def _iter_fallback_points(self) -> Iterator[Point]:
        """Yield further points while the evidence is incomplete."""
        # Without fresh weights, only a nearby point can avoid a kink.
        nearby = [] if self.fresh else [self.given_check.perturbed_check.point]
        for point in chain(self._sample_points("low_gain"), nearby):
            self._contrast_with_full_bptt()
            needs_random_point = (
                self.undistinguished_rules or not self.evidence.passed_at_random_point
            )
            if self.unresolved_blocks or (self.fresh and needs_random_point):
                yield point

    def _get_check(self, point: Point, steps: int) -> GradientCheck:
        """Return the check at `point` and `steps`. Those on all steps are cached."""
        if steps < self.steps:
            return self.given_check.derive_check(steps, point)
        if point not in self._full_length_checks:
            self._full_length_checks[point] = self.given_check.derive_check(steps, point)
        return self._full_length_checks[point]

    def _test_point(self, point: Point, steps: int) -> GradientCheck | None:
        """Return the check at `point` and `steps` if it fails. Otherwise add it to the evidence."""
        is_full_length, evidence = steps == self.steps, self.evidence
        try:
            check = self._get_check(point, steps)
            if check.non_finite_blocks:
                # Where the loss is smooth, a correct gradient cannot overflow.
                numerical = check.joint_comparison.numerical
                is_smooth = numerical.error_bound < _INFORMATIVE_ERROR * abs(numerical.value)
                return check if point in self.points and is_smooth else None
            if is_full_length and (point.kind != "saturated" or self.unresolved_blocks):
                block_evaluation.evaluate_small_blocks(check)
            if deviations.has_wrong_block(check):
                return None if self._detect_intentional_deviation(check) else check
            bounds = {}
            for name, result in list(block_evaluation.iter_block_results(check)):
                if result.is_wrong:
                    evidence.clip = evidence.clip or detect_clipping(check, name)
                else:
                    bounds[name] = result.error
        except EVALUATION_ERRORS as error:
            evidence.skip_reasons.setdefault(point.kind, str(error))
            return None
        self._record_bounds(check, bounds)
        if is_full_length and check not in evidence.checks:
            evidence.checks.append(check)
        return None

    def _record_bounds(self, check: GradientCheck, bounds: dict[str, float]) -> None:
        """Add error bounds to the evidence. `bounds` is empty if every block was clipped."""
        evidence = self.evidence
        targets = {name: check.get_target_resolution(name, self.resolution) for name in bounds}
        resolved = {name for name in bounds if bounds[name] <= targets[name]}
        is_informative = resolved or min(bounds.values(), default=0) <= _INFORMATIVE_ERROR
        if check.point.kind != "given" and is_informative:
            evidence.passed_at_random_point = True
        if check.steps == self.steps:
            evidence.resolved_blocks |= resolved
            evidence.bounds |= {name: min(evidence.bounds[name], bounds[name]) for name in bounds}

    def _detect_intentional_deviation(self, check: GradientCheck) -> bool:
        """Return whether an epsilon guard or an internal clip explains a random point's failure."""
        if check.point.kind == "given":
            return False
        # Large biases make probabilities so small that even a guard of 1e-12 is measurable.
        if (
            check.point.kind in ("saturated", "long_memory")
            and deviations.estimate_shared_error(check) < thresholds.EPSILON_GUARD_ERROR
        ):
            return True
        is_abrupt = deviations.has_abrupt_onset(check, self.given_check.point)
        self.evidence.has_abrupt_onset |= is_abrupt
        return is_abrupt

    def _iter_long_memory_points(self) -> Iterator[Point]:
        """Yield points that extend the reach, and record it once the caller has tested each."""
        evidence, max_lag, given = self.evidence, self.max_lag, self.given_check
        if not max_lag or not evidence.checks:
            return
        noise = min(
            compute_ratio(c.joint_comparison.numerical.noise, c.loss) for c in evidence.checks
        )
        tested = [check.point for check in reversed(evidence.checks)]
        sampled = points.sample_long_memory_points(given.point, self.steps) if self.fresh else ()
        rule = self.expectation.common_rule or FULL
        estimators: list[MemoryEstimator] = []
        for point in chain(tested, sampled):
            if len(estimators) == len(tested) + 1 and not any(e.reaches_lag(1) for e in estimators):
                return
            estimator = MemoryEstimator(given.function, self.stepper, rule, point, noise)
            estimators.append(estimator)
            if estimator.reaches_lag(max_lag):
                yield point
                self._record_reach(estimator)
            if evidence.reach == max_lag:
                return
        best, best_reach = None, evidence.reach
        for estimator in estimators:
            if (reach := estimator.estimate_reach(best_reach, max_lag - 1)) > best_reach:
                best, best_reach = estimator, reach
        if best:
            yield best.point
            self._record_reach(best)
        if not evidence.reach:
            for estimator in estimators[: len(tested)]:
                self._record_reach(estimator)

    def _record_reach(self, estimator: MemoryEstimator) -> None:
        """Extend the reach to the lag that the check at the estimator's point resolves."""
        check, evidence = self._full_length_checks.get(estimator.point), self.evidence
        if check and check in evidence.checks and deviations.is_consistent(check):
            _, numerical, magnitude = check.joint_comparison
            uncertainty = numerical.error_bound + check.get_allowed_difference(check.names)
            tolerance = compute_ratio(uncertainty, magnitude) / thresholds.ERROR_BOUND_SIGMAS
            evidence.reach = estimator.estimate_reach(evidence.reach, self.max_lag, tolerance)

    def _sample_unresolved_blocks(self) -> GradientCheck | None:
        """Evaluate each unresolved block by sampling, and return the first failing check."""
        checks, max_bound = self.evidence.checks, _MAX_SAMPLING_GAIN * self.resolution
        for name in self.unresolved_blocks:
            results = {c: c.block_results[name] for c in checks if name in c.block_results}
            bounds = {
                c: r.error for c, r in results.items() if not r.is_wrong and r.error < max_bound
            }
            best_checks = sorted(bounds, key=bounds.__getitem__)[:_SAMPLED_POINT_COUNT]
            # Another point may resolve the block cheaply, so the costly samples come last.
            for cheap_only, check in product((True, False), best_checks):
                try:
                    resolution = check.get_target_resolution(name, self.resolution)
                    result = evaluate_by_sampling(check, name, resolution, cheap_only)
                    if result.is_wrong and deviations.has_wrong_block(check):
                        # A sample that spans a spike's discontinuity mistakes it for a derivative.
                        if classify_zero_derivative(checks[0], name) == "surrogate":
                            break
                        return find_shortest_failure(check, use_sampling=True)
                except EVALUATION_ERRORS:
                    continue
                if not result.is_wrong:
                    self._record_bounds(check, {name: result.error})
                if name not in self.unresolved_blocks:
                    break
        return None

    def _contrast_with_full_bptt(self) -> None:
        """Record the truncations that differ from full BPTT, and resolve blocks that they zero."""
        if not (self.stepper and self.expectation.truncations):
            return
        new_checks = self.evidence.checks[self._contrasted_count :]
        self._contrasted_count += len(new_checks)
        for check in filter(deviations.is_consistent, new_checks):
            zero_blocks = [name for name in self.unresolved_blocks if not check.magnitudes[name]]
            if not (self.undistinguished_rules or zero_blocks):
                return
            full_check = check.try_derive(reference=self.stepper.full_reference)
            if full_check is None:
                continue
            for rule in self.undistinguished_rules:
                names = [k for k in self.expectation.blocks_by_rule[rule] if k in check.names]
                if _differs_from_full_bptt(check, full_check, names):
                    self.evidence.distinguished_rules.add(rule)
            for name in zero_blocks:
                full_derivative = full_check.compare_blocks([name]).numerical.value
                bound = check.compare_blocks([name]).bound_relative_error(full_derivative)
                self._record_bounds(check, {name: bound})


def _differs_from_full_bptt(
    check: GradientCheck, full_check: GradientCheck, names: list[str]
) -> bool:
    """Return whether the numerical derivatives of the two checks differ significantly."""
    direction = check.sample_direction(names)
    truncated, full = check.compare_along(direction), full_check.compare_along(direction).numerical
    noise = thresholds.MIN_SIGNAL_TO_NOISE * (truncated.tolerance + full.error_bound)
    allowed = thresholds.ERROR_BOUND_SIGMAS * check.get_allowed_difference(names)
    return abs(full.value - truncated.numerical.value) > noise + allowed

"""The status of every block of a failed gradient, and the lengths at which it is wrong."""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from tbp_verify.checker import thresholds
from tbp_verify.checker.errors import EVALUATION_ERRORS
from tbp_verify.checker.finite_differences import block_evaluation, sampling, vectors
from tbp_verify.checker.finite_differences.fitting import STENCIL_5
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.search.intentional_deviations import find_wrong_blocks, has_wrong_block
from tbp_verify.checker.search.search import FailureSearch
from tbp_verify.core.arrays import Array, compute_norm

_ORTHOGONAL_DIRECTION_COUNT = 3  # gives an error to within a factor of 3, with probability 0.95


class ErrorEstimate(NamedTuple):
    """The relative error of a block, and the check at which it was measured."""

    error: float
    check: GradientCheck
    is_parallel: bool = False  # the analytical gradient is a multiple of the true one


class LengthResults(NamedTuple):
    """The tested sequence lengths, by result."""

    passing: list[int]
    failing: list[int]
    zero: list[int]  # the gradient is correctly zero there, which is no evidence for its formula


class Failure:
    """The checks at the failing point, from the first failing length on, and at other points.

    Attributes:
        counterexamples: For each wrong block, the first check that showed it to be wrong.
        correct_bounds: For each correct block, the relative error that could be undetected.
        estimates: The error of each wrong block.
    """

    def __init__(self, first_check: GradientCheck, search: FailureSearch) -> None:
        self.first_check, self.given_check = first_check, search.given_check
        self.stepper, self.expectation = search.stepper, search.expectation
        self.data, self.points = first_check.function.data, search.points
        self._resolution = search.resolution
        self.counterexamples = dict.fromkeys(find_wrong_blocks(first_check), first_check)
        self.correct_bounds: dict[str, float] = {}
        self._checks_by_length: dict[int, GradientCheck | None] = {first_check.steps: first_check}
        for steps in sorted({self.data.round_up_length(first_check.steps + 1), self.data.steps}):
            check = first_check.try_derive(steps=steps, names=self._other_blocks)
            self._checks_by_length[steps] = check
            self._classify_blocks(check)
        self.longest_check = self.checks[-1]
        for point in search.points:
            # The given weights may hide a fault that random ones show, but rarely the reverse.
            names = self.undecided_blocks if point.kind == "given" else self._other_blocks
            if names and point is not first_check.point:
                check = first_check.try_derive(steps=self.data.steps, point=point, names=names)
                self._classify_blocks(check)
        self.wrong_blocks = [name for name in first_check.all_names if name in self.counterexamples]
        bounds = self.correct_bounds
        self.correct_bounds = {name: bounds[name] for name in self._other_blocks if name in bounds}
        self.estimates = {name: self._estimate_error(name) for name in self.wrong_blocks}

    @property
    def is_sequential(self) -> bool:
        """Whether the data have several steps, whose order affects the loss."""
        return self.data.steps > 1 and self.first_check.function.is_order_sensitive

    @property
    def _is_smooth(self) -> bool:
        """Whether the loss is smooth to float64 rounding on all steps, and so on every prefix."""
        return self.longest_check.calibration.stencil is STENCIL_5

    @property
    def _other_blocks(self) -> list[str]:
        """The blocks that have no counterexample."""
        return [name for name in self.first_check.all_names if name not in self.counterexamples]

    @property
    def undecided_blocks(self) -> list[str]:
        return [name for name in self._other_blocks if name not in self.correct_bounds]

    @property
    def checks(self) -> list[GradientCheck]:
        """The checks at the failing point, by ascending length."""
        return [check for _, check in sorted(self._checks_by_length.items()) if check]

    def get_error(self, name: str) -> float:
        """Return the rough relative error of a wrong block at its counterexample."""
        return self.counterexamples[name].block_results[name].error

    def get_shortest_counterexample(self, names: list[str]) -> GradientCheck:
        """Return the counterexample with the fewest steps among the blocks `names`."""
        return min((self.counterexamples[name] for name in names), key=lambda check: check.steps)

    def get_check(self, steps: int) -> GradientCheck | None:
        """Return the cached check of length `steps` at the failing point."""
        if steps not in self._checks_by_length:
            check = self._checks_by_length[steps] = self.first_check.try_derive(steps=steps)
            if check and steps < self.longest_check.steps and self._is_smooth:
                check.calibration = self.longest_check.calibration
        return self._checks_by_length[steps]

    def _classify_blocks(self, check: GradientCheck | None) -> None:
        """Record the blocks that `check` shows to be wrong or, on all steps, to be correct."""
        with suppress(*EVALUATION_ERRORS):
            if check and self._other_blocks:
                if check.steps == self.data.steps:
                    self._record_correct_blocks(check)
                self.counterexamples |= dict.fromkeys(find_wrong_blocks(check), check)

    def _record_correct_blocks(self, check: GradientCheck) -> None:
        """Record the bounds of the correct blocks, sampling those that noise hides."""
        block_evaluation.evaluate_small_blocks(check)
        for name, result in list(block_evaluation.iter_block_results(check)):
            resolution = check.get_target_resolution(name, self._resolution)
            if not result.is_wrong and result.error > resolution and check.is_noisy:
                result = sampling.evaluate_by_sampling(check, name, resolution)
            if not result.is_wrong and result.error <= resolution:
                self.correct_bounds[name] = result.error

    def _select_lengths(self) -> list[int]:
        """Return the shortest lengths, those around the first failure, powers of two, and T."""
        multiple, total = self.data.multiple_of, self.data.steps
        chunk_lengths = (multiple << power for power in range((total // multiple).bit_length()))
        lengths = {3 * multiple, self.first_check.steps - multiple, *chunk_lengths}
        return sorted(n for n in lengths | self._checks_by_length.keys() if 0 < n <= total)

    def _fails_at(self, steps: int, names: list[str]) -> bool | None:
        """Return whether any of the wrong blocks `names` fails at `steps`, or None if undecided."""
        check = self.get_check(steps)
        if check is None:
            return None
        if any(check in (self.counterexamples[name], self.estimates[name].check) for name in names):
            return True
        min_error = min(map(self.get_error, names))
        with suppress(*EVALUATION_ERRORS):
            resolution = min(thresholds.RESOLUTION, thresholds.MAX_UNEXPLAINED_FRACTION * min_error)
            comparison = check.compare_blocks(names, resolution)
            if comparison.is_match:
                bound = comparison.bound_directional_error(
                    comparison.magnitude or check.total_magnitude
                )
                return False if bound < min(thresholds.MATCH_TOLERANCE, min_error) else None
            is_significant = comparison.difference > 2 * comparison.tolerance
            if steps > self.first_check.steps and self._is_smooth and is_significant:
                return True
            return has_wrong_block(check.derive_check(names=names)) or None
        return None

    def classify_lengths(self, names: list[str]) -> LengthResults:
        """Test the wrong blocks `names` at a selection of lengths."""
        results = LengthResults([], [], [])
        for steps in self._select_lengths():
            if is_failing := self._fails_at(steps, names):
                results.failing.append(steps)
            elif is_failing is False and (check := self.get_check(steps)):
                (results.passing if check.sum_magnitudes(names) else results.zero).append(steps)
        return results

    def _estimate_error(self, name: str) -> ErrorEstimate:
        """Estimate an error on all steps if it is measurable there, or at its counterexample."""
        counterexample = self.counterexamples[name]
        decompose = partial(_estimate_by_decomposition, rough_error=min(1.0, self.get_error(name)))
        estimate = _estimate_by_sampling if counterexample.is_noisy else decompose
        is_same_point = counterexample.point is self.first_check.point
        if is_same_point and (result := estimate(self.longest_check, name)):
            return result
        return estimate(counterexample, name) or ErrorEstimate(self.get_error(name), counterexample)


def _estimate_by_sampling(check: GradientCheck, name: str) -> ErrorEstimate | None:
    """Estimate the error in noisy code, from the RMS difference over many directions."""
    for sample in sampling.create_samples(check, name):
        sample.extend_to(sampling.MIN_DIRECTION_COUNT)
        if sample.exceeds_noise:
            return ErrorEstimate(sample.relative_error, check)
    return None


def _estimate_by_decomposition(
    check: GradientCheck, name: str, rough_error: float
) -> ErrorEstimate | None:
    """Measure the error's component along the analytical gradient, and sample the rest."""
    gradient, scale = check.analytical_gradient[name], check.point.scales[name]
    magnitude = check.magnitudes[name] or check.total_magnitude
    target_error = thresholds.MAX_UNEXPLAINED_FRACTION * rough_error * magnitude
    compare_along = partial(check.compare_along, target_error=target_error)
    norm = compute_norm(gradient)
    basis: list[Array] = [gradient / norm] if norm else []
    parallel = compare_along({name: scale * basis[0]}) if norm else None
    dimension = vectors.count_real_entries(gradient) - len(basis)
    orthogonal = []
    for _ in range(min(dimension, _ORTHOGONAL_DIRECTION_COUNT)):
        vector = vectors.sample_like(gradient, partial(check.rng.normal, 0, 1))
        vector = vector - sum(vectors.dot_arrays(vector, other) * other for other in basis)
        basis.append(vector / compute_norm(vector))
        orthogonal.append(compare_along({name: scale * math.sqrt(dimension) * basis[-1]}))
    comparisons = [parallel, *orthogonal] if parallel else orthogonal
    if not any(item.difference > 2 * item.tolerance for item in comparisons):
        return None
    if all(abs(item.numerical.value) <= item.numerical.error_bound for item in comparisons):
        return ErrorEstimate(math.inf, check)  # the true gradient is zero
    orthogonal_norm = vectors.compute_rms([item.numerical.value for item in orthogonal])
    error_norm = math.hypot(parallel.difference if parallel else 0.0, orthogonal_norm)
    true_norm = math.hypot(parallel.numerical.value if parallel else 0.0, orthogonal_norm)
    is_parallel = all(item.is_match for item in orthogonal)
    return ErrorEstimate(vectors.compute_ratio(error_norm, true_norm), check, is_parallel)

"""Decide whether a comparison passes its thresholds, fails them, or is inconclusive."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from tbp_verify.comparison.divergence import Comparison, Divergence, describe_rounding_floor
from tbp_verify.comparison.rounding import compute_rounding_threshold
from tbp_verify.core.arrays import (
    FLOAT64_EPSILON,
    UNDERFLOW_THRESHOLD,
    Blocks,
    compute_norm,
    flatten_blocks,
)
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_list, format_number
from tbp_verify.core.rng import create_rng
from tbp_verify.gradients import AnyCase, compute_gradients
from tbp_verify.models.case import Case

# Without thresholds, the maximum error is the larger of this and a multiple of the rounding floor.
_EQUALITY_TOLERANCE, _ROUNDING_FLOOR_FACTOR = 1e-9, 4
_NOISE_MARGIN = 100  # a violation must exceed the measured rounding noise by this factor
_PERTURBATION_COUNT = 3  # a single one may change two canceling terms by the same amount
_MAX_LISTED_BLOCKS = 8
_WHOLE_GRADIENT = "the whole gradient"
_STABILITY_HINT = "use smaller weights or fewer steps"


@dataclass(frozen=True)
class Thresholds:
    """The validated threshold arguments of `assert_aligned`."""

    error: float | None
    cosine: float | None
    each_block: bool

    def __post_init__(self) -> None:
        if self.error is not None and not _is_in_range(self.error, 0, sys.float_info.max):
            raise InputError(f"error must be a finite number of at least 0, got {self.error!r}")
        if self.cosine is not None and not _is_in_range(self.cosine, -1, 1):
            raise InputError(f"cosine must be a number from -1 to 1, got {self.cosine!r}")


def _is_in_range(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high


class AssertionResult(NamedTuple):
    """The status of one assertion, and the lines of its message."""

    status: Literal["pass", "fail", "inconclusive"]
    lines: list[str]


class Violation(NamedTuple):
    """A threshold that one block or the whole gradient does not meet."""

    name: str
    blocks: list[str]
    actual: str
    requirement: str
    severity: float  # the sort key of the message


class ThresholdEvaluator:
    """Applies `thresholds` to one comparison, and disregards differences at rounding level."""

    def __init__(
        self, case: AnyCase, comparison: Comparison, thresholds: Thresholds, seed: int
    ) -> None:
        self._case, self._thresholds, self._seed = case, thresholds, seed
        self.comparison, floor = comparison, comparison.rounding_floor
        self._equality_tolerance = max(_EQUALITY_TOLERANCE, _ROUNDING_FLOOR_FACTOR * floor)
        has_thresholds = (thresholds.error, thresholds.cosine) != (None, None)
        self._max_error = thresholds.error if has_thresholds else self._equality_tolerance
        self._reference_norm = _compute_block_norm(comparison.full, comparison.full)
        self._rounding_norm = compute_rounding_threshold(self._reference_norm, floor)
        self._negligible_norm = max(self._rounding_norm, UNDERFLOW_THRESHOLD)

    def get_block_errors(self) -> dict[str, float]:
        """Return each block's error, except where only rounding in a tiny block makes it large."""
        return {
            name: block.error
            for name, block in self.comparison.blocks.items()
            if block.error is not None
            and (
                block.error <= self._equality_tolerance
                or self._compute_distance([name]) > self._rounding_norm
            )
        }

    @np.errstate(all="ignore")
    def evaluate_thresholds(self) -> AssertionResult:
        """Return the status and its message."""
        comparison, rule, against = self.comparison, self.comparison.rule, self.comparison.against
        if not math.isfinite(self._reference_norm):
            return _report_inconclusive(f"the {against} gradient overflows", _STABILITY_HINT)
        names = comparison.full if self._thresholds.each_block else ()
        violations = [result for name in names if (result := self._find_violation(name, [name]))]
        violations.sort(key=lambda violation: -violation.severity)
        if overall := self._find_violation(_WHOLE_GRADIENT, list(comparison.counted)):
            violations.append(overall)
        if significant := self._select_significant(violations):
            return AssertionResult("fail", self._format_failure(significant))
        if violations:
            return _report_inconclusive(
                f"through chaos or cancellation, rounding alone can move the {against} gradient by "
                "as much as the two differ",
                _STABILITY_HINT,
            )
        if self._is_negligible(comparison.counted):
            return _report_inconclusive(
                f"the recurrent gradient is zero under {rule} and under {against}, or is lost in "
                "rounding",
                "use a case with a loss that the recurrent weights can change",
            )
        error, cosine = format_number(comparison.error), format_number(comparison.cosine)
        line = f"PASS: {rule} has error {error} and cosine {cosine} against {against}."
        return AssertionResult("pass", [line])

    def _is_negligible(self, blocks: Sequence[str]) -> bool:
        """Return whether both gradients are at rounding level in `blocks`."""
        gradients = self.comparison.truncated, self.comparison.full
        return all(_compute_block_norm(x, blocks) <= self._negligible_norm for x in gradients)

    def _compute_distance(self, blocks: list[str]) -> float:
        actual, reference = self.comparison.truncated, self.comparison.full
        return compute_norm(flatten_blocks(actual, blocks) - flatten_blocks(reference, blocks))

    def _find_violation(self, name: str, blocks: list[str]) -> Violation | None:
        if self._compute_distance(blocks) <= self._negligible_norm:
            return None
        divergence, min_cosine = self.comparison.over(*blocks), self._thresholds.cosine
        error = math.inf if divergence.error is None else divergence.error
        if self._max_error is not None and error > self._max_error:
            actual = self._format_metric(divergence, "error", blocks)
            requirement = f"the error may be at most {self._max_error:g}"
            return Violation(name, blocks, actual, requirement, error)
        # A zero block counts as orthogonal to any other, but the whole gradient must be nonzero.
        is_zero_block = divergence.status == "zero" and name != _WHOLE_GRADIENT
        if (cosine := divergence.cosine) is None:
            cosine = 0.0 if is_zero_block else -math.inf
        if min_cosine is not None and cosine < min_cosine - 4 * FLOAT64_EPSILON:
            actual = self._format_metric(divergence, "cosine", blocks)
            requirement = f"the cosine must be at least {min_cosine:g}"
            return Violation(name, blocks, actual, requirement, min_cosine - cosine)
        return None

    def _format_metric(self, divergence: Divergence, metric: str, blocks: list[str]) -> str:
        rule, against = self.comparison.rule, self.comparison.against
        if (value := getattr(divergence, metric)) is not None:
            is_near_one = metric == "cosine" and value > 0.999
            return f"cosine 1 - {1 - value:.2g}" if is_near_one else f"{metric} {value:.3g}"
        if divergence.status == "overflow":
            return f"an overflow under {rule}"
        if _compute_block_norm(self.comparison.truncated, blocks) < UNDERFLOW_THRESHOLD:
            return f"only zeros under {rule} but not under {against}"
        return f"only zeros under {against} but not under {rule}"

    def _select_significant(self, violations: list[Violation]) -> list[Violation]:
        """Return the violations that perturbing the weights' last bits cannot explain."""
        case, reference = self._case, self.comparison.full
        if not violations or not isinstance(case, Case):
            return violations
        rng = create_rng(0, "nudges")
        for _ in range(_PERTURBATION_COUNT):
            params = {
                name: block * (1 + FLOAT64_EPSILON * rng.uniform(-4, 4, block.shape))
                for name, block in case.params.items()
            }
            rules = [self.comparison.against]
            (perturbed,) = compute_gradients(case.replace(params=params), rules, self._seed)
            noise = {name: perturbed[name] - block for name, block in reference.items()}
            violations = [
                violation
                for violation in violations
                if not self._compute_distance(violation.blocks)
                <= _NOISE_MARGIN * _compute_block_norm(noise, violation.blocks)
            ]
        return violations

    def _format_failure(self, violations: list[Violation]) -> list[str]:
        comparison, (worst, *others) = self.comparison, violations
        seed_note = f" with seed={self._seed}" if self._seed else ""
        lines = [
            f"FAIL: {comparison.rule} is not aligned with {comparison.against}{seed_note}: "
            f"{worst.name} has {worst.actual}, and {worst.requirement}."
        ]
        if failing := [f"{violation.name} ({violation.actual})" for violation in others]:
            lines.append(f"  Also past the limit: {format_list(failing, _MAX_LISTED_BLOCKS)}.")
        passing = [
            name
            for name in comparison.full
            if not self._find_violation(name, [name]) and not self._is_negligible([name])
        ]
        if self._thresholds.each_block and passing:
            lines.append(f"  Within the limit: {format_list(passing, _MAX_LISTED_BLOCKS)}.")
        worst_error = comparison.over(*worst.blocks).error
        notes = describe_rounding_floor(worst_error, comparison.rounding_floor)
        return lines + [f"  {note}" for note in notes]


def _compute_block_norm(gradient: Blocks, blocks: Iterable[str]) -> float:
    return compute_norm(flatten_blocks(gradient, blocks))


def _report_inconclusive(reason: str, hint: str) -> AssertionResult:
    return AssertionResult("inconclusive", [f"INCONCLUSIVE: {reason}.", f"  Remedy: {hint}."])

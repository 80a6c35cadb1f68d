"""Detection of blocks that equal the true gradient times a constant, or times T or 1/T."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tbp_verify.checker import thresholds
from tbp_verify.checker.diagnosis.diagnostics import Diagnostic
from tbp_verify.checker.diagnosis.failure import Failure
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.points import LARGE_PERTURBATION

_FLOAT64_DIGITS = 17


class Factor(NamedTuple):
    """The hypothesis that the analytical gradient is `coefficient * T**exponent` times the true."""

    coefficient: float
    exponent: int
    rtol: float  # the relative uncertainty of `coefficient`

    def evaluate_at(self, steps: int) -> float:
        """Return the factor for a sequence of `steps` steps."""
        return float(self.coefficient * steps**self.exponent)

    def matches_block(self, check: GradientCheck, name: str) -> bool:
        """Return whether the hypothesis holds for block `name` in `check`."""
        comparison, factor = check.compare_blocks([name]), self.evaluate_at(check.steps)
        analytical, numerical, _ = comparison
        tolerance = comparison.tolerance + abs(factor) * numerical.error_bound
        return abs(analytical - factor * numerical.value) <= tolerance + self.rtol * abs(analytical)


def _propose_factors(check: GradientCheck, name: str) -> list[Factor]:
    """Return a hypothesis for each exponent, with the coefficient nearest to ±1 first."""
    comparison = check.compare_blocks([name])
    analytical, numerical, _ = comparison
    signal = abs(numerical.value)
    noise = numerical.error_bound + thresholds.ROUNDING_FLOOR * signal
    max_noise = thresholds.MAX_UNEXPLAINED_FRACTION * min(comparison.difference, signal)
    if not analytical or not noise < max_noise:
        return []
    ratio, rtol = analytical / numerical.value, 2 * noise / signal
    factors = [Factor(ratio / check.steps**exponent, exponent, 2 * rtol) for exponent in (0, 1, -1)]
    factors.sort(key=lambda factor: abs(math.log(abs(factor.coefficient))))
    return [f._replace(coefficient=_round_to_fewest_digits(f.coefficient, rtol)) for f in factors]


def _round_to_fewest_digits(value: float, rtol: float) -> float:
    """Return the decimal with the fewest significant digits within `rtol` of `value`."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, _FLOAT64_DIGITS + 1))
    return next(rounded for rounded in candidates if abs(rounded / value - 1) <= rtol)


def find_constant_factors(failure: Failure, names: list[str]) -> Iterator[Diagnostic]:
    """Yield the blocks of each factor that holds at every tested length and at other weights."""
    names = [name for name in names if failure.estimates[name].is_parallel]
    distant = failure.longest_check.try_perturb(LARGE_PERTURBATION) if names else None
    if distant is None:
        return
    checks = [*failure.checks, distant]
    blocks_by_factor: dict[Factor, list[str]] = {}
    for name in names:
        proposals = _propose_factors(failure.longest_check, name)
        for factor in (*blocks_by_factor, *proposals) if proposals else ():
            if all(factor.matches_block(check, name) for check in checks):
                blocks_by_factor.setdefault(factor, []).append(name)
                break
    for factor, blocks in blocks_by_factor.items():
        value = factor.evaluate_at(failure.data.steps)
        yield Diagnostic("factor", blocks, {"value": value, "factor": factor})


def retest_factor(diagnostic: Diagnostic, check: GradientCheck) -> Diagnostic:
    """Relabel a factor as "upstream" if it does not hold in `check`, which has other cotangents."""
    signature, blocks, data = diagnostic
    if signature != "factor" or all(data["factor"].matches_block(check, name) for name in blocks):
        return diagnostic
    return Diagnostic("upstream", blocks)

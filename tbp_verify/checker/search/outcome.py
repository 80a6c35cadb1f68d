"""The questions that remain open when the search has found no failure."""

from contextlib import suppress
from dataclasses import dataclass

from tbp_verify.checker import thresholds
from tbp_verify.checker.errors import EVALUATION_ERRORS
from tbp_verify.checker.finite_differences.comparison import BEST_RESOLUTION
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.finite_differences.vectors import compute_ratio, count_real_entries
from tbp_verify.checker.search.precision import PrecisionComparison
from tbp_verify.checker.search.search import FailureSearch, get_truncation_length
from tbp_verify.checker.search.zero_derivative import ZeroDerivativeCause, classify_zero_derivative
from tbp_verify.core.rules import Rule

_MIN_INFORMATIVE_LENGTH = 3  # on fewer steps, a correct gradient may be zero for lack of history


@dataclass
class Outcome:
    """The summary of a search without a failure, from which the verdict is built."""

    unresolved_blocks: list[str]  # an error in these could have gone undetected
    zero_blocks: list[str]  # the unresolved blocks whose gradient was zero at every point
    inactive_blocks: list[str]  # their gradient is correctly zero
    zero_derivative_causes: dict[str, ZeroDerivativeCause]
    undistinguished_rules: list[Rule]  # expected truncations that were not told from full BPTT
    is_minimal_size: bool  # the sequence or a block has the smallest possible size
    is_reach_short: bool
    ran_in_float64: bool
    precision: PrecisionComparison | None

    def select_flat_blocks(self, cause: ZeroDerivativeCause) -> list[str]:
        """Return the blocks whose numerical derivative is zero because of `cause`."""
        return [name for name, found in self.zero_derivative_causes.items() if found == cause]


def _is_inactive(check: GradientCheck, name: str) -> bool:
    """Return whether a block's gradient is negligible, both analytically and numerically."""
    total, direction = check.total_magnitude, check.sample_direction([name])
    roundoff = thresholds.SUMMATION_ULPS * check.epsilon * abs(check.loss)
    if total <= roundoff:  # no other block provides a scale
        line, step = check.make_line_function(direction), check.epsilon ** (1 / 3)
        curvature = float(step * check.point.scales[name]) ** 2
        return abs(line(step) - line(-step)) <= roundoff + curvature
    if check.magnitudes[name] > max(BEST_RESOLUTION, check.function.original_epsilon) * total:
        return False
    comparison = check.compare_along(direction)
    return comparison.is_match and comparison.tolerance <= thresholds.MATCH_TOLERANCE * total


def _compute_relative_noise(check: GradientCheck) -> float:
    joint = check.joint_comparison
    return compute_ratio(joint.numerical.noise, abs(check.loss) + joint.magnitude)


def summarize_search(
    search: FailureSearch, precision: PrecisionComparison | None, is_recurrent: bool
) -> Outcome:
    """Classify the unresolved blocks. If `is_recurrent`, a zero gradient means inadequate data."""
    checks, given, expectation = search.evidence.checks, search.given_check, search.expectation
    primary_checks = checks[: len(search.points)]
    zero_blocks, inactive_blocks, causes = [], [], {}
    for name in search.unresolved_blocks if checks else ():
        is_zero = not any(c.magnitudes[name] or name in c.result.none_blocks for c in checks)
        with suppress(*EVALUATION_ERRORS):
            if is_zero and is_recurrent:
                zero_blocks.append(name)
            elif all(_is_inactive(check, name) for check in primary_checks):
                inactive_blocks.append(name)
            elif cause := classify_zero_derivative(checks[0], name):
                causes[name] = cause
    rules = search.undistinguished_rules
    if rules != expectation.truncations:
        # A cut may correctly have no effect on one group of blocks, if some other rule has one.
        rules = list(filter(get_truncation_length, rules))
    noise = max(map(_compute_relative_noise, primary_checks), default=1)
    block_sizes = map(count_real_entries, given.analytical_gradient.values())
    is_unbounded = not all(map(get_truncation_length, expectation.blocks_by_rule))
    return Outcome(
        unresolved_blocks=[
            name for name in search.unresolved_blocks if name not in inactive_blocks
        ],
        zero_blocks=zero_blocks,
        inactive_blocks=inactive_blocks,
        zero_derivative_causes=causes,
        undistinguished_rules=rules,
        is_minimal_size=given.steps < _MIN_INFORMATIVE_LENGTH or 1 in block_sizes,
        is_reach_short=is_recurrent and is_unbounded and search.evidence.reach < search.max_lag,
        ran_in_float64=given.function.use_float64 and noise < thresholds.FLOAT64_NOISE,
        precision=precision,
    )

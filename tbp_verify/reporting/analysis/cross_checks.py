"""Recomputation of the engine's gradients with independent implementations."""

import math
from collections import defaultdict
from collections.abc import Mapping

from tbp_verify.agreement import TOLERANCE, agreement, other_routes
from tbp_verify.comparison.divergence import Comparison
from tbp_verify.core.arrays import Blocks
from tbp_verify.core.rules import FULL, Custom, Rule
from tbp_verify.gradients import AnyCase, linearize_case, sample_rule
from tbp_verify.gradients.reference import count_unrolled_steps, reference_gradient
from tbp_verify.gradients.traces import supports_traces
from tbp_verify.models.case import Case
from tbp_verify.reporting.results.cross_checks import (
    FULL_REFERENCE,
    CrossCheck,
    CrossChecks,
    CrossCheckSummary,
)

# The mean number of steps that a slow implementation may unroll per case. A case that needs n
# times the budget is checked only if its index is a multiple of n.
_COMPLEX_STEP_BUDGET, _REFERENCE_BUDGET = 64, 4


def run_cross_checks(
    case: AnyCase, comparison: Comparison, seed: int, case_index: int = 0
) -> tuple[dict[str, Blocks], CrossChecks]:
    """Recompute the gradients in `comparison` with the implementations that the budget allows.

    A user's step function or rule has no second implementation, and is not checked.

    Args:
        case: The case on which `comparison` was computed.
        comparison: The engine's gradients.
        seed: The seed from which a stochastic rule was sampled.
        case_index: Selects the slow implementations to run; 0 runs all of them.

    Returns:
        The rule's gradient by implementation, and the checks by implementation.
    """
    if not isinstance(case, Case):
        return {}, {}
    rule = sample_rule(comparison.rule, linearize_case(case), seed)
    step_count = count_unrolled_steps(case, FULL if isinstance(rule, Custom) else rule)
    use_reference = case_index % math.ceil((step_count + case.steps) / _REFERENCE_BUDGET) == 0
    gradients = {}
    if not isinstance(rule, Custom) and (
        use_reference
        or supports_traces(case, rule)
        or case_index % math.ceil(step_count / _COMPLEX_STEP_BUDGET) == 0
    ):
        gradients = other_routes(case, rule, comparison.truncated, reference=use_reference)
    checks = {
        name: _check_gradient(case, rule, comparison.truncated, gradient)
        for name, gradient in gradients.items()
    }
    if use_reference or "reference" in gradients:
        full_gradient = reference_gradient(case)
        checks[FULL_REFERENCE] = _check_gradient(case, FULL, comparison.full, full_gradient)
    return gradients, checks


def _check_gradient(case: Case, rule: Rule, from_engine: Blocks, other: Blocks) -> CrossCheck:
    """Compare the trained blocks. A non-finite number becomes None, which JSON can store."""
    result = agreement(case, rule, from_engine, {name: other[name] for name in from_engine})
    difference, tolerance = (
        value if math.isfinite(value) else None for value in (result.difference, result.tolerance)
    )
    return CrossCheck(result.status, result.block, difference, tolerance)


def summarize_cross_checks(checks_by_id: Mapping[str, CrossChecks]) -> dict[str, CrossCheckSummary]:
    """Aggregate the checks of all cases by implementation."""
    grouped = defaultdict[str, dict[str, CrossCheck]](dict)
    for case_id, checks in checks_by_id.items():
        for implementation, check in checks.items():
            grouped[implementation][case_id] = check
    return {name: _summarize_implementation(grouped[name]) for name in sorted(grouped)}


def _summarize_implementation(by_id: Mapping[str, CrossCheck]) -> CrossCheckSummary:
    agreeing = [check.difference or 0.0 for check in by_id.values() if check.status == "agree"]
    within_tolerance = [difference for difference in agreeing if difference <= TOLERANCE]
    within_noise = [difference for difference in agreeing if difference > TOLERANCE]
    return CrossCheckSummary(
        checked=len(by_id),
        within_tolerance=len(within_tolerance),
        largest_difference=max(within_tolerance, default=None),
        within_rounding_noise=len(within_noise),
        unverifiable=[id_ for id_, check in by_id.items() if check.status == "unverifiable"],
        disagree=[id_ for id_, check in by_id.items() if check.status == "disagree"],
        largest_within_noise=max(within_noise, default=None),
    )

"""The verdict when no check has failed: a pass with its scope, or the evidence that is missing."""

from collections.abc import Iterator
from decimal import ROUND_UP, Context

from tbp_verify.checker.finite_differences.comparison import BEST_RESOLUTION
from tbp_verify.checker.messages.context import (
    MessageContext,
    describe_clip,
    make_inconclusive_verdict,
    make_surrogate_verdict,
)
from tbp_verify.checker.search.outcome import Outcome
from tbp_verify.checker.search.search import FailureSearch
from tbp_verify.checker.verdict import Verdict
from tbp_verify.core.formatting import format_count, format_list, format_percent

TOO_SMALL = "too-small"
_MAX_SUGGESTED_BOUND = 0.05


def make_final_verdict(search: FailureSearch, outcome: Outcome, context: MessageContext) -> Verdict:
    """Return a pass, or an inconclusive verdict for the first gap in the evidence."""
    evidence, noun, rules = search.evidence, context.noun, outcome.undistinguished_rules
    if names := outcome.select_flat_blocks("surrogate"):
        return make_surrogate_verdict(names, context)
    if evidence.has_abrupt_onset:
        return make_inconclusive_verdict(
            f"the gradient is right near the given {noun}, and goes wrong abruptly as they "
            "grow: that is how a clip inside the backward pass acts, or a clamp in the loss.",
            f"turn the clip off for the check, or pass fresh=False to keep to your {noun}.",
        )
    if names := search.given_check.non_finite_blocks:
        return make_inconclusive_verdict(
            f"the gradient of {context.format_blocks(names)} is not finite at the given {noun}, "
            "where the loss is too rough to have a measurable derivative.",
            f"use other {noun}, such as smaller ones, or a shorter sequence.",
        )
    if rule := next((rule for rule in rules if search.steps <= rule.max_exact_length), None):
        return make_inconclusive_verdict(
            f"T={search.steps} is too short to tell {rule} from full BPTT.",
            f"pass longer data, at least {rule.max_exact_length + 1} steps.",
            TOO_SMALL,
        )
    if outcome.unresolved_blocks:
        return _make_unresolved_verdict(search, outcome, context)
    if search.fresh and not evidence.passed_at_random_point:
        reason = evidence.skip_reasons.get("fresh", "the loss is flat or rough there")
        return make_inconclusive_verdict(
            f"the gradient is right at the given {noun}, but fresh ones are unusable: {reason}.",
            f"if the {noun} are constrained, pass fresh=False.",
        )
    if rules:
        return make_inconclusive_verdict(
            f"on these data, {rules[0]} and full BPTT differ by too little to tell apart.",
            "check a shorter truncation, or pass longer data or weights with a longer memory.",
        )
    return _make_pass_verdict(search, outcome, context)


def _make_unresolved_verdict(
    search: FailureSearch, outcome: Outcome, context: MessageContext
) -> Verdict:
    """Explain why some blocks are unresolved: a constant loss, a zero gradient, or noise."""
    names, bounds, given = outcome.unresolved_blocks, search.evidence.bounds, search.given_check
    function, format_blocks = given.function, context.format_blocks
    if given.joint_comparison.numerical.is_constant and any(given.magnitudes.values()):
        return make_inconclusive_verdict(
            f"the loss does not move with {context.argument_name}, or by less than its own "
            "rounding.",
            f"make {function.name} read its {context.noun} from its arguments, and drop any "
            "large constant from the loss.",
        )
    if outcome.zero_blocks:
        is_too_small = outcome.is_minimal_size and outcome.zero_blocks == names
        return make_inconclusive_verdict(
            f"the gradient of {format_blocks(outcome.zero_blocks)} is zero at every point, which "
            "shows nothing.",
            "pass longer or richer data, or leave out of params what the loss never uses.",
            *([TOO_SMALL] if is_too_small else []),
        )
    worst_block = max(names, key=bounds.__getitem__)
    bound = bounds[worst_block]
    reason = f"nothing is visibly wrong, but noise hides errors in {format_blocks(names)}"
    if bound < 1:
        reason += f", up to {format_percent(bound, 1)} of {format_blocks([worst_block])}"
    reason += "."
    remedy = "compute in float64, with no large constant in the loss, on"
    if quantized := outcome.select_flat_blocks("quantized"):
        blocks = format_blocks(quantized)
        reason += f" The loss moves in small stairs with {blocks}, as rounding makes it."
        remedy = "let float64 arguments stay in float64 all the way to the result, or try"
    if function.original_epsilon > BEST_RESOLUTION and not function.use_float64:
        remedy = f"{function.name} does not run alike on float64 copies, so try"
    suggestion = f"; or accept resolution={2 * bound:.1g}" if bound < _MAX_SUGGESTED_BOUND else ""
    return make_inconclusive_verdict(reason, f"{remedy} a shorter sequence{suggestion}.", "noise")


def _format_upper_bound(bound: float) -> str:
    """Format `bound` to one significant digit, rounded up so that it remains a bound."""
    return f"{float(Context(prec=1, rounding=ROUND_UP).create_decimal(repr(float(bound)))):g}"


def _make_pass_verdict(search: FailureSearch, outcome: Outcome, context: MessageContext) -> Verdict:
    evidence, expectation, given = search.evidence, search.expectation, search.given_check
    bounds = {k: bound for k, bound in evidence.bounds.items() if k not in outcome.inactive_blocks}
    resolution = max(bounds.values(), default=0.0)
    clauses = [context.describe_expectation(expectation) if context.has_rules else "right"]
    if search.stepper and search.stepper.has_stops:
        clauses.append("with the stops in step")
    if given.function.tolerance:
        clauses.append(f"allowing for {given.function.tolerance}")
    if outcome.is_reach_short:
        extent = (
            f"{format_count(evidence.reach, 'step')} back" if evidence.reach else "these data show"
        )
        clauses.append(f"as far as {extent}")
    return Verdict(
        "pass",
        f"the gradient is {', '.join(clauses)}.",
        tuple(_describe_scope(search, outcome, resolution, context)),
        computes=expectation.common_rule.name if expectation.common_rule else None,
        by_block={name: expectation.rules[name].name for name in given.names},
        signatures=("clipping",) if evidence.clip else (),
        resolution=resolution,
        right=bounds,
        reach=evidence.reach if context.has_rules else None,
    )


def _describe_scope(
    search: FailureSearch, outcome: Outcome, resolution: float, context: MessageContext
) -> Iterator[str]:
    """Yield the details of a pass: what was tested, and what the pass does not cover."""
    evidence, given, noun = search.evidence, search.given_check, context.noun
    points = f"the given and at fresh {noun}" if search.fresh else f"the given {noun}"
    length = f", up to T={search.steps}" if search.steps > 1 else ""
    yield (
        f"Checked at {points}{length}. "
        f"An error of {_format_upper_bound(resolution)} of any block would have shown."
    )
    precision = outcome.precision
    if precision and (outcome.ran_in_float64 or precision.max_error > resolution):
        yield (
            f"That holds for the code run on float64 copies. In {given.function.original_dtype}, "
            f"at the given {noun}, a block differs from that run by up to "
            f"{_format_upper_bound(precision.max_error)} of it, and an error of "
            f"{_format_upper_bound(max(precision.rounding_bounds.values()))} would have shown."
        )
    if outcome.is_reach_short and evidence.reach:
        yield (
            "No weights that were tried had a longer memory, so a window of more than "
            f"{format_count(evidence.reach, 'step')} might pass too."
        )
    elif outcome.is_reach_short:
        yield (
            "No step was seen to act on a later one, so the length of the memory is "
            "unknown, and a long window might pass too."
        )
    active_blocks = (name for name in given.names if name not in outcome.inactive_blocks)
    if search.fresh and (names := [name for name in active_blocks if not given.magnitudes[name]]):
        blocks = context.format_blocks(names)
        yield f"At the given {noun} the gradient of {blocks} is zero, which shows nothing."
    if outcome.inactive_blocks:
        yield (
            f"The loss has zero derivative in {context.format_blocks(outcome.inactive_blocks)}, "
            "and the gradient there is None, or zero but for rounding."
        )
    if search.undistinguished_rules:
        rules = format_list(rule.name for rule in search.undistinguished_rules)
        yield f"For the blocks that should follow {rules}, that is the same as full BPTT."
    if evidence.clip:
        yield f"At fresh {noun} it is {describe_clip(evidence.clip)}: a convention, not a bug."
    if reason := evidence.skip_reasons.get("given"):
        yield (
            f"Some prefixes were skipped: {reason}. If the code takes only multiples of some "
            "length, pass that as multiple_of."
        )

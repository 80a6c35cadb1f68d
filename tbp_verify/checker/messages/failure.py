"""The verdict for a failure: first the observations, and then the confirmed causes."""

import math
from collections.abc import Iterator

from tbp_verify.checker import thresholds
from tbp_verify.checker.diagnosis.diagnose import Diagnosis
from tbp_verify.checker.diagnosis.diagnostics import Diagnostic
from tbp_verify.checker.diagnosis.failure import Failure, LengthResults
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.messages.context import (
    MessageContext,
    make_inconclusive_verdict,
    make_surrogate_verdict,
    suggest_rtol,
)
from tbp_verify.checker.messages.diagnostics import describe_diagnostic, describe_rules
from tbp_verify.checker.search.search import FailureSearch
from tbp_verify.checker.verdict import MAX_LISTED_BLOCKS, Verdict
from tbp_verify.core.formatting import format_list, format_percent

_HEADLINES = {
    "factor": "the scale is wrong",
    "upstream": "the scale is wrong",
    "clipping": "the gradient is clipped",
    "partial-detach": "the loop detaches only some of its states",
    "rule": "its blocks follow different rules",
}


def make_failure_verdict(diagnosis: Diagnosis, context: MessageContext) -> Verdict:
    """Return a failure, or an inconclusive verdict if the deviation may be intentional."""
    failure, diagnostics, locations = diagnosis.failure, diagnosis.diagnostics, diagnosis.locations
    if diagnostics == [Diagnostic("surrogate", failure.wrong_blocks)]:
        return make_surrogate_verdict(failure.wrong_blocks, context)
    errors = {name: estimate.error for name, estimate in failure.estimates.items()}
    max_error, first_check = max(errors.values()), failure.first_check
    if diagnosis.has_epsilon_guard:
        return make_inconclusive_verdict(
            f"every block is off, by up to {max_error:.1g} of it at "
            f"{context.describe_point(first_check)}, as when a guard such as log(p + 1e-8) is left "
            "out of the backward pass.",
            "take the epsilon or the clamp out of the loss; if there is none, pass step and "
            f"state to look for a long truncation. {suggest_rtol(max_error)}",
        )
    rule_diagnostics = [item for item in diagnostics if item.signature == "rule"]
    overall = next((d for d in rule_diagnostics if d.blocks == first_check.all_names), None)
    factors = [item.data["value"] for item in diagnostics if item.signature == "factor"]
    details = [
        *_describe_blocks(failure, context),
        *_describe_lengths(diagnosis, context),
        *_describe_locations(diagnosis, context),
        *(
            describe_diagnostic(d, first_check.all_names, context)
            for d in diagnostics
            if d is not overall
        ),
    ]
    if max_error < thresholds.MAX_UNEXPLAINED_FRACTION and not rule_diagnostics:
        details.append(suggest_rtol(max_error))
    signatures = [
        "mixed-rules" if item.signature == "rule" and item is not overall else item.signature
        for item in diagnostics
    ]
    if onset_signature := _classify_onset(diagnosis):
        signatures.append(onset_signature)
    if overall:
        headline = f"the code computes {describe_rules(overall.data['rules'])}"
    else:
        headline = _summarize_diagnosis(diagnosis, context)
    return Verdict(
        "fail",
        f"expected {context.describe_expectation(failure.expectation)}; {headline}.",
        tuple(details),
        wrong=tuple(failure.wrong_blocks),
        computes=overall.data["rules"][0].name if overall else None,
        by_block={name: d.data["rules"][0].name for d in rule_diagnostics for name in d.blocks},
        errors=errors,
        rows={name: location.rows for name, location in locations.items() if location.rows},
        columns={
            name: location.columns for name, location in locations.items() if location.columns
        },
        first_failing=min([first_check.steps, *diagnosis.lengths.failing]),
        factor=factors[0] if len(factors) == 1 else None,
        signatures=tuple(dict.fromkeys(signatures)),
        right=failure.correct_bounds,
        undecided=tuple(failure.undecided_blocks),
        right_at=tuple(diagnosis.lengths.passing),
        wrong_at=tuple(diagnosis.lengths.failing),
    )


def _summarize_diagnosis(diagnosis: Diagnosis, context: MessageContext) -> str:
    """Return the headline for a gradient that follows no single rule."""
    signatures, failure = {item.signature for item in diagnosis.diagnostics}, diagnosis.failure
    if any(item.data.get("counterexample") for item in diagnosis.diagnostics):
        return "the gradient is clipped, but that does not account for all of the error"
    if (
        len(signatures) == 1
        and not diagnosis.unexplained_blocks
        and signatures <= _HEADLINES.keys()
    ):
        return _HEADLINES[signatures.pop()]
    if signatures or not context.has_rules or failure.first_check.steps == 1:
        return f"the gradient of {context.format_blocks(failure.wrong_blocks)} is wrong"
    if failure.stepper:
        return "no known rule matches"
    return "pass step and state to see if it is a truncation"


def _describe_blocks(failure: Failure, context: MessageContext) -> Iterator[str]:
    """Yield the lines that list the wrong, the correct and the undecided blocks."""
    steps, point = failure.data.steps, context.describe_point(failure.first_check)
    entries = []
    for name, (error, check, _) in failure.estimates.items():
        text = f"error ~{format_percent(error)}" if error < math.inf else "should be zero"
        conditions = [] if check.steps == steps else [f"T={check.steps}"]
        if context.describe_point(check) != point:
            conditions.append(context.describe_point(check))
        text += f" at {format_list(conditions)}" if conditions else ""
        entries.append(f"{context.format_blocks([name])} ({text})")
    yield f"wrong: {format_list(entries, MAX_LISTED_BLOCKS)}"
    bounds = failure.correct_bounds
    coarse = {name: bound for name, bound in bounds.items() if bound > thresholds.MATCH_TOLERANCE}
    if exact := [name for name in bounds if name not in coarse]:
        yield f"exact: {context.format_blocks(exact)}"
    if coarse:
        bound = format_percent(max(coarse.values()))
        yield f"right to within {bound}: {context.format_blocks(coarse)}"
    if names := failure.undecided_blocks:
        yield f"undecided, for noise or for a gradient of zero: {context.format_blocks(names)}"
    is_full_length = any(estimate.check.steps == steps for estimate in failure.estimates.values())
    length = f" on all {steps} steps" if steps > 1 and is_full_length else ""
    yield f"An error is an estimate, as a share of the block's true gradient{length} at {point}."


def _format_lengths(lengths: LengthResults) -> str:
    groups = {"rightly zero": lengths.zero, "exact": lengths.passing, "wrong": lengths.failing}
    return "; ".join(f"{k} at T={format_list(map(str, v))}" for k, v in groups.items() if v)


def _describe_lengths(diagnosis: Diagnosis, context: MessageContext) -> Iterator[str]:
    """Yield the results by length, and again for the unexplained blocks if theirs differ."""
    if diagnosis.failure.data.steps > 1 and diagnosis.lengths.failing:
        yield f"Of the lengths tried, it is {_format_lengths(diagnosis.lengths)}."
        lengths = diagnosis.unexplained_lengths
        if lengths.failing and lengths != diagnosis.lengths:
            blocks = context.format_blocks(diagnosis.unexplained_blocks)
            yield f"For {blocks} alone, it is {_format_lengths(lengths)}."


def _classify_onset(diagnosis: Diagnosis) -> str | None:
    """Return the signature for the lengths at which the unexplained blocks fail."""
    (passing, failing, zero), failure = diagnosis.unexplained_lengths, diagnosis.failure
    if not (diagnosis.unexplained_blocks and failing and failure.is_sequential):
        return None
    onset = failing[0]
    if passing and passing[-1] > onset:
        return "some-lengths"
    if onset <= failure.data.multiple_of:
        return "within-step" if onset == 1 else None
    if onset - failure.data.multiple_of in [*passing, *zero[:1]]:
        return "between-steps" if onset == 2 else "late"
    max_error = max(map(failure.get_error, diagnosis.unexplained_blocks))
    if max_error < thresholds.MAX_UNEXPLAINED_FRACTION:
        return "faint"
    return "late" if passing else None


def _format_ranges(ranges: tuple[range, ...]) -> str:
    """Format `ranges` in slice notation."""
    slices = (f"{part.start}:{part.stop}" if len(part) > 1 else f"{part.start}" for part in ranges)
    return " and ".join(slices) or ":"


def _describe_locations(diagnosis: Diagnosis, context: MessageContext) -> Iterator[str]:
    """Yield the line that lists the wrong entries as subscripts, if any were located."""
    failure, entries = diagnosis.failure, []
    for name, (rows, columns, steps) in diagnosis.locations.items():
        subscript = _format_ranges(rows)
        if columns:
            ndim = failure.first_check.analytical_gradient[name].ndim
            subscript += (", ..., " if ndim > 2 else ", ") + _format_ranges(columns)
        length = f" at T={steps}" if failure.data.steps > 1 else ""
        entries.append(f"{context.format_blocks([name])}[{subscript}]{length}")
    if entries:
        yield f"The errors start in {format_list(entries)}."


def describe_reproduction(
    failing: GradientCheck, search: FailureSearch, context: MessageContext
) -> str:
    """Return the line that says which call reproduces the failure."""
    options = f"seed={search.given_check.point.seed[0]}"
    if search.fresh != context.has_rules:  # the default of `fresh` is True only for `check`
        options += f", fresh={search.fresh}"
    prefix = ""
    # A prefix reproduces the failure unless the point was selected for the length of the data.
    if failing.steps < search.steps and failing.point.kind not in ("low_gain", "long_memory"):
        prefix = (
            f" on the first {failing.steps} steps" if failing.steps > 1 else " on the first step"
        )
    call = f"{context.function_name}(..., {options})"
    return f"Reproduce: {call}{prefix} (it fails at {context.describe_point(failing)})"

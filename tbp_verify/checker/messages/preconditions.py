"""Verdicts and notes that do not come from a comparison with numerical derivatives."""

from collections.abc import Iterator
from dataclasses import replace

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.expectation import Expectation
from tbp_verify.checker.adapters.function import UserFunction
from tbp_verify.checker.adapters.results import Overwritten
from tbp_verify.checker.errors import EvaluationError, ForwardMismatchError
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.messages.context import (
    MessageContext,
    make_inconclusive_verdict,
    suggest_rtol,
)
from tbp_verify.checker.search.precision import PrecisionComparison
from tbp_verify.checker.search.purity import Impurity
from tbp_verify.checker.verdict import MAX_LISTED_BLOCKS, Verdict
from tbp_verify.core.formatting import format_list, format_percent

_STALE_STATE_REMEDIES = {
    "accumulated_gradient": "The loss repeats, but each call adds to the last gradient: zero the "
    "buffers.",
    "carried_state": "A result depends on the call before: reset the state at the start of each "
    "call.",
}


def make_mutation_verdict(function: UserFunction, context: MessageContext) -> Verdict:
    """Return the failure for a function that modifies its arguments."""
    names = function.overwritten_arguments
    return Verdict(
        "fail",
        f"{function.name} changes its arguments in place: {context.format_blocks(names)}.",
        ("A second call would see mutated values. Copy them before writing to them.",),
        wrong=tuple(name for name in names if name in function.initial_blocks),
        signatures=("mutation",),
    )


def make_backward_mutation_verdict(overwritten: Overwritten, context: MessageContext) -> Verdict:
    """Return the failure for a backward pass that modifies a cotangent or an input."""
    targets = [f"the upstream gradient of output {name}" for name in overwritten.cotangents]
    targets += [context.format_blocks([name]) for name in overwritten.inputs]
    remedy = (
        "Other operators may read the same memory later, as in a residual block, and would "
        "then get a wrong gradient. Copy it before writing to it."
    )
    reason = f"the backward pass writes to {format_list(targets, MAX_LISTED_BLOCKS)}."
    return Verdict("fail", reason, (remedy,), signatures=("mutation",))


def make_impurity_verdict(
    impurity: Impurity, function: UserFunction, context: MessageContext
) -> Verdict:
    """Return a failure for stale state, or an inconclusive verdict for randomness."""
    symptom = f"two equal calls of {function.name} differ"
    blocks = context.format_blocks(impurity.blocks or ["the loss"])
    match impurity.kind:
        case "unknown":
            return make_inconclusive_verdict(
                f"{symptom}: it is random now and then, or keeps state between calls.",
                "reset any state at the start of each call; for a random rule, use tv.bias.",
                "unrepeatable",
            )
        case "random_gradient":
            return make_inconclusive_verdict(
                f"{symptom}: the loss repeats, but the gradient of {blocks} is random.",
                "no single draw of a random rule is the gradient; measure its mean with tv.bias.",
                "random",
            )
        case "random_loss":
            return make_inconclusive_verdict(
                f"{symptom}, with no pattern: the loss is random, as it is under dropout.",
                f"seed the randomness inside {function.name}, or pass the masks in as data.",
                "random",
            )
    return Verdict(
        "fail",
        f"{symptom}: it keeps stale state from one call to the next.",
        (f"wrong: {blocks}", _STALE_STATE_REMEDIES[impurity.kind]),
        wrong=tuple(impurity.blocks),
        signatures=("stale",),
    )


def make_evaluation_error_verdict(error: EvaluationError, context: MessageContext) -> Verdict:
    """Return the verdict for a loss that is not finite, or that `step` does not reproduce."""
    remedy = f"pass {context.noun} at which the loss is finite."
    if isinstance(error, ForwardMismatchError):
        remedy = (
            "make step and state the forward pass of fn, whose loss must be a weighted sum of "
            "step's losses, such as their sum, their mean or the last."
        )
    return make_inconclusive_verdict(f"{error}.", remedy)


def make_non_finite_verdict(
    check: GradientCheck, expectation: Expectation, context: MessageContext
) -> Verdict:
    """Return the failure for a gradient that has NaN or infinity where the loss is smooth."""
    detail = (
        f"The gradient of {context.format_blocks(check.non_finite_blocks)} holds NaN or infinity "
        f"at {context.describe_check(check)}, where the loss is smooth."
    )
    return Verdict(
        "fail",
        f"expected {context.describe_expectation(expectation)}; it is not finite.",
        (detail,),
        wrong=tuple(check.non_finite_blocks),
        first_failing=check.steps,
        signatures=("not-finite",),
    )


def make_precision_verdict(
    precision: PrecisionComparison, function: UserFunction, context: MessageContext
) -> Verdict:
    """Return the failure for a gradient that is correct in float64 but not in its own dtype."""
    dtype = function.original_dtype
    prefix_length = precision.steps if precision.steps < function.data.steps else None
    conditions = f"{f'T={prefix_length} and ' if prefix_length else ''}the given {context.noun}"
    if names := precision.non_finite_blocks:
        return Verdict(
            "fail",
            f"in {dtype} the gradient is not finite.",
            (
                f"The gradient of {context.format_blocks(names)} holds NaN or infinity at "
                f"{conditions}. For float64 copies of the same numbers it is finite, and no fault "
                "was found.",
                f"Remedy: look for a value that overflows in {dtype}, or that is rounded to a "
                "point where the derivative is infinite, such as the 0 of a root or a logarithm.",
            ),
            wrong=tuple(names),
            first_failing=prefix_length,
            signatures=("not-finite",),
        )

    def describe_error(name: str) -> str:
        error, bound = format_percent(errors[name]), format_percent(precision.rounding_bounds[name])
        explained = "a little less" if error == bound else f"up to {bound}"
        return f"{context.format_blocks([name])} (error {error}; rounding explains {explained})"

    errors = {name: precision.errors[name] for name in precision.unexplained_blocks}
    details = [
        f"wrong: {format_list(map(describe_error, errors), MAX_LISTED_BLOCKS)}",
        f"That is at {conditions}, against the gradient that the same code gives for float64 "
        "copies of the same numbers, in which no fault was found.",
        f"Remedy: look for a sum or a state that is kept in {dtype}, and for code that only "
        "that type runs.",
    ]
    if (max_error := max(errors.values())) < thresholds.MAX_UNEXPLAINED_FRACTION:
        details.append(suggest_rtol(max_error))
    return Verdict(
        "fail",
        f"in {dtype} the gradient is further off than the rounding of {dtype} explains.",
        tuple(details),
        wrong=tuple(errors),
        errors=errors,
        first_failing=prefix_length,
        signatures=("precision",),
    )


def make_rounding_verdict(
    precision: PrecisionComparison, function: UserFunction, context: MessageContext
) -> Verdict:
    """Return the verdict for correct formulas whose result rounding makes unusable."""
    worst_block = max(precision.errors, key=precision.errors.__getitem__)
    return make_inconclusive_verdict(
        f"the formulas are right, but in {function.original_dtype} the gradient of "
        f"{context.format_blocks([worst_block])} is {format_percent(precision.max_error)} off. "
        f"At the given {context.noun}, rounding alone can do that.",
        f"use a wider type, a shorter sequence, or {context.noun} that amplify rounding less.",
        "rounding",
    )


def add_dtype_dependence(
    verdict: Verdict, precision: PrecisionComparison, function: UserFunction
) -> Verdict:
    """Add to the `verdict` for the original dtype the reason why float64 was not used."""
    dtype = function.original_dtype
    cause = (
        f"{function.name} computes another function in {dtype} than for float64 copies, with a "
        f"gradient that differs by {format_percent(precision.max_error)}"
    )
    if verdict.status != "inconclusive":
        note = (
            f"Checked in {dtype} alone, since {cause}. An epsilon that follows the type does that."
        )
        return replace(verdict, details=(*verdict.details, note))
    return make_inconclusive_verdict(
        f"the gradient is right for float64 copies. But {cause}, and {dtype} is too coarse to "
        "check that one.",
        "give a fixed value to any epsilon that follows the type, and keep states in a wider type.",
        "rounding",
    )


def describe_detected_axis(axis: int, declared_axis: int) -> str:
    """Return the note that `axis` was used as time instead of `declared_axis`."""
    return (
        f"Time is on axis {axis} of the data, not on axis {declared_axis}, which acts as a batch. "
        f"T counts along axis {axis} here; pass time_axis={axis}."
    )


def describe_unordered_axis(declared_axis: int) -> str:
    """Return the note that `declared_axis` may be a batch axis."""
    return (
        f"The order along axis {declared_axis} of the data does not change the loss. "
        "If that axis is a batch, pass time_axis."
    )


def describe_excluded_blocks(function: UserFunction, context: MessageContext) -> Iterator[str]:
    """Yield notes on the frozen blocks and the padding rows, which are not checked."""
    frozen_names, padding_rows = function.weights.frozen_names, function.weights.padding_rows
    if context.has_rules and frozen_names:
        yield f"Left out, as frozen: {context.format_blocks(frozen_names)}."
    if rows := [f"{context.format_blocks([name])}[{row}]" for name, row in padding_rows.items()]:
        yield f"Left out, as an embedding's padding row: {format_list(rows, MAX_LISTED_BLOCKS)}."


def describe_complex_convention(is_conjugated: bool) -> str:
    """Return the note on the convention for complex gradients that was detected."""
    if is_conjugated:
        return "Complex gradients were read as JAX and autograd give them: d/dx - i d/dy."
    return "Complex gradients were read as PyTorch gives them: d/dx + i d/dy."

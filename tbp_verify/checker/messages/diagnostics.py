"""The message for each signature of a `Diagnostic`."""

from tbp_verify.checker.diagnosis.diagnostics import Diagnostic
from tbp_verify.checker.diagnosis.factors import Factor
from tbp_verify.checker.messages.context import MessageContext, describe_clip, format_rule_name
from tbp_verify.checker.verdict import format_block_name
from tbp_verify.core.formatting import format_count, format_list
from tbp_verify.core.rules import Rule

_MAX_LISTED_PATHS = 3
_TEMPLATES = {
    "none": "The gradient of {blocks} is None, though the loss depends on it.",
    "zero": "The gradient of {blocks} is all zero, though the loss depends on it.",
    "unused": "The loss does not depend on {blocks}, but the gradient there is not zero.",
    "surrogate": "The loss is flat in {blocks}, between jumps: that gradient is a surrogate. "
    "Say what it is meant to be with tv.stop.",
    "conjugated": "The gradient of {blocks} is the complex conjugate of the right one.",
    "gradient-transposed": "The gradient of {blocks} is the transpose of the right one.",
    "zero-at-first-step": "At T=1 every gradient is zero, though the loss depends on {blocks}.",
    "skipped-step": "The gradient of {blocks} is that of a backward pass which skips the "
    "{position} step.",
    "upstream": "The gradient of {blocks} is off by a factor that changes with the upstream "
    "gradient.",
    "time-index": "{blocks} first acts in the second step, but gets a gradient in the first, from "
    "a state that the forward pass did not read: a wrong time index, such as h[t] for h[t-1].",
    "slope": "At T=1, a unit of {blocks} is off by a factor that follows that unit's own weights "
    "alone: the derivative of its activation is wrong, missing or applied twice.",
    "stops-ignored": "The gradient of {blocks} is that of the loss itself, without step's stops.",
    "not-accumulated": "The gradient of {blocks} holds only the {position} step's share: it is not "
    "accumulated over time (+=).",
    "rescaled": "{subject} is {value:.4g} × the true one at T={steps}, on every path alike. See "
    "whether the loss that is returned is the one that is backpropagated, or a mean of which that "
    "is the sum.",
}


def describe_diagnostic(
    diagnostic: Diagnostic, all_names: list[str], context: MessageContext
) -> str:
    """Return the message for `diagnostic`. It names the blocks unless they are `all_names`."""
    signature, names, data = diagnostic
    blocks = context.format_blocks(names)
    subject = "The gradient" if names == all_names else f"The gradient of {blocks}"
    match signature:
        case "rule":
            return f"{subject} follows {describe_rules(data['rules'])}."
        case "partial-detach":
            detached = format_list(format_block_name(name, "state") for name in data["detached"])
            kept = [format_block_name(name, "state") for name in data["kept"]]
            return (
                f"{subject} is that of a loop which detaches {detached} every "
                f"{data['length']} steps, and never {format_list(kept, conjunction='or')}."
            )
        case "clipping" if check := data["counterexample"]:
            return (
                f"{subject} is {describe_clip(data['clip'])}, but at "
                f"{context.describe_check(check)} the clip does not account for the error. "
                "Turn it off and check again."
            )
        case "clipping":
            return (
                f"{subject} is the true one, {describe_clip(data['clip'])}. That is a convention, "
                "not a bug; turn it off for the check."
            )
        case "factor":
            return (
                f"{subject} is {data['value']:.8g} × the true one{_explain_factor(data['factor'])}."
            )
        case "copied":
            return (
                f"{context.format_blocks(data['pair'])} have identical gradients, but should not."
            )
        case "transposed":
            matrices = context.format_blocks(data["matrices"])
            matrices = matrices if data["is_square"] else f"each gate's square in {matrices}"
            first = context.format_blocks(data["matrices"][:1])
            cause = f"the backward pass mixes up {first} and {first}.T"
            return f"Exact when {matrices} is symmetric: {cause}."
        case "bias":
            vectors = context.format_blocks(data["vectors"])
            return f"Exact when {vectors} is zero, so the fault involves that."
        case "counted-twice":
            return f"{subject} sends errors back more than once. {_describe_paths(**data)}"
        case "path-weights":
            return f"{subject} reweights paths. {_describe_paths(**data)}"
    return _TEMPLATES[signature].format(subject=subject, blocks=blocks, **data)


def describe_rules(rules: list[Rule]) -> str:
    """Name the first rule, and any others that match equally well."""
    first, *others = map(format_rule_name, rules)
    if not others:
        return first
    return (
        f"{first} (or {format_list(others, conjunction='or')}: these data do not tell them apart)"
    )


def _explain_factor(factor: Factor) -> str:
    """Return a clause with the usual cause of `factor`."""
    coefficient, exponent, _ = factor
    if exponent == 0:
        return ": the sign is flipped" if coefficient == -1 else ", a constant factor"
    if exponent < 0:
        return f": that is {coefficient:.8g}/T, so a mean over time stands for a sum"
    formula = "T" if coefficient == 1 else f"{coefficient:.8g} T"
    return f": that is {formula}, so a sum over time stands for a mean"


def _describe_paths(paths: dict[tuple[int, int], tuple[float, float]], steps: int) -> str:
    """List the first few `paths`, each with its measured and its expected weight."""
    clauses = [
        f"the path from the loss of step {loss_step + 1} to step {source_step + 1} has weight "
        f"{weight:g} instead of {expected:g}"
        for (source_step, loss_step), (weight, expected) in paths.items()
    ]
    text = f"At T={steps}, {'; '.join(clauses[:_MAX_LISTED_PATHS])}."
    if omitted := clauses[_MAX_LISTED_PATHS:]:
        text += f" The weight is also off for {format_count(len(omitted), 'other path')}."
    return text

"""The terms in which `check` and `gradcheck` differ, and the phrases that all messages share."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tbp_verify.checker import thresholds
from tbp_verify.checker.adapters.expectation import Expectation
from tbp_verify.checker.finite_differences.gradient_check import GradientCheck
from tbp_verify.checker.search.clipping import Clip
from tbp_verify.checker.verdict import Verdict, format_block_names
from tbp_verify.core.rules import Rule

_RTOL_MARGIN = 5  # covers the uncertainty of the estimate, and larger errors on short prefixes


class MessageContext(NamedTuple):
    """The terms of one entry point."""

    function_name: str
    argument_name: str  # the argument that holds the blocks
    noun: str  # for the values of the blocks
    has_rules: bool

    def format_blocks(self, names: Iterable[str]) -> str:
        """Format block names as a list."""
        return format_block_names(names, self.argument_name)

    def describe_point(self, check: GradientCheck) -> str:
        """Return a phrase such as "fresh weights"."""
        return check.point.describe_kind(self.noun)

    def describe_check(self, check: GradientCheck) -> str:
        """Return a phrase such as "T=5 and fresh weights"."""
        length = f"T={check.steps} and " if check.function.data.steps > 1 else ""
        return length + self.describe_point(check)

    def describe_expectation(self, expectation: Expectation) -> str:
        """Return the expected rule, or each rule with its blocks."""
        if common_rule := expectation.common_rule:
            return format_rule_name(common_rule) if self.has_rules else "the true gradient"
        groups = expectation.blocks_by_rule
        *rules, main_rule = sorted(groups, key=lambda rule: len(groups[rule]))
        parts = [
            f"{format_rule_name(rule)} for {self.format_blocks(groups[rule])}" for rule in rules
        ]
        return "; ".join([*parts, f"{format_rule_name(main_rule)} for the rest"])


CHECK = MessageContext("check", "params", "weights", has_rules=True)
GRADCHECK = MessageContext("gradcheck", "inputs", "inputs", has_rules=False)


def format_rule_name(rule: Rule) -> str:
    """Return the name of `rule`, with `full` spelled out."""
    return "full BPTT" if rule.name == "full" else rule.name


def describe_clip(clip: Clip) -> str:
    """Return a phrase such as "clipped to norm 0.25"."""
    return f"clipped {'by value to ±' if clip.kind == 'value' else 'to norm '}{clip.limit:.5g}"


def suggest_rtol(error: float) -> str:
    """Return the advice to pass an `rtol` that allows the relative `error`."""
    power_of_ten = 10.0 ** math.ceil(math.log10(_RTOL_MARGIN * min(error, 1)))
    rtol = min(thresholds.MAX_USABLE_ERROR, power_of_ten)
    return f"If the backward pass approximates on purpose, allow for that with rtol={rtol:g}."


def make_inconclusive_verdict(reason: str, remedy: str, *signatures: str) -> Verdict:
    """Return an inconclusive verdict, whose only detail is the `remedy`."""
    return Verdict("inconclusive", reason, (f"Remedy: {remedy}",), signatures=signatures)


def make_surrogate_verdict(names: list[str], context: MessageContext) -> Verdict:
    """Return the verdict for blocks that have a surrogate gradient."""
    return make_inconclusive_verdict(
        f"the loss is flat in {context.format_blocks(names)}, between jumps, while the gradient is "
        "not zero. That is a surrogate or straight-through gradient, which is no derivative of the "
        "loss.",
        "say what it is meant to be with tv.stop, in a step that you pass to "
        f"{'check' if context.has_rules else 'tv.check'}: "
        "v0 = tv.stop(v); spike = (v0 > 0) + slope(v0) * (v - v0).",
        "surrogate",
    )

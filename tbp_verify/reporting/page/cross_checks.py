"""The section and the summary sentence on the cross-checks."""

from tbp_verify.agreement import TOLERANCE
from tbp_verify.core.formatting import format_count, format_list, format_number
from tbp_verify.rendering.document import Block, Bullets, Code, Paragraph, Table
from tbp_verify.reporting.page.context import PageContext
from tbp_verify.reporting.results.cross_checks import FULL_REFERENCE

_IMPLEMENTATION_DESCRIPTIONS = {
    "reference": "automatic differentiation of the model's equations, unrolled step by step",
    FULL_REFERENCE: "the same for the full gradient, against which the rule is measured",
    "traces": "the rule's own formulas, which run forward in time and store no history",
    "complex step": "a numerical derivative along a random direction, using no derivative code",
}


def build_cross_check_section(context: PageContext) -> list[Block]:
    """Build a table with one row per rule and implementation."""
    rows = [
        [
            f"{name} ({rule.rule})" if context.results.others else name,
            f"{summary.checked:,}",
            f"{summary.within_tolerance:,}",
            f"{summary.within_rounding_noise:,}",
            format_number(summary.max_agreeing_difference, ".1e"),
            f"{len(summary.unverifiable):,}",
            f"{len(summary.disagree):,}",
        ]
        for rule in context.rules
        for name, summary in rule.routes.items()
    ]
    if not rows:
        return [Paragraph(format_cross_check_summary(context))]
    agreeing_columns = [f"within {TOLERANCE:g}", "within its rounding", "largest difference"]
    descriptions = (
        Paragraph(Code(name), f" is {description}.")
        for name, description in _IMPLEMENTATION_DESCRIPTIONS.items()
        if any(name in rule.routes for rule in context.rules)
    )
    return [
        Paragraph(
            "The gradients on this page come from a fast engine. Slower routes, which share none "
            "of its derivative code, computed all of the worst cases again, and as many of the "
            "generated ones as they could afford. The cases of the settings and the sweeps ran on "
            "the engine alone."
        ),
        Table(["route", "cases", *agreeing_columns, "not verifiable", "disagree"], rows),
        Bullets(*descriptions),
        Paragraph(
            "Two gradients are compared block by block, and a difference is a share of that "
            f"block's length. Where it is above {TOLERANCE:g}, the case's numbers are changed in "
            "their last bits, to see whether rounding alone moves the gradient that far."
        ),
    ]


def format_cross_check_summary(context: PageContext) -> str:
    """Describe what was recomputed, and the largest difference found."""
    rules = context.rules
    failed_ids: list[str] = []
    for rule in rules:
        failed_ids += dict.fromkeys([*summary.disagree for summary in rule.routes.values()])
    if failed_ids:
        cases = f"{format_count(len(failed_ids), 'case')}: {format_list(failed_ids, 3)}"
        return f"Independent calculations of one gradient disagree on {cases}."
    summaries = [*rule.routes.values() for rule in rules]
    if not summaries:
        return (
            "Nothing on this page was cross-checked. The gradients come from your framework's own "
            "automatic differentiation of your step, and there is no second way to compute them."
        )
    custom_rules = [rule.rule for rule in rules if rule.own_rule]
    gradients = "the full gradient" if len(custom_rules) == len(rules) else "the gradients"
    cases = format_count(max(summary.checked for summary in summaries), "case")
    text = f"Independent calculations repeated {gradients} of {cases}."
    differences = [summary.max_agreeing_difference for summary in summaries]
    if defined := [difference for difference in differences if difference is not None]:
        text += f" The largest relative difference in any block of weights is {max(defined):.1e}"
        is_noise = any(summary.within_rounding_noise for summary in summaries)
        text += ", which rounding explains in that sensitive case." if is_noise else "."
    if unverifiable_ids := {*summary.unverifiable for summary in summaries}:
        cases = format_count(len(unverifiable_ids), "case")
        text += f" That leaves out {cases} with an overflow, or with too much chaos to verify."
    if custom_rules:
        names = format_list(custom_rules)
        text += f" The gradient from your own code ({names}) was not cross-checked."
    return text

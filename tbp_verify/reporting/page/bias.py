"""The section and the summary paragraph on a stochastic rule's bias and noise."""

from tbp_verify.core.formatting import format_count, format_percent
from tbp_verify.rendering.document import Block, Code, Paragraph, Strong, Table
from tbp_verify.reporting.page.context import PageContext
from tbp_verify.reporting.results import BASE_REGIME, ROUNDING_TOLERANCE


def build_bias_section(context: PageContext) -> list[Block]:
    """Build a table with one row per stochastic rule and regime."""
    header = ["setting", "draws", "bias shown in", "undecided in", "bias", "at most", "noise"]
    rows = [
        [
            Code(rule.rule),
            regime,
            f"{bias.draws:,}",
            f"{bias.detected} of {bias.cases}",
            f"{bias.undecided} of {bias.cases}",
            format_percent(bias.size.median),
            "unknown" if bias.undecided else format_percent(bias.bound.median),
            format_percent(bias.noise.median),
        ]
        for rule in context.rules
        for regime, bias in rule.bias.items()
    ]
    explanation = Paragraph(
        "A random rule is drawn once for each case elsewhere on this page, so its error there "
        "holds both bias and noise. Here it is drawn many times on each of a few random sequences. "
        "The bias is how far the rule's mean lies from the full gradient: exactly for a built-in "
        "rule, and as the draws estimate it for your own. Its upper bound holds with 99% "
        "confidence, apart from any separate kind of draw too rare to be sampled. A case is "
        "undecided if its draws are too heavy-tailed to bound the mean. The noise is how far one "
        "draw lies from that mean. All three are medians over the cases, as shares of the full "
        "gradient's length."
    )
    return [explanation, Table(["rule", *header], rows)] if rows else []


def summarize_bias(context: PageContext) -> list[Block]:
    """Report the first rule's bias in the base regime, if the rule is stochastic."""
    if not (bias := context.results.bias.get(BASE_REGIME)):
        return []
    cases = format_count(bias.cases, "ordinary case")
    size, bound = format_percent(bias.size.median), format_percent(bias.bound.median)
    if bias.undecided:
        finding = (
            f"a bias in {bias.detected} of {cases} and cannot decide in {bias.undecided}, "
            "where it may depend on rare large draws. The draws support no upper bound."
        )
    elif bias.detected:
        finding = f"a bias in {bias.detected} of {cases}: about {size}, and at most {bound}."
    elif (bias.bound.median or 0) > ROUNDING_TOLERANCE:
        finding = f"no bias in {cases}, but that many draws cannot rule out one of up to {bound}."
    else:
        finding = f"no bias in {cases}."
    return [
        Paragraph(
            Strong("Bias or noise."),
            " The rule is random, and those errors are of one draw, which strays "
            f"{format_percent(bias.noise.median)} from the rule's mean. The mean of "
            f"{bias.draws:,} draws shows {finding}",
        )
    ]

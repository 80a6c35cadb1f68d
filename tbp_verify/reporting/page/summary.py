"""The top of the page, which the terminal also prints: opening, headline and summary."""

from collections.abc import Iterator

from tbp_verify.comparison.messages import describe_excluded_cases, format_cosine
from tbp_verify.core.formatting import format_count, format_list, format_percent
from tbp_verify.core.rules import Tbp, parse_rule
from tbp_verify.rendering.document import Block, Lines, Paragraph, Strong
from tbp_verify.reporting.page import baseline_rules, regimes
from tbp_verify.reporting.page.advice import build_advice
from tbp_verify.reporting.page.bias import summarize_bias
from tbp_verify.reporting.page.context import (
    PageContext,
    format_median_error,
    format_regime,
    format_steps,
)
from tbp_verify.reporting.page.cross_checks import format_cross_check_summary
from tbp_verify.reporting.page.generated_cases import summarize_generated_cases
from tbp_verify.reporting.page.rule_diagram import plot_rule_diagram
from tbp_verify.reporting.page.series import summarize_series
from tbp_verify.reporting.results import BASE_REGIME

_REGIME_FIELD_PHRASES = {
    "forget_bias": "the forget gates have a bias of",
    "gain": "the recurrent weights are multiplied by",
}


def build_opening(context: PageContext) -> list[Block]:
    """Build the definitions of the rule and the model, unless a cross-check failed."""
    results, description = context.results, context.description
    if not results.verified:
        return []
    rule = None if results.own_rule else parse_rule(results.rule)
    note = ""
    if isinstance(rule, Tbp) and description.states.keys() == set(description.edges or ()):
        note = " This model has no such memory, so nothing passes at all."
    elif isinstance(rule, Tbp):
        note = " Ordinary truncated BPTT is different: it stops everything after a few steps."
    legend = "# x is the input; each W and b is its own block"
    return [
        Paragraph(*baseline_rules.build_rule_definition(context, results.rule), note),
        *([plot_rule_diagram(rule, description.links)] if rule and description.states else []),
        *([Lines(legend, *description.equations)] if description.equations else []),
    ]


def format_headline(context: PageContext) -> str:
    """State the median error in each regime, or why there is none."""
    if not context.results.verified:
        return "Verification failed: two ways to one gradient disagree. Do not use these numbers."
    errors = [
        f"by {format_median_error(summary)} {format_regime(name)}"
        for name, summary in context.summaries.items()
        if summary.error.median is not None
    ]
    if not errors:
        return "No error can be measured: in every case a gradient overflows, or the full one is 0."
    if len(context.summaries) == 1:
        errors = [f"by {format_median_error(context.summaries[BASE_REGIME])}"]
    opening = f"On {context.series_name}, the" if context.has_user_series else "The"
    scope = _describe_included_blocks(context)
    return f"{opening} {context.results.rule} gradient is off {', and '.join(errors)}. {scope}"


def build_summary(context: PageContext) -> list[Block]:
    """Build the paragraphs below the headline."""
    return [
        _summarize_error(context),
        *summarize_series(context),
        *baseline_rules.summarize_rules(context),
        _summarize_error_source(context),
        *summarize_bias(context),
        *baseline_rules.summarize_local_rule(context),
        *baseline_rules.summarize_layerwise_rule(context),
        *build_advice(context),
        summarize_generated_cases(context),
        Paragraph(Strong("Check of the arithmetic."), " ", format_cross_check_summary(context)),
    ]


def _describe_included_blocks(context: PageContext) -> str:
    if not (readout := context.sweep_results.regimes[BASE_REGIME].readout):
        return "That counts every trained parameter."
    if context.exceeds_rounding(readout):
        error = format_median_error(readout)
        return f"That leaves out the readout, whose gradient is off by {error}."
    return "That counts every weight but the readout's."


def _describe_sample(context: PageContext) -> str:
    case_count = context.summaries[BASE_REGIME].cases
    length = format_steps(context.description.steps)
    if not context.is_factory_model:
        units = format_count(context.base_recipe.hidden, "unit")
        text = f"the median over {case_count:,} random, untrained networks of {units}"
        return text if context.has_user_series else f"{text}, on random sequences of {length}"
    if "seed" in context.description.ignored:
        return f"from one case of {length}, since your function ignores the seed"
    return f"the median over {case_count:,} cases of {length} that your function made"


def _describe_regimes(context: PageContext) -> Iterator[str]:
    """Yield a sentence for each field in which a regime differs from the base recipe."""
    for name, recipe in context.results.recipes.items():
        for field, phrase in _REGIME_FIELD_PHRASES.items():
            if (value := getattr(recipe, field)) != getattr(context.base_recipe, field):
                subject = f"the recipe's {field} is" if context.is_factory_model else phrase
                yield f" With {name}, {subject} {value:g}."


def _summarize_error(context: PageContext) -> Paragraph:
    summaries, floor = context.summaries, context.description.rounding_floor
    cosines, uphill_counts = {}, {}
    for name, summary in summaries.items():
        cosines[name] = format_cosine(summary.cosine.median)
        uphill_counts[name] = f"{summary.uphill:,} of {summary.cases:,} cases"
    return Paragraph(
        Strong("How much."),
        " That is the error: the distance from the full gradient, as a share of the full "
        f"gradient's length. It is {_describe_sample(context)}.",
        *_describe_regimes(context),
        " The cosine between the two gradients, which is 1 if they point the same way, is "
        f"{context.format_by_regime(cosines)}. Below 0 the gradient points uphill: a step meant to "
        f"lower the loss raises it. That happens in {context.format_by_regime(uphill_counts)}.",
        describe_excluded_cases(summaries.values()),
        f" In the model's own precision, an error below {format_percent(floor)} is only rounding."
        if floor and not context.exceeds_rounding(summaries[BASE_REGIME])
        else "",
    )


def _summarize_error_source(context: PageContext) -> Paragraph:
    """Name the links with the largest share of the error, or else the worst group of blocks."""
    regime, causes = context.sweep_results.regimes[BASE_REGIME], context.causes.regimes[BASE_REGIME]
    if len(shares := causes.link_shares) > 1:
        max_share = format_percent(max(shares.values()))
        links = [link for link, share in shares.items() if format_percent(share) == max_share]
        tie = f"in each of {len(links)} places: " if len(links) > 1 else ""
        text = (
            f"largest share of the missing gradient, {max_share} on average over "
            f"{format_count(causes.blame_cases, 'case')}, is lost "
            f"{tie}{format_list(map(context.describe_link, links), 3)}"
        )
    elif context.is_factory_model:
        text = f"error {regimes.format_range_by_block(regime)}"
    elif len(regime.by_gate) > 1:
        text = f"error {regimes.format_range_by_gate(regime)}"
    else:
        text = f"error {regimes.format_range_by_source(regime)}"
    opening = "At ordinary weights the" if len(context.summaries) > 1 else "The"
    return Paragraph(Strong("Where."), f" {opening} {text}.")

"""The section and the summary paragraph on the cases that Hypothesis generated."""

from collections.abc import Sequence
from typing import Any

from tbp_verify.comparison.messages import describe_excluded_cases, format_cosine
from tbp_verify.core.formatting import format_count, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import (
    Block,
    Code,
    Column,
    InteractiveTable,
    Paragraph,
    Strong,
    Table,
)
from tbp_verify.reporting.page.commands import build_replay_commands
from tbp_verify.reporting.page.context import FIELD_LABELS, PageContext, format_field_value
from tbp_verify.reporting.page.regimes import build_summary_table, plot_distributions
from tbp_verify.reporting.results.cases import GeneratedResults, Trait, WorstDecile

_PRIMARY_FIELDS = ("steps", "hidden", "gain", "forget_bias")  # shown without expanding a row


def build_generated_section(context: PageContext) -> list[Block]:
    """Build the statistics of the generated cases, and the table that lists them all."""
    generated = context.results.generated
    summaries: dict[str, Any] = {Code(rule.rule): rule.generated.summary for rule in context.rules}
    lossless_notes = (
        Paragraph(
            "Of these cases, ",
            Code(rule.rule),
            f" {_format_lossless_count(rule.generated)}.",
            describe_excluded_cases([rule.generated.summary]),
        )
        for rule in context.rules
    )
    caption = f"The generated cases under {context.results.rule}."
    return [
        Paragraph(
            "Hypothesis, a library for property-based testing, generated "
            f"{format_count(generated.summary.cases, 'case')}. Each is fixed by a recipe: its "
            "sizes, its scales, its kind of input and a seed. Hypothesis favours extremes, so "
            "these cases show what can happen, and not how often it does."
        ),
        build_summary_table("rule", summaries),
        *lossless_notes,
        plot_distributions("generated", caption, {"generated": generated.each}, [plots.RULE_COLOR]),
        *_build_worst_decile(generated.worst_tenth),
        _build_case_table(context),
    ]


def summarize_generated_cases(context: PageContext) -> Paragraph:
    """Report the extremes among the generated cases and the search results."""
    generated, summary = context.results.generated, context.results.generated.summary
    searched = [
        case.cosine
        for case in context.results.worst
        if not (case.id.isdigit() or case.on_series or case.cosine is None)
    ]
    cosines = [*generated.each.get_defined_values("cosine").values(), *searched]
    scope = "those cases and in a search for bad ones" if searched else "those cases"
    excluded_counts = {
        "the full gradient is zero": summary.zero - summary.vanished,
        "a gradient overflows": summary.overflow,
    }
    uphill = f"{summary.uphill:,}" if summary.uphill else "none"
    return Paragraph(
        Strong("At the extremes."),
        f" Of {format_count(summary.cases, 'case')} generated to stress the rule, it points uphill "
        f"in {uphill} and {_format_lossless_count(generated)}.",
        *(f" In {count:,}, {reason}." for reason, count in excluded_counts.items() if count),
        f" The lowest cosine in {scope} is {format_cosine(min(cosines))}." if cosines else "",
    )


def _format_lossless_count(generated: GeneratedResults) -> str:
    lossless, too_short = generated.lossless, generated.too_short
    if not lossless:
        return "is exact in none"
    if not too_short:
        return f"loses nothing in {lossless:,}"
    subset = "there" if too_short == lossless else f"in {too_short:,} of those"
    return f"loses nothing in {lossless:,}; {subset} the sequence is too short for it to cut"


def _build_worst_decile(worst: WorstDecile | None) -> list[Block]:
    if not worst:
        requirement = "at least 100 cases, and an error in 10 of them"
        return [Paragraph(f"Finding what the worst cases have in common takes {requirement}.")]
    min_error = format_percent(worst.least_error)
    opening = f"The {worst.cases:,} cases with the largest errors are off by {min_error} or more. "
    if not worst.traits:
        return [Paragraph(opening, "No field of their recipes clearly sets them apart.")]
    rows = [_format_trait_row(trait) for trait in worst.traits]
    return [
        Paragraph(opening, "This is what sets them apart:"),
        Table(["a case with", "among the worst", "among the others"], rows),
    ]


def _format_trait_row(trait: Trait) -> list[str]:
    relation = "" if trait.relation == "is" else f"{trait.relation} "
    condition = f"{FIELD_LABELS[trait.field]} {relation}{format_field_value(trait.value)}"
    return [condition, format_percent(trait.among_worst), format_percent(trait.among_others)]


def _build_case_table(context: PageContext) -> InteractiveTable:
    generated = context.results.generated
    ranking = generated.each.rank_worst_first("error")
    indices = list(dict.fromkeys([*ranking, *range(generated.summary.cases)]))

    def build_column(title: str, values: Sequence[Any], *args: Any, **kwargs: Any) -> Column:
        return Column(title, [values[index] for index in indices], *args, **kwargs)

    columns = [Column("ID", indices)]
    for rule in context.rules:
        suffix = f", {rule.rule}" if context.results.others else ""
        columns.append(build_column(f"error{suffix}", rule.generated.each.error, format_percent))
        columns.append(build_column(f"cosine{suffix}", rule.generated.each.cosine, format_cosine))
    for field, label in FIELD_LABELS.items():
        is_detail = field not in _PRIMARY_FIELDS or field in context.description.ignored
        columns.append(build_column(label, generated.recipes[field], format_field_value, is_detail))
    columns.append(build_column("status", generated.each.status, is_detail=True))
    commands = build_replay_commands(context, context.results, map(str, indices))
    caption = "Every generated case, from the largest error down."
    return InteractiveTable("cases", caption, columns, commands)

"""The section on the worst cases."""

from typing import Any

import numpy as np

from tbp_verify.comparison.messages import format_cosine
from tbp_verify.core.formatting import format_percent
from tbp_verify.rendering.document import Block, Code, Column, InteractiveTable, Paragraph, Table
from tbp_verify.reporting.page.commands import build_replay_commands, build_replay_instructions
from tbp_verify.reporting.page.context import (
    FIELD_LABELS,
    PageContext,
    format_field_value,
    format_steps,
)
from tbp_verify.reporting.results import RuleResults
from tbp_verify.reporting.results.cases import StoredCase
from tbp_verify.reporting.results.cross_checks import get_worst_status

_STATUS_LABELS = {"agree": "agrees", "disagree": "DISAGREES", "unverifiable": "cannot be verified"}


def build_worst_section(context: PageContext) -> list[Block]:
    """Build the table of each rule's worst cases by ascending cosine, and any minimal case."""
    rows = [
        (rule, case)
        for rule in context.rules
        for case in sorted(rule.worst, key=lambda case: 1 if case.cosine is None else case.cosine)
    ]
    if not rows:
        return []
    rules, cases = zip(*rows, strict=True)
    columns = [
        Column("ID", [case.id for case in cases]),
        *([Column("rule", [rule.rule for rule in rules])] if context.results.others else []),
        Column("error", [case.error for case in cases], format_percent),
        Column("cosine", [case.cosine for case in cases], format_cosine),
        Column("how it was found", [case.why for case in cases]),
        Column("cross-check", [_format_cross_check_status(rule, case) for rule, case in rows]),
    ]
    for field, label in FIELD_LABELS.items():
        values = [getattr(case if field == "steps" else case.recipe, field, None) for case in cases]
        columns.append(Column(label, values, format_field_value, is_detail=True))
    commands = [*build_replay_commands(context, rule, [case.id]) for rule, case in rows]
    minimal_cases = [*_build_minimal_case(context, rule, case) for rule, case in rows]
    caption = (
        "The worst cases of each part of the study, in order of cosine. In the search, Hypothesis "
        "steers towards a low cosine. It then shrinks a bad case to a simple one."
    )
    return [
        InteractiveTable("worst", caption, columns, commands),
        *build_replay_instructions(context, rules[0], cases[0].id),
        *minimal_cases,
    ]


def _format_cross_check_status(rule: RuleResults, case: StoredCase) -> str:
    if (status := get_worst_status(case.routes)) is None:
        return "none"
    return "full gradient only" if rule.own_rule and status == "agree" else _STATUS_LABELS[status]


def _format_array(values: Any) -> str:
    return ", ".join(f"{value:z.4g}" for value in np.ravel(values))


def _build_minimal_case(context: PageContext, rule: RuleResults, case: StoredCase) -> list[Block]:
    """List the nonzero weights and gradients of a case that is stored with its arrays."""
    if not (case.numbers and case.full and case.truncated):
        return []
    rows = []
    for name, weights in case.numbers.params.items():
        arrays = [weights, case.full.get(name), case.truncated.get(name)]
        if any(map(np.any, arrays)):
            cells = ("fixed" if array is None else _format_array(array) for array in arrays)
            rows.append([Code(name), *cells])
    inputs, targets = _format_array(case.numbers.inputs), _format_array(case.numbers.targets)
    return [
        Paragraph(
            "Here is a case small enough to check by hand in which ",
            Code(rule.rule),
            f" points uphill, with a cosine of {format_cosine(case.cosine)} over the cell's "
            f"weights. It has {format_steps(case.steps)}, with inputs {inputs} and targets "
            f"{targets}. Matrices are written row by row. Every weight and gradient not listed is "
            "zero",
            ", or belongs to a fixed block." if context.description.fixed else ".",
        ),
        Table(["block", "weights", "full gradient", f"{rule.rule} gradient"], rows),
    ]

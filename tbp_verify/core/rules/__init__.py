"""Truncation rules. They select paths through the unrolled graph, and change no forward value."""

from tbp_verify.core.rules.base import CellRule, LinkRule, RandomRule, Rule, Scaled, Span
from tbp_verify.core.rules.links import Links
from tbp_verify.core.rules.parsing import RULE_SYNTAXES, RuleLike, parse_rule
from tbp_verify.core.rules.types import (
    FULL,
    TBP,
    Artbp,
    Chunk,
    Custom,
    Cut,
    Detach,
    Full,
    Layerwise,
    Order,
    Shifted,
    Snap1,
    Tbp,
    Tbptt,
)

__all__ = [
    "FULL",
    "RULE_SYNTAXES",
    "TBP",
    "Artbp",
    "CellRule",
    "Chunk",
    "Custom",
    "Cut",
    "Detach",
    "Full",
    "Layerwise",
    "LinkRule",
    "Links",
    "Order",
    "RandomRule",
    "Rule",
    "RuleLike",
    "Scaled",
    "Shifted",
    "Snap1",
    "Span",
    "Tbp",
    "Tbptt",
    "parse_rule",
]

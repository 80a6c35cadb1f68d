"""Text formatting shared by the sections of both audit pages."""

from collections.abc import Iterable

from tbp_verify.core.formatting import format_percent
from tbp_verify.core.rules import parse_rule
from tbp_verify.models.builtin import MODELS
from tbp_verify.models.recipes import Recipe
from tbp_verify.rendering.document import Code, Paragraph, Strong

RANDOM_CASE_SIZE = f"{Recipe.hidden} units, {Recipe.inputs} inputs and {Recipe.steps} steps"
SMOKE_RUN_WARNING = (
    "This is only a smoke run (--quick). It is too short to learn or time anything: "
    "do not cite its verdicts."
)


def make_paragraph(text: str, heading: str = "") -> Paragraph:
    """Return `text` with its backtick spans as code, after an optional bold `heading`."""
    parts = [Code(part) if index % 2 else part for index, part in enumerate(text.split("`"))]
    return Paragraph(*([Strong(heading), " "] if heading else []), *parts)


def describe_rule(rule: str) -> str:
    """Return a sentence that defines `rule` for the `tbp-lstm` model."""
    return f"`{rule}` {parse_rule(rule).describe(MODELS['tbp-lstm'].links)}"


def join_sentences(*sentences: str) -> str:
    """Join the non-empty `sentences` with spaces."""
    return " ".join(filter(None, sentences))


def format_signed(number: float) -> str:
    """Format `number` with a typographic minus sign."""
    return f"{number:g}".replace("-", "−")


def format_percent_range(fractions: Iterable[float | None]) -> str:
    """Format the minimum and the maximum of `fractions` as percentages, ignoring None."""
    defined = [fraction for fraction in fractions if fraction is not None]
    low, high = (format_percent(extremum(defined, default=None)) for extremum in (min, max))
    return low if low == high else f"{low} to {high}"

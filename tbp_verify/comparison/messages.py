"""Message formatting that several pages share."""

from collections.abc import Iterable

from tbp_verify.comparison.summaries import Summary
from tbp_verify.core.formatting import format_list, format_number


def capitalize_first(text: str) -> str:
    """Uppercase the first character, and leave the others unchanged."""
    return text[:1].upper() + text[1:]


def format_cosine(value: float | None) -> str:
    """Format a cosine with two decimals, or with four if it is close to 1."""
    return format_number(value, ".4f" if value is not None and value > 0.995 else ".2f")


def describe_excluded_cases(summaries: Iterable[Summary], noun: str = "cases") -> str:
    """Return a sentence that counts the cases excluded from the medians, or an empty string."""
    summaries = list(summaries)
    counts = {
        "in which the full gradient is zero": sum(s.zero - s.vanished for s in summaries),
        "in which either gradient is infinite or NaN": sum(s.overflow for s in summaries),
    }
    reasons = [f"{count:,} {reason}" for reason, count in counts.items() if count]
    if not reasons:
        return ""
    case_count = sum(summary.cases for summary in summaries)
    return f" Of the {case_count:,} {noun}, the medians leave out {format_list(reasons)}."

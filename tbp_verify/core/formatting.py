"""Numbers, lists and tables as text. Users' text is made safe to show."""

import io
from collections.abc import Iterable, Sequence

lazy from rich.console import Console
lazy from rich.table import Column, Table


def escape_unprintable(text: object) -> str:
    """Return `text` as one line, with control characters escaped so a terminal ignores them."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def format_number(value: float | None, format_spec: str = ".3g") -> str:
    """Format `value`, or return "undefined" for None."""
    return "undefined" if value is None else format(value, format_spec)


def format_percent(fraction: float | None, digits: int = 2) -> str:
    """Format `fraction` to `digits` significant digits, or to an integer if that is finer."""
    if fraction is None:
        return "undefined"
    if abs(fraction) < 1e-12:  # rounding error, not truncation error
        return "0%"
    use_integer = 10**digits - 0.5 <= 1000 * abs(fraction) < 1e7
    return f"{fraction:,.0%}" if use_integer else f"{100 * fraction:.{digits}g}%"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` followed by the singular or plural noun."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_list(
    items: Iterable[str], max_items: int | None = None, conjunction: str = "and"
) -> str:
    """Return "a, b and c"; beyond `max_items`, "a, b and 5 more"; without items, "none"."""
    items = list(items)
    if max_items is not None and len(items) > max_items:
        items = [*items[:max_items], f"{len(items) - max_items:,} more"]
    *leading, last = items or ["none"]
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a plain-text table, with the first column left-aligned and the rest right-aligned."""
    columns = (Column(justify="right" if index else "left") for index in range(len(header)))
    table = Table.grid(*columns, padding=(0, 2))
    for row in (header, *rows):
        table.add_row(*map(escape_unprintable, row))
    # The width is unlimited, so that no cell is wrapped or cut off.
    console = Console(file=io.StringIO(), width=10**6, markup=False, emoji=False)
    lines = console.render_lines(table, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)

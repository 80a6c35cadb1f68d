"""Render a document as HTML, Markdown and CSV, escaping its text for each format."""

import base64
import csv
import hashlib
import io
import math
import re
from collections.abc import Sequence
from importlib import resources
from numbers import Real
from typing import Any

import jinja2

from tbp_verify.core.formatting import escape_unprintable, format_count
from tbp_verify.rendering.document import Code, Column, Document, Figure, InteractiveTable, Strong

_PAGE_SIZE = 20  # rows of an interactive table; Markdown and HTML without scripts show one page
# Markup anywhere in a line, the start of a list, and what GitHub would turn into a link.
_MARKUP = re.compile(r"[\\`*_\[\]<>|#&~$@]|^[-+=]|(?<=^\d)[.)](?= )|:(?=//)|(?<=www)\.")
_FORMULA = re.compile(r"\s*(?!-[\d.]+$)[-+=@]")  # excludes a negative number


def render_html(page: Document, generator: str) -> str:
    """Return self-contained HTML, whose security policy allows only its own style and script."""
    directory = resources.files("tbp_verify.rendering") / "templates"
    style, script = ((directory / name).read_text("utf-8") for name in ("page.css", "page.js"))
    template = _TEMPLATES.get_template("page.html")
    return template.render(page=page, generator=generator, style=style, script=script)


def render_markdown(page: Document, generator: str, prefix: str) -> str:
    """Return Markdown that links to the attachments, with `prefix` before each file name."""
    return _TEMPLATES.get_template("page.md").render(page=page, generator=generator, prefix=prefix)


def render_attachments(page: Document) -> dict[str, str]:
    """Return the SVG and CSV files that the Markdown links to, by file name."""
    files = {}
    for block in page.iter_blocks():
        if isinstance(block, Figure):
            files[f"{block.name}.svg"] = block.svg
        if isinstance(block, Figure | InteractiveTable) and (rows := block.csv_rows):
            files[f"{block.name}.csv"] = _render_csv(rows)
    return files


def _render_csv(rows: Sequence[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_format_csv_cell, columns))
    writer.writerows([_format_csv_cell(row.get(column)) for column in columns] for row in rows)
    # A spreadsheet reads UTF-8 as such only after a byte order mark.
    return text.getvalue() if text.getvalue().isascii() else f"\ufeff{text.getvalue()}"


def _format_csv_cell(value: Any) -> str:
    if isinstance(value, str):
        text = escape_unprintable(value)
        # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
        return f"'{text}" if _FORMULA.match(text) else text
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.12g}"
    return "" if value is None else str(value)


def _format_row_count(table: InteractiveTable) -> str:
    rows = format_count(len(table), "row")
    return f"{rows}." if len(table) <= _PAGE_SIZE else f"The first {_PAGE_SIZE} of {rows}."


def _serialize_table(table: InteractiveTable) -> dict[str, Any]:
    return {
        "columns": list(map(_serialize_column, table.columns)),
        "commands": list(map(str, table.commands)),
        "pageSize": _PAGE_SIZE,
    }


def _serialize_column(column: Column) -> dict[str, Any]:
    """Encode a column as its sorted distinct values and each row's rank, or -1 if missing."""
    distinct = {value for value in column.values if value is not None and value == value}
    is_numeric = all(isinstance(value, Real) and math.isfinite(value) for value in distinct)
    ordered = sorted(distinct, key=_get_natural_sort_key)
    ranks = {value: rank for rank, value in enumerate(ordered)}
    return {
        "title": escape_unprintable(column.title),
        "isDetail": column.is_detail,
        "texts": list(map(column.format_value, ordered)),
        "numbers": list(map(float, ordered)) if is_numeric else None,
        "ranks": [ranks.get(value, -1) for value in column.values],
    }


def _get_natural_sort_key(value: Any) -> tuple[bool, Any]:
    """Sort numbers before text, and "case 9" before "case 10"."""
    if isinstance(value, Real):
        return False, value
    return True, re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(value))


def _escape_markdown(text: str) -> str:
    plain = escape_unprintable(text)
    if isinstance(text, Code) and not re.search("[`|]", plain):
        return f"`{plain}`"
    escaped = _MARKUP.sub(r"\\\g<0>", plain)
    return f"**{escaped}**" if isinstance(text, Strong) else escaped


def _format_code_block(text: object, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", str(text)))])
    return f"{fence}{language}\n{text}\n{fence}"


def _encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tbp_verify.rendering"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
_TEMPLATES.globals["page_size"] = _PAGE_SIZE
_TEMPLATES.filters |= {
    "type_name": lambda block: type(block).__name__,
    "escape_unprintable": escape_unprintable,
    "escape_markdown": _escape_markdown,
    "format_code_block": _format_code_block,
    "render_csv": _render_csv,
    "format_row_count": _format_row_count,
    "serialize_table": _serialize_table,
    "to_data_url": lambda text, mime_type: (
        f"data:{mime_type};base64,{_encode_base64(text.encode())}"
    ),
    "sha256": lambda text: _encode_base64(hashlib.sha256(text.encode()).digest()),
}

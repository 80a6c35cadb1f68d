"""The tables of a measurement, for the terminal and the report page."""

from tbp_verify.core.formatting import format_number
from tbp_verify.measurement.page.summary import (
    format_bias,
    format_error,
    format_interval,
    format_percent,
)
from tbp_verify.measurement.results import MeasurementResults, Metrics
from tbp_verify.rendering.document import Code, Table

_RULE_DESCRIPTIONS = {
    "tbptt": "each chunk's losses reach back through the chunk before it",
    "tbp": "no error enters a gate from the previous step; a unit's own carry stays",
    "snap1": "tbp, plus each unit's loop to itself",
    "order": "tbp, plus the paths that enter a gate from the previous step once",
}


def _format_length(results: MeasurementResults, length: int | None) -> str:
    return f"{length} (no cut)" if length == results.data.steps else format_number(length, "d")


def _get_bias_header(results: MeasurementResults) -> list[str]:
    """Return the available columns: the bias requires two batches, and its interval three."""
    return ["bias", "95% interval"][: results.data.batches - 1]


def _format_bias_cells(results: MeasurementResults, metrics: Metrics | None) -> list[str]:
    cells = [format_bias(metrics), format_interval(metrics)] if metrics else ["", ""]
    return cells[: results.data.batches - 1]


def get_window_label(results: MeasurementResults) -> str:
    """Return the name of the window curve, which is a `tbptt` rule for multi-step segments."""
    every = results.data.every
    return "window" if every == 1 else f"tbptt:{every},length"


def build_length_table(results: MeasurementResults) -> Table:
    """Return a table with a row per truncation length."""
    chunks, shifted, windows = (
        {point.length: point for point in curve}
        for curve in (results.curves.chunk, results.curves.shifted, results.curves.window)
    )
    rows = [
        [
            _format_length(results, length),
            *(
                format_error(curve[length]) if length in curve else ""
                for curve in (windows, shifted, chunks)
            ),
            format_number(chunks[length].cosine, ".3f") if length in chunks else "",
            format_percent(chunks[length].worst_error) if length in chunks else "",
            *_format_bias_cells(
                results, chunks.get(length) if length < results.data.steps else None
            ),
        ]
        for length in sorted(chunks | windows)
    ]
    window = get_window_label(results)
    header = ["length", window, "chunks on average", "chunks as cut", "cosine", "worst part"]
    return Table([*header, *_get_bias_header(results)], rows)


def build_part_table(results: MeasurementResults) -> Table:
    """Return a table with a row per part, at the requested chunk length."""
    has_scaling = results.scaled is not None
    rows = [
        [
            Code(part.name),
            format_percent(part.share),
            format_error(part),
            format_number(part.cosine, ".3f"),
            *_format_bias_cells(results, part),
            *([format_percent(part.scaled_error)] if has_scaling else []),
            _format_length(results, part.needed),
        ]
        for part in results.parts
    ]
    header = ["part", "share", "error", "cosine", *_get_bias_header(results)]
    length_header = f"chunks for {format_percent(results.tolerance)}"
    return Table([*header, *(["error after scaling"] if has_scaling else []), length_header], rows)


def build_rule_table(results: MeasurementResults) -> Table:
    """Return a table with a row per baseline rule."""
    rows = [
        [
            Code(row.rule),
            format_error(row),
            format_number(row.cosine, ".3f"),
            *_format_bias_cells(results, row),
            _RULE_DESCRIPTIONS[row.rule.partition(":")[0]],
        ]
        for row in results.rules
    ]
    return Table(["rule", "error", "cosine", *_get_bias_header(results), "what it keeps"], rows)

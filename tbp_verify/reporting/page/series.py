"""The description of the series, and the section on the page's secondary input."""

from collections.abc import Iterable, Iterator

from tbp_verify.comparison.messages import describe_excluded_cases
from tbp_verify.core.formatting import format_count, format_list
from tbp_verify.io.arrays import SUNSPOTS_CREDIT
from tbp_verify.rendering.document import Block, Code, Paragraph, Strong
from tbp_verify.reporting.page.context import PageContext, format_steps
from tbp_verify.reporting.page.regimes import build_regime_overview
from tbp_verify.reporting.page.sweeps import build_trend_list
from tbp_verify.reporting.results.sweeps import SeriesResults

_MAX_COLUMNS_LISTED = 12
_MAX_LINES_LISTED = 20


def build_secondary_input_section(context: PageContext) -> list[Block]:
    """Build the results on the sunspot series, or on random sequences if the user gave a series."""
    if (series := context.results.series) is None:
        return []
    if context.has_user_series:
        results, recipe = context.results.random, context.base_recipe
        introduction = (
            "For comparison, here are networks with as many units and the same scales of weights, "
            f"on normal inputs with random targets. These cases have {format_steps(recipe.steps)}, "
            f"{format_count(recipe.inputs, 'input')} and {format_count(recipe.outputs, 'output')}."
        )
    else:
        results = series
        introduction = " ".join([*_describe_series(context, series), SUNSPOTS_CREDIT])
    hint = Paragraph("To measure on a series of your own, pass it as ", Code("--data"), ".")
    return [
        Paragraph(introduction, describe_excluded_cases(results.regime_summaries.values())),
        *build_regime_overview("series", results),
        *([build_trend_list(results)] if results.axes else []),
        *([] if context.has_user_series else [hint]),
    ]


def summarize_series(context: PageContext) -> list[Block]:
    """Describe how the user's series was read, if there is one."""
    if not (context.has_user_series and (series := context.results.series)):
        return []
    return [
        Paragraph(
            Strong("Your series."),
            f" {' '.join(_describe_series(context, series))} The networks are untrained, so the "
            "error says little about the series itself. For a model that you have trained on it, "
            "use ",
            Code("tbp-verify measure"),
            ".",
        )
    ]


def _describe_series(context: PageContext, series: SeriesResults) -> Iterator[str]:
    """Yield one sentence for each decision that the series reader made."""
    yield (
        f"The networks predict each row of {context.series_name} from the rows before it, in "
        f"excerpts of {format_steps(series.steps)} from random places. Its {series.rows:,} rows "
        f"give {format_count(series.windows or 0, 'such excerpt')}."
    )
    if context.has_user_series:
        noun = "column" if series.columns == 1 else "columns"
        unused = series.unused_columns
        exclusion = f", and not {_format_columns(unused)}" if unused else ""
        yield f"They hold the {noun} {_format_columns(series.column_names)}{exclusion}."
        if series.time_columns:
            yield f"The time of each row comes from {_format_columns(series.time_columns)}."
        elif series.time_columns is not None:
            yield "No column gives the time, so the rows are taken in file order, evenly spaced."
    if skipped := series.skipped_lines:
        lines = format_list(map(str, skipped), _MAX_LINES_LISTED)
        yield f"Skipped as not data: {'lines' if len(skipped) > 1 else 'line'} {lines}."
    if series.gaps:
        yield f"The excerpts avoid {format_count(series.gaps, 'gap')} in time."
    if series.missing_rows:
        yield f"The excerpts avoid {format_count(series.missing_rows, 'row')} with a missing value."
    if series.fill_values:
        values = format_list(f"{value:g}" for value in series.fill_values)
        yield f"{values} was taken to mean missing."
    if series.newest_first:
        yield "The file has its newest row first, so it was read from the bottom up."
    if series.constant_columns:
        yield f"{format_count(series.constant_columns, 'column is', 'columns are')} constant."


def _format_columns(names: Iterable[str]) -> str:
    return format_list((f"“{name}”" for name in names), _MAX_COLUMNS_LISTED)

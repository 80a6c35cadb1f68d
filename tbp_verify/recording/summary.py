"""The sentences and tables that the terminal and the page share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import PurePath
from textwrap import fill

from tbp_verify.backends.source_locations import SourceLocation
from tbp_verify.comparison.divergence import Divergence
from tbp_verify.core.formatting import (
    escape_unprintable,
    format_count,
    format_list,
    format_number,
    format_percent,
)
from tbp_verify.recording.metrics import Cut, Metrics
from tbp_verify.rendering.document import Table

_WIDTH = 100
_MAX_CUT_ROWS, _MAX_MODULE_ROWS, _MAX_NAME_LENGTH = 5, 3, 44


def format_error(error: float | None) -> str:
    """Format a relative error to three significant digits."""
    return "unknown" if error is None else format_percent(error, digits=3)


def format_headline(metrics: Metrics) -> str:
    """State the error, or that there is none to state."""
    last_iteration = metrics.first_iteration + metrics.iteration_count - 1
    tensors = format_count(metrics.tensor_count, "parameter tensor")
    scope = f"Iterations {metrics.first_iteration}-{last_iteration}, {tensors}"
    if metrics.process_count > 1:
        scope += f", mean of {metrics.process_count} processes"
    if metrics.overall is None:
        return f"{scope}: no truncation found"
    cosine = format_number(metrics.overall.cosine, ".3f")
    return f"{scope}: error {format_error(metrics.overall.error)}, cosine {cosine}"


def format_advice(metrics: Metrics) -> list[str]:
    """Return what to do next, and whatever limits the figures."""
    tolerance, sentences = format_percent(metrics.tolerance), []
    if metrics.overall and metrics.has_inner_truncation:
        sentences.append("Every length here also removes the truncations within an iteration.")
    if metrics.overall is None:
        sentences.append(
            "If your loop has one, record at least three chunks or rollouts, or name its cut with "
            "--truncation FILE:LINE."
        )
    elif metrics.needed_length is not None:
        sentences.append(
            f"An uncut gradient through {format_count(metrics.needed_length, 'iteration')} keeps "
            f"every parameter within {tolerance}."
        )
    elif metrics.lengths:
        longest = metrics.lengths[-1]
        sentences.append(
            f"Through {format_count(longest.length, 'iteration')}, "
            f"{_shorten_name(longest.worst_parameter)} is still "
            f"{format_error(longest.worst_error)} off; record more iterations to find a length "
            f"within {tolerance}."
        )
    if metrics.unfollowed:
        locations = (
            f"{format_locations([each])} ({each.operation})" for each in metrics.unfollowed
        )
        sentences.append(
            f"Not followed, and left out if it returns to a loss: {format_list(locations, 2)}."
        )
    if metrics.skipped_count:
        sentences.append(
            f"Left out: {format_count(metrics.skipped_count, 'iteration')} that GradScaler skipped."
        )
    return sentences


def format_locations(locations: Iterable[SourceLocation]) -> str:
    """Format locations compactly, as in `model.py:631, 638`."""
    by_file = groupby(locations, lambda location: PurePath(location.path).name)
    return "; ".join(
        f"{name}:{', '.join(dict.fromkeys(str(each.line) for each in group))}"
        for name, group in by_file
    )


def format_cut_kind(cut: Cut) -> str:
    """Name the kind of a cut."""
    return "truncation" if cut.is_truncation else "other (left in place)"


def build_cut_table(cuts: Sequence[Cut]) -> Table:
    """Tabulate each cut's location, operations, kind and error."""
    rows = [
        [
            _shorten_name(format_locations(cut.locations)),
            " + ".join(dict.fromkeys(location.operation for location in cut.locations)),
            format_cut_kind(cut),
            format_error(cut.error),
        ]
        for cut in cuts
    ]
    return Table(["cut", "by", "kind", "error"], rows)


def build_divergence_table(title: str, divergences: Mapping[str, Divergence]) -> Table:
    """Tabulate the error and the cosine of each module or parameter."""
    rows = [
        [name, format_error(each.error), format_number(each.cosine, ".3f")]
        for name, each in divergences.items()
    ]
    return Table([title, "error", "cosine"], rows)


def build_length_table(metrics: Metrics) -> Table:
    """Tabulate the error for each number of iterations that the gradient could go through."""
    return Table(
        ["iterations per gradient", *(str(each.length) for each in metrics.lengths)],
        [
            ["error", *(format_error(each.error) for each in metrics.lengths)],
            ["worst parameter", *(format_error(each.worst_error) for each in metrics.lengths)],
        ],
    )


def format_summary(metrics: Metrics) -> str:
    """Return one screen of text. The page has the rows that do not fit."""
    blocks = [format_headline(metrics)]
    if metrics.cuts:
        hidden_count = len(metrics.cuts) - _MAX_CUT_ROWS
        table = str(build_cut_table(metrics.cuts[:_MAX_CUT_ROWS]))
        blocks.append(table + f"\n... and {hidden_count} more" * (hidden_count > 0))
    if metrics.modules:
        worst = sorted(metrics.modules.items(), key=lambda item: -(item[1].error or 0))
        shown = {_shorten_name(name): each for name, each in worst[:_MAX_MODULE_ROWS]}
        title = "module" if len(shown) == len(worst) else f"module (worst of {len(worst)})"
        blocks.append(str(build_divergence_table(title, shown)))
    if metrics.lengths:
        blocks.append(str(build_length_table(metrics)))
    advice = escape_unprintable(" ".join(format_advice(metrics)))
    return "\n\n".join([*blocks, fill(advice, _WIDTH)]).rstrip()


def _shorten_name(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else f"...{name[3 - _MAX_NAME_LENGTH :]}"

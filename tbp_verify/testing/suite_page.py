"""The report page of a test suite: the sizes and the gradient errors of each test."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple
from functools import partial

from matplotlib.axes import Axes

from tbp_verify.comparison.messages import format_cosine
from tbp_verify.core.arrays import FLOAT64_EPSILON
from tbp_verify.core.formatting import format_count, format_list, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import (
    Block,
    Code,
    Column,
    Document,
    Figure,
    InteractiveTable,
    Lines,
    Paragraph,
    Section,
    Strong,
    Table,
)
from tbp_verify.testing.suite_results import AssertionSummary, FiveNumberSummary, SuiteResults

_TITLE = "Gradients in a test suite"
_MAX_PLOTTED_ROWS = 24
_MAX_LISTED_BLOCKS = 5


def build_document(suite: SuiteResults) -> Document:
    """Return the report page."""
    if not suite.claims:
        headline = "No test called assert_aligned or assert_gradient."
        return Document(_TITLE, headline, list(_build_warnings(suite)), [])
    summaries = suite.sort_by_severity()
    details = [
        *_build_details(number, summary, suite) for number, summary in enumerate(summaries, 1)
    ]
    sections = [
        Section("Spread", [_plot_distributions(summaries[:_MAX_PLOTTED_ROWS])]),
        Section("Each test", details),
    ]
    lead: list[Block] = [*_build_warnings(suite), _DEFINITIONS, _build_overview(summaries, suite)]
    return Document(_TITLE, _format_headline(suite), lead, sections)


def _format_headline(suite: SuiteResults) -> str:
    tests, failure_count = format_count(len(suite.outcomes), "test"), len(suite.failed_tests)
    result = f"{format_count(failure_count, 'test')} failed" if failure_count else "no test failed"
    return f"{tests} made {format_count(suite.call_count, 'assertion')} on gradients, and {result}."


def _build_warnings(suite: SuiteResults) -> Iterator[Paragraph]:
    if not suite.finished:
        yield Paragraph(Strong("The run stopped early,"), " so some tests are missing here.")
    if suite.other_failures:
        yield Paragraph(
            f"{format_count(suite.other_failures, 'other test')} failed without a call of either "
            "assertion; see pytest's output."
        )
    if suite.tolerated_failure_count:
        yield Paragraph(
            f"{format_count(suite.tolerated_failure_count, 'call')} failed without failing a test, "
            "as when a test plants a fault on purpose."
        )
    if suite.inconclusive_count:
        yield Paragraph(
            f"{format_count(suite.inconclusive_count, 'call')} could show nothing, as on a zero "
            "gradient. Such inconclusive calls are in no size or figure."
        )


_DEFINITIONS = Paragraph(
    "An error is ‖gradient − reference‖ / ‖reference‖; for a block that assert_gradient finds "
    "right, it is the most that the error can be. Hypothesis seeks out edge cases and repeats "
    "failures as it shrinks them, so a spread shows what was tried, not how often it happens."
)


def _format_error(value: float) -> str:
    """Format an error as a percentage, even at rounding level, where `format_percent` gives 0%."""
    return format_percent(value) if value >= 1e-12 else f"{100 * value:.2g}%"


def _format_sizes(summary: AssertionSummary) -> str:
    ranges = (
        f"{name} {values[0]:,}"
        + (f" to {values[-1]:,} ({len(values):,} values)" if len(values) > 1 else "")
        for name, values in summary.sizes.items()
    )
    return ", ".join(ranges) or "none"


def _build_overview(summaries: Sequence[AssertionSummary], suite: SuiteResults) -> InteractiveTable:
    columns = [
        Column("No.", range(1, len(summaries) + 1)),
        Column("Outcome", [suite.outcomes[summary.test] for summary in summaries]),
        Column("Test", [summary.test.partition("::")[2] or summary.test for summary in summaries]),
        Column("Compares", [summary.subject for summary in summaries]),
        Column("Calls", [summary.call_count for summary in summaries]),
        Column("Worst block", [next(iter(summary.blocks), None) for summary in summaries]),
        Column(
            "Its error", [s.block_error and s.block_error.most for s in summaries], _format_error
        ),
        Column("Lowest cosine", [s.cosine and s.cosine.least for s in summaries], format_cosine),
        Column("In full", [summary.test for summary in summaries], is_detail=True),
        Column("Sizes covered", [_format_sizes(summary) for summary in summaries], is_detail=True),
    ]
    caption = "A row for each comparison that a test makes: failures first, then large errors."
    return InteractiveTable("tests", caption, columns)


def _plot_distributions(summaries: Sequence[AssertionSummary]) -> Figure:
    errors = [summary.block_error for summary in summaries]
    cosines = [summary.cosine for summary in summaries]

    def draw_panels(panels: Sequence[Axes]) -> None:
        _draw_box_plots(panels[0], errors, partial(max, FLOAT64_EPSILON / 2))
        panels[0].set(title="Error of the worst block", xlabel="relative error")
        if any(errors):
            panels[0].set_xscale("log")
        plots.set_percent_format(panels[0].xaxis)
        _draw_box_plots(panels[1], cosines, float)
        panels[1].set(title="Cosine with the reference", xlabel="cosine", xlim=(-1.05, 1.05))
        panels[1].set_visible(any(cosines))

    caption = (
        f"The first {format_count(len(summaries), 'row')} of the table. A thin line spans all the "
        "calls, a thick one the middle half, and the dot is the median. An error of 0 is drawn at "
        "1e-14%."
    )
    csv_rows = [
        {"row": index + 1, "test": summaries[index].test, "measure": metric} | vars(distribution)
        for metric, distributions in (("error of the worst block", errors), ("cosine", cosines))
        for index, distribution in enumerate(distributions)
        if distribution
    ]
    height = 1.2 + 0.17 * len(summaries)
    return plots.render_figure(
        "spread", caption, draw_panels, columns=2, height=height, csv_rows=csv_rows
    )


def _draw_box_plots(
    axes: Axes,
    distributions: Sequence[FiveNumberSummary | None],
    transform: Callable[[float], float],
) -> None:
    rows = range(1, len(distributions) + 1)
    for row, distribution in zip(rows, distributions, strict=True):
        if distribution:
            minimum, lower, median, upper, maximum = map(transform, astuple(distribution))
            axes.hlines(
                [row, row], [minimum, lower], [maximum, upper], plots.RULE_COLOR, linewidths=[1, 4]
            )
            axes.plot(median, row, "o", color=plots.FULL_COLOR)
    axes.set(yticks=rows, ylim=(len(distributions) + 0.6, 0.4), ylabel="row of the table")


def _build_details(number: int, summary: AssertionSummary, suite: SuiteResults) -> Iterator[Block]:
    counts = {status: getattr(summary, status) for status in ("passed", "failed", "inconclusive")}
    yield Paragraph(
        Strong(f"{number}. {summary.test}"),
        f" {suite.outcomes[summary.test]}. It made {format_count(summary.call_count, 'call')} of ",
        Code(summary.assertion),
        " on ",
        Code(summary.subject),
        f": {format_list(f'{count:,} {status}' for status, count in counts.items() if count)}. "
        f"Sizes covered: {_format_sizes(summary)}.",
    )
    metrics = [("Error", summary.error, _format_error), ("Cosine", summary.cosine, format_cosine)]
    metrics += [
        (f"Error in {name}", distribution, _format_error)
        for name, distribution in list(summary.blocks.items())[:_MAX_LISTED_BLOCKS]
    ]
    if rows := [
        [name, *map(format_value, astuple(distribution))]
        for name, distribution, format_value in metrics
        if distribution
    ]:
        yield Table(
            ["Measure", "Least", "Lower quartile", "Median", "Upper quartile", "Most"], rows
        )
    for title, example in (
        ("The worst example", summary.worst),
        ("The example with the lowest cosine", summary.least_aligned),
        ("The last failure, which under Hypothesis is the shrunk one", summary.last_failure),
        ("The last inconclusive call", summary.last_inconclusive),
    ):
        if example:
            sizes = ", ".join(f"{name} {size:,}" for name, size in example.sizes.items())
            yield Paragraph(f"{title} ({sizes}):")
            yield Lines(*example.message.splitlines())

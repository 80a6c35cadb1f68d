"""The page on a recording."""

from collections.abc import Sequence
from dataclasses import asdict

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tbp_verify.backends.source_locations import SourceLocation
from tbp_verify.recording import summary
from tbp_verify.recording.metrics import Metrics
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import (
    Block,
    Code,
    Document,
    Figure,
    Lines,
    Paragraph,
    Section,
    Strong,
)


def build_page(metrics: Metrics, script_name: str | None) -> Document:
    """Build the page for the latest window, with the error of all windows if there are several."""
    lead: list[Block] = [Paragraph(sentence) for sentence in summary.format_advice(metrics)]
    if metrics.cuts:
        lead.append(summary.build_cut_table(metrics.cuts))
    if len(metrics.history) > 1:
        lead.append(_plot_history(metrics))
    if metrics.lengths:
        lead += [_plot_lengths(metrics), summary.build_length_table(metrics)]
    sections = [_build_cut_section(metrics)] if metrics.cuts or metrics.unfollowed else []
    if metrics.blocks:
        sections.append(
            Section("Modules", [summary.build_divergence_table("module", metrics.modules)])
        )
        sections.append(
            Section("Parameters", [summary.build_divergence_table("parameter", metrics.blocks)])
        )
    opening = [Paragraph("Recorded from ", Code(script_name), ".")] if script_name else []
    headline = f"{summary.format_headline(metrics)}."
    return Document(
        "What each cut costs", headline, lead, [*sections, _build_method_section()], opening
    )


def _build_cut_section(metrics: Metrics) -> Section:
    blocks: list[Block] = []
    for cut in metrics.cuts:
        title = f"{summary.format_cut_kind(cut).capitalize()}: {summary.format_error(cut.error)}"
        blocks += [Paragraph(Strong(title)), _list_source_lines(cut.locations)]
    if metrics.unfollowed:
        explanation = (
            " A value that depends on the weights leaves autograd here. If it returns to a loss, "
            "that path is in no figure."
        )
        blocks += [
            Paragraph(Strong("Not followed."), explanation),
            _list_source_lines(metrics.unfollowed),
        ]
    return Section("Source lines", blocks)


def _list_source_lines(locations: Sequence[SourceLocation]) -> Lines:
    return Lines(*(line for each in locations for line in (str(each), f"    {each.source}")))


def _plot_lengths(metrics: Metrics) -> Figure:
    lengths = [each.length for each in metrics.lengths]

    def draw_curves(panels: Sequence[Axes]) -> None:
        (axes,) = panels
        errors = [each.error for each in metrics.lengths]
        worst_errors = [each.worst_error for each in metrics.lengths]
        axes.plot(lengths, errors, "o-", color=plots.CHUNK_COLOR, label="all parameters")
        axes.plot(lengths, worst_errors, "s-.", color=plots.CHUNK_COLOR, label="worst parameter")
        axes.axhline(metrics.tolerance, color=plots.GUIDE_COLOR, ls="--", lw=1, label="tolerance")
        axes.set(title="Error by length", xlabel="iterations per gradient", ylim=(0, None))
        plots.set_log_x(axes, lengths)
        plots.set_percent_format(axes.yaxis)
        axes.legend()

    caption = "The error if the truncations stayed only once in this many iterations."
    return plots.render_figure(
        "lengths", caption, draw_curves, csv_rows=[asdict(each) for each in metrics.lengths]
    )


def _plot_history(metrics: Metrics) -> Figure:
    def draw_history(panels: Sequence[Axes]) -> None:
        (axes,) = panels
        errors = plots.to_float_array([point.error for point in metrics.history])
        axes.plot(
            [point.first_iteration for point in metrics.history],
            errors,
            "o-",
            color=plots.CHUNK_COLOR,
        )
        axes.set(title="Error over training", xlabel="first recorded iteration", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        plots.set_percent_format(axes.yaxis)

    caption = "Each point is one recording. The rest of this page is about the last."
    return plots.render_figure(
        "history", caption, draw_history, csv_rows=[asdict(each) for each in metrics.history]
    )


def _build_method_section() -> Section:
    definitions = {
        "Error.": "The distance of the script's gradient from the full gradient, over the full "
        "gradient's norm. It does not predict the final loss.",
        "The script's gradient": "is the sum of what its backward calls produced, before clipping. "
        "An iteration ends with each such call.",
        "The full gradient": "is the same sum with every truncation opened, back to the first "
        "recorded iteration. Weight updates count as constants.",
        "A truncation": "interrupts a recurrence: the parameters that computed its value are "
        "applied to it again, or it reaches the same line again. "
        "Its error is that of the gradient if it were the only truncation.",
        "Other cuts,": "such as bootstrap targets and surrogate gradients, stay closed in both "
        "gradients. The error of one is that of the script's gradient against the gradient with "
        "that cut alone opened.",
    }
    return Section(
        "Method", [Paragraph(Strong(term), f" {text}") for term, text in definitions.items()]
    )

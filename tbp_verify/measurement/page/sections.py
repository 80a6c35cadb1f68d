"""The sections and the plot of the report page. Only this module imports matplotlib."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes

from tbp_verify.core.formatting import format_count, format_list
from tbp_verify.io.sources import FileSource, WatchSource
from tbp_verify.measurement.page import summary, tables
from tbp_verify.measurement.results import MeasurementResults
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import (
    Bullets,
    Code,
    Document,
    Figure,
    Paragraph,
    Section,
    Strong,
)

_MIN_PLOTTED_ERROR = 1e-3  # relative to the tolerance; less would compress the relevant range


def build_document(results: MeasurementResults) -> Document:
    """Return the report page."""
    definitions = Paragraph(
        "The error is the distance between the truncated and the full gradient, as a share of the "
        "full gradient's length. The cosine is 1 when the two point the same way."
    )
    return Document(
        "What truncation costs",
        summary.format_headline(results),
        [definitions, *summary.build_summary(results), plot_length_curves(results)],
        [
            _build_length_section(results),
            _build_part_section(results),
            Section("Other rules", [tables.build_rule_table(results)]),
            _build_scope_section(results),
        ],
    )


def plot_length_curves(results: MeasurementResults) -> Figure:
    """Plot the error and the cosine of each truncation scheme against the length."""
    caption = "The truncated gradient against the full one. Negligible errors are not drawn."
    draw = partial(_draw_length_curves, results)
    return plots.render_figure("lengths", caption, draw, columns=2, height=3)


def _draw_length_curves(results: MeasurementResults, panels: Sequence[Axes]) -> None:
    (error_axes, cosine_axes), curves = panels, results.curves
    for label, curve, style in (
        ("chunks as cut", curves.chunk, {"color": plots.CHUNK_COLOR}),
        ("chunks on average", curves.shifted, {"color": plots.CHUNK_COLOR, "ls": ":", "ms": 0}),
        (tables.get_window_label(results), curves.window, {"color": plots.WINDOW_COLOR}),
    ):
        points = [point for point in curve if point.is_converged]
        lengths, line_style = [p.length for p in points], style | {"marker": "o", "label": label}
        plots.plot_line(error_axes, lengths, [p.error for p in points], **line_style)
        plots.plot_line(cosine_axes, lengths, [p.cosine for p in points], **line_style)
    plots.plot_line(
        error_axes,
        [point.length for point in curves.chunk],
        [point.worst_error for point in curves.chunk],
        ls="-.",
        color=plots.CHUNK_COLOR,
        label="chunks as cut, worst part",
    )
    plots.plot_horizontal_line(
        error_axes, results.tolerance, color=plots.GUIDE_COLOR, ls="--", lw=1, label="tolerance"
    )
    plots.set_log_y(error_axes)
    bottom = max(error_axes.get_ylim()[0], results.tolerance * _MIN_PLOTTED_ERROR)
    error_axes.set_ylim(bottom=bottom)
    plots.set_percent_format(error_axes.yaxis)
    error_axes.yaxis.set_minor_formatter("")
    error_axes.legend()
    ticks = [2**exponent for exponent in range(results.data.steps.bit_length())]
    for axes, title in zip(panels, ("Error", "Cosine"), strict=True):
        plots.set_log_x(axes, ticks[:: 1 + len(ticks) // 10])
        axes.set(title=title, xlabel="length in steps")


def _build_length_section(results: MeasurementResults) -> Section:
    every = results.data.every
    window = (
        " every loss sends its error back exactly this many steps, its own included. This shows "
        "how far the gradient reaches."
        if every == 1
        else f" the losses of each {every} steps are backpropagated through this many steps."
    )
    definitions = Bullets(
        Paragraph(Strong(f"{tables.get_window_label(results).capitalize()}:"), window),
        Paragraph(
            Strong("Chunks as cut:"),
            " the state is detached after each chunk of this length, as in most training loops.",
        ),
        Paragraph(
            Strong("Chunks on average:"),
            " the mean gradient over all the places where those cuts could fall. A length is "
            "recommended only if it meets the tolerance both as cut and on average.",
        ),
        Paragraph(
            Strong("Worst part:"),
            " the largest error of any parameter or part under the chunks as cut. A recommended "
            "length meets the tolerance in each of them.",
        ),
    )
    bias = Paragraph(
        "The bias is the error of the chunks as cut, estimated for the mean over all your data and "
        "not just these batches."
    )
    bias_note = [bias] if results.data.batches > 1 else []
    return Section(
        "The error at each length", [definitions, *bias_note, tables.build_length_table(results)]
    )


def _build_part_section(results: MeasurementResults) -> Section:
    definitions = Paragraph(
        f"These are for chunks of {summary.format_steps(results.asked.length)}. A part's share is "
        "of the full gradient's squared length. A part with a small share hardly moves the "
        "headline, but an optimizer that scales each weight, such as Adam, feels its error in full."
    )
    return Section("The error in each part", [definitions, tables.build_part_table(results)])


def _build_scope_section(results: MeasurementResults) -> Section:
    network, source = results.network, results.source
    spans = [
        "The figures are for the mean gradient of the batches, over "
        f"{format_count(network.parameters, 'parameter')}. A chunk's end detaches every state: "
        f"{summary.format_state_names(results)}. "
    ]
    if network.depth and network.hidden and network.inputs:
        spans.append(
            f"The {network.cell} has {format_count(network.depth, 'layer')} of "
            f"{format_count(network.hidden, 'unit')} on {format_count(network.inputs, 'input')}, "
            "and was run again in float64. The layers around it are not counted. "
        )
    if network.frozen:
        spans.append(f"Frozen and left out: {format_list(network.frozen)}. ")
    if isinstance(source, WatchSource):
        spans.append(f"Those values differ from the module's by {source.drift:.1e} of their size.")
    if isinstance(source, FileSource):
        spans += ["Its weights are ", Code(source.layer or "the top level"), " in "]
        spans += [Code(source.weights), ", run from a zero state and without dropout on "]
        spans += [Code(source.data), "."]
    validity = Paragraph(
        "The figures hold at these weights and on this data. They change as a model trains, and a "
        "model trained on short chunks may never have learned what longer ones would teach."
    )
    return Section("What was measured", [Paragraph(*spans), validity])

"""The section on claim 5: time and peak memory."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from tbp_verify.audit.page.claim import Claim, describe_verdict, format_finding
from tbp_verify.audit.page.text import format_percent_range, join_sentences, make_paragraph
from tbp_verify.audit.resource_usage import MAX_COST_RATIO, NetworkCosts, ResourceUsage
from tbp_verify.core.formatting import format_count, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Figure, Table


def _format_size(size: NetworkCosts) -> str:
    return f"{size.hidden} units, batch {size.batch}"


def _describe_settings(results: ResourceUsage, names: Sequence[str]) -> str:
    clauses = []
    for resource in ("memory", "time"):
        sizes = [size for size in results.sizes if size.format_setting(resource) in names]
        if sizes == results.sizes:
            clauses.append(f"for {resource}")
        else:
            clauses += [
                f"for {resource} on {format_count(size.batch, 'sequence')} with {size.hidden} units"
                for size in sizes
            ]
    return ", and ".join(clauses)


def _build_figure(results: ResourceUsage) -> Figure:
    lengths = results.lengths

    def draw_panels(panels: Sequence[Axes]) -> None:
        for size, time_axes, memory_axes in zip(
            results.sizes, panels[::2], panels[1::2], strict=True
        ):
            for label, cost, color, linestyle in (
                ("full, in NumPy", size.bptt, plots.FULL_COLOR, "-"),
                ("tbp by traces, in NumPy", size.traces, plots.RULE_COLOR, "-"),
                ("tbp backward, compiled", size.sweep, plots.RULE_COLOR, "--"),
            ):
                style = {"color": color, "ls": linestyle, "marker": "o", "label": label}
                plots.plot_line(time_axes, lengths, np.multiply(cost.seconds_a_step, 1e6), **style)
                plots.plot_line(memory_axes, lengths, np.multiply(cost.bytes, 1e-6), **style)
            size_label = _format_size(size)
            time_axes.set(title=f"Time: {size_label}", ylabel="microseconds a step")
            time_axes.set_ylim(0, 1.7 * time_axes.get_ylim()[1])
            memory_axes.set(title=f"Memory: {size_label}", ylabel="peak, in MB", yscale="log")
            memory_axes.set_ylim(top=10 * memory_axes.get_ylim()[1])
        for axes in panels:
            plots.set_log_x(axes, lengths)
            axes.set_xlabel("steps in the sequence")
            axes.legend(loc="upper left", borderaxespad=0)

    caption = "The cost of one gradient on one thread, with the forward pass and without the data."
    return plots.render_figure("cost", caption, draw_panels, rows=len(results.sizes), columns=2)


def build_claim(results: ResourceUsage) -> Claim:
    """Build claim 5."""
    rows = [
        [
            _format_size(size),
            format_finding(results.verdict, size.format_setting("memory")),
            format_percent(size.memory_ratio),
            format_finding(results.verdict, size.format_setting("time")),
            f"{size.time_ratio:.2f} times",
        ]
        for size in results.sizes
    ]
    header = ["Network", "The claim, for memory", "Traces' memory, against full"]
    header += ["The claim, for time", "Traces' time, against full"]
    memory_ratios = format_percent_range(size.memory_ratio for size in results.sizes)
    time_ratios = " to ".join(f"{size.time_ratio:.2f}" for size in results.sizes)
    return Claim(
        title="The scheme is cheap",
        verdict=results.verdict,
        summary=join_sentences(
            describe_verdict(results.verdict, partial(_describe_settings, results)),
            f"Computed the note's way, `tbp` takes {memory_ratios} of the memory of `full` on "
            f"{results.lengths[-1]:,} steps, and {time_ratios} times as long.",
        ),
        statement="The first note says that the truncation makes the updates very efficient. It "
        "computes `tbp` forward in time and stores no history. In its place it keeps three traces: "
        "running derivatives of the cell state, each the size of a weight matrix.",
        criterion="We compare the traces with backpropagation through time, both written in plain "
        f"NumPy. Their memory may grow at most {MAX_COST_RATIO}-fold from the shortest sequence to "
        "the longest, and must end below that of `full`. Their time may be at most "
        f"{MAX_COST_RATIO} times that of `full`, in the median over the lengths.",
        evidence=[
            Table(header, rows),
            _build_figure(results),
            make_paragraph(
                "Both methods do work in proportion to the weights at each step. The traces do "
                "theirs entry by entry for each sequence of a batch, where backpropagation uses "
                "matrix products. The dashed line, which is not judged, is this package's compiled "
                "engine. Unlike the rest of the page, these figures and this verdict depend on the "
                "machine and its load."
            ),
        ],
    )

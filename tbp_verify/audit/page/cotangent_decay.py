"""The section on claim 4: whether a cotangent vanishes along the cell state."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from tbp_verify.audit import cotangent_decay as decay
from tbp_verify.audit.cotangent_decay import MAX_NORM_FACTOR, CotangentDecay, CotangentNorms
from tbp_verify.audit.page.claim import Claim, describe_verdict, format_finding
from tbp_verify.audit.page.figures import plot_reference_line, plot_spreads
from tbp_verify.audit.page.text import make_paragraph
from tbp_verify.core.formatting import format_list, format_number, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Figure, Table


def _build_figure(results: CotangentDecay, case_count: int) -> Figure:
    series_by_panel: dict[str, dict[str, CotangentNorms]] = {
        "LSTM under tbp": {f"bias {lstm.name}": lstm.tbp for lstm in results.lstm},
        "LSTM under full": {f"bias {lstm.name}": lstm.full for lstm in results.lstm},
        "Plain RNN under full": {f"gain {rnn.gain:g}": rnn.full for rnn in results.rnn},
    }

    def draw_panels(panels: Sequence[Axes]) -> None:
        for axes, (title, series) in zip(panels, series_by_panel.items(), strict=True):
            for label, color in zip(series, plots.make_color_ramp(len(series)), strict=True):
                plot_spreads(axes, results.lags, series[label].by_lag, color=color, label=label)
            plot_reference_line(axes, 1 / MAX_NORM_FACTOR, f"1/{MAX_NORM_FACTOR}")
            axes.set(title=title, xlabel="steps back", ylabel="size of the error signal")
            axes.set(yscale="log", ylim=(1e-8, 1e8), yticks=[1e-8, 1e-4, 1, 1e4])
            axes.legend(loc="upper left", ncols=2, borderaxespad=0, columnspacing=1)

    caption = (
        "An error signal of size 1 is put on the last state and sent back. Lines are the medians "
        f"of {case_count} random cases, with the quartiles shaded. The bias is the forget gate's."
    )
    return plots.render_figure("carry", caption, draw_panels, columns=3, height=3.1)


def _format_final_norm(norms: CotangentNorms) -> str:
    final = norms.by_lag[-1]
    overflow_note = f" ({final.undefined} overflowed)" if final.undefined else ""
    return format_number(final.median, ".2g") + overflow_note


def _build_table(results: CotangentDecay, case_count: int) -> Table:
    def format_full_cells(norms: decay.FullCotangentNorms) -> list[str]:
        return [_format_final_norm(norms), f"{norms.exploded} of {case_count}"]

    rows = [
        [
            f"LSTM, forget bias {lstm.name}",
            format_finding(results.verdict, lstm.name),
            _format_final_norm(lstm.tbp),
            format_number(lstm.openness.median, ".2f"),
            format_percent(lstm.lasting_units),
            *format_full_cells(lstm.full),
        ]
        for lstm in results.lstm
    ]
    for rnn in results.rnn:
        rows.append([f"RNN, gain {rnn.gain:g}", *["–"] * 4, *format_full_cells(rnn.full)])
    header = ["Network", "The claim", "Size left under tbp", "Mean forget gate"]
    header += ["Units where it lasts", "Size left under full", "Exploded under full"]
    return Table(header, rows)


def _describe_settings(biases: Sequence[str]) -> str:
    return f"when the forget gate's bias is {format_list(biases, conjunction='or')}"


def build_claim(results: CotangentDecay, case_count: int) -> Claim:
    """Build claim 4 from results with `case_count` random cases per setting."""
    max_lag, lowest, highest = results.lags[-1], results.lstm[0], results.lstm[-1]
    explanation = make_paragraph(
        "Along the cell state, each step multiplies a unit's signal by its forget gate. So "
        f"1/{MAX_NORM_FACTOR} of it lasts for {max_lag} steps only if the gate's geometric mean is "
        f"at least {decay.MIN_FORGET_GATE:.3f}. The note also says that the signal cannot explode. "
        "Under `tbp` that needs no test, since a product of gates cannot pass 1. The full "
        "gradient has paths through the gates as well, and the last column counts the "
        f"cases in which they made the signal more than {MAX_NORM_FACTOR} times as large."
    )
    return Claim(
        title="The error signal does not vanish along the cell state",
        verdict=results.verdict,
        summary=f"{describe_verdict(results.verdict, _describe_settings)} Sent back {max_lag} "
        f"steps, a signal of size 1 arrives with size {_format_final_norm(highest.tbp)} at a bias "
        f"of {highest.name}, and with size {_format_final_norm(lowest.tbp)} at a bias of "
        f"{lowest.name}.",
        statement="The first note says that an error signal inside a cell keeps its size however "
        "far back it goes. The second says that the LSTM largely cures the plain RNN's vanishing "
        "gradient.",
        criterion=f"We send an error signal back {max_lag} steps under `tbp`, in random networks "
        f"with several biases of the forget gate. In the median, at least 1/{MAX_NORM_FACTOR} of "
        "it must arrive.",
        evidence=[
            _build_table(results, case_count),
            explanation,
            _build_figure(results, case_count),
        ],
    )

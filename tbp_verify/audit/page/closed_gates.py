"""The section on claim 3: whether closed gates make the truncation error small."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes

from tbp_verify.audit.closed_gates import BIAS_SHIFTS, GATES, ClosedGates
from tbp_verify.audit.page.claim import Claim, describe_verdict, format_finding
from tbp_verify.audit.page.figures import plot_spreads, plot_tolerance
from tbp_verify.audit.page.text import RANDOM_CASE_SIZE, format_percent_range, make_paragraph
from tbp_verify.audit.verdicts import TOLERANCE, Spread
from tbp_verify.comparison.messages import describe_excluded_cases
from tbp_verify.core.formatting import format_list, format_number, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Figure, Table


def _describe_settings(results: ClosedGates, names: Sequence[str]) -> str:
    clauses = []
    if gates := [name for name in names if name in results.sweeps]:
        errors = format_percent_range(results.sweeps[gate][0].error.median for gate in gates)
        clauses.append(
            f"in random networks whose {format_list(gates, conjunction='or')} gate is forced shut "
            f"at every step (gradient error {errors})"
        )
    if tasks := [name for name in names if name in results.trained]:
        errors = format_percent_range(results.trained[task].error.median for task in tasks)
        scope = "every task" if len(tasks) == len(results.trained) else format_list(tasks)
        clauses.append(f"in the networks that `tbp` trained on {scope} (gradient error {errors})")
    return ", and ".join(clauses)


def _build_figure(results: ClosedGates, case_count: int) -> Figure:
    def draw_panels(panels: Sequence[Axes]) -> None:
        error_axes, norm_axes = panels
        for (gate, points), linestyle in zip(results.sweeps.items(), ("-", "-", "--"), strict=True):
            style = {"ls": linestyle, "label": f"{gate} gate"}
            means = plots.to_float_array([point.openness.median for point in points])
            plots.plot_quartiles(error_axes, means, points, "error", **style)
            plot_spreads(norm_axes, means, [point.norm for point in points], marker="o", **style)
        plot_tolerance(error_axes)
        error_axes.set(title="What tbp loses", ylabel="gradient error", ylim=(0, None))
        plots.set_percent_format(error_axes.yaxis)
        norm_axes.set(title="What there is to lose", ylabel="norm of the full gradient")
        plots.set_log_y(norm_axes)
        for axes in panels:
            axes.set_xlabel("the gate's mean (0 is shut, 1 is open)")
            axes.legend()

    caption = (
        f"One gate at a time is moved by its bias, in {case_count} random cases of "
        f"{RANDOM_CASE_SIZE}. The other gates stay about half open. Lines are medians, with the "
        "quartiles shaded."
    ) + describe_excluded_cases([*points for points in results.sweeps.values()])
    return plots.render_figure("gates", caption, draw_panels, columns=2)


def _format_activation(mean: Spread | None, peak: Spread | None) -> str:
    """Format a gate's median activations. They are None if every training run diverged."""
    mean_median, peak_median = (spread.median if spread else None for spread in (mean, peak))
    return f"{format_number(mean_median, '.3f')} ({format_number(peak_median, '.2f')})"


def _build_table(results: ClosedGates) -> Table:
    rows = []
    for gate, (closed, *_) in results.sweeps.items():
        activation = _format_activation(closed.openness, closed.widest)
        cells = [format_finding(results.verdict, gate), format_percent(closed.error.median)]
        cells += [activation if column == gate else "–" for column in GATES]
        rows.append([f"random, {gate} gate shut", *cells])
    for name, trained in results.trained.items():
        means, peaks = trained.openness, trained.widest
        cells = [format_finding(results.verdict, name), format_percent(trained.error.median)]
        cells += [_format_activation(means.get(gate), peaks.get(gate)) for gate in GATES]
        rows.append([f"trained on {name}", *cells])
    gate_columns = (f"{gate.capitalize()} gate: mean (peak)" for gate in GATES)
    return Table(["Network", "The claim", "Gradient error", *gate_columns], rows)


def build_claim(results: ClosedGates, case_count: int) -> Claim:
    """Build claim 3 from results with `case_count` random cases per bias shift."""
    return Claim(
        title="Closed gates leave the truncation little to drop",
        verdict=results.verdict,
        summary=describe_verdict(results.verdict, partial(_describe_settings, results)),
        statement="The first note explains why the truncation works: an error signal that leaves a "
        "cell must pass several gates, and any closed gate stops it, so cutting those paths loses "
        "little.",
        criterion="The median gradient error of `tbp` must be at most "
        f"{format_percent(TOLERANCE)}. We try random networks with one gate forced shut, by "
        f"lowering its bias by {abs(BIAS_SHIFTS[0])}, and the networks that `tbp` trained for "
        "claim 1, whose gates are as training left them.",
        evidence=[
            _build_table(results),
            make_paragraph(
                "A gate's peak is the widest that any unit opens it during a sequence. A gate with "
                "a low mean and a high peak is not shut: it opens at a few steps, and the paths "
                "through those steps stay alive."
            ),
            _build_figure(results, case_count),
            make_paragraph(
                "Every dropped path runs from `h(t−1)` through a gate to a later `h = o·c`, so a "
                "shut input or output gate weakens them all. It also shrinks the full gradient, "
                "and a network in that state can hardly learn. The forget gate is not on the path "
                "from `h(t−1)` through g to `h(t)`, so shutting it cannot close that path."
            ),
        ],
    )

"""Draw `rules.svg`: the paths of an LSTM that each rule keeps. Run it after changing a rule."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import tbp_verify as tv
from tbp_verify.core.rules import CellRule, Cut, Order, Rule, Snap1, Tbp, parse_rule

RULES = ("full", "tbp", "snap1", "order:2", "cut:c", "window:3", "chunk:3", "tbptt:2,4")
MODEL, STEPS = tv.MODELS["lstm"], 7
HEIGHTS = {"c": 1.0, "h": 0.0}
KEPT, LIMITED, CUT, INK = "#0072b2", "#e69f00", "#b8b8b8", "#222222"
STYLES = {KEPT: "-", LIMITED: "-", CUT: ":"}


def get_link_color(rule: Rule, link: str, step: int) -> str:
    """Return the color of the link through which `step` reads the previous step."""
    crossed = any(span.start < step < span.stop for span in rule.iter_spans(STEPS))
    if not crossed or (
        isinstance(rule, Cut | Tbp) and link in rule.get_affected_links(MODEL.links)
    ):
        return CUT
    return LIMITED if link in MODEL.edges and isinstance(rule, CellRule) else KEPT


def draw_arrow(
    axes: Axes, start: tuple[float, float], end: tuple[float, float], color: str
) -> None:
    head = "-" if color == CUT else "-|>"
    style = {"arrowstyle": head, "color": color, "ls": STYLES[color], "shrinkA": 4, "shrinkB": 4}
    axes.annotate("", end, start, arrowprops=style | {"lw": 1.3})


def draw_links(axes: Axes, rule: Rule) -> None:
    for t in range(STEPS):
        draw_arrow(axes, (t, HEIGHTS["h"]), (t, HEIGHTS["c"]), KEPT)
        axes.plot([t, t], [*HEIGHTS.values()], "o", color=INK, ms=5)
        axes.text(t, 1.3, str(t), ha="center", color=INK, size=8)
    for t in range(1, STEPS):
        # The carry and three gates feed c. The output gate feeds h.
        for link, target in (("c", "c"), ("forget.h", "c"), ("output.h", "h")):
            source = MODEL.links.states[link]
            draw_arrow(
                axes, (t, HEIGHTS[target]), (t - 1, HEIGHTS[source]), get_link_color(rule, link, t)
            )
    for state, height in HEIGHTS.items():
        axes.text(-0.4, height, state, ha="right", va="center", style="italic")


def draw_reach(axes: Axes, rule: Rule) -> None:
    """Draw a bar for each block of losses, over the steps that its cotangents reach."""
    row_ends: list[int] = []
    for span in rule.iter_spans(STEPS):
        row = next((n for n, end in enumerate(row_ends) if end <= span.start), len(row_ends))
        row_ends[row : row + 1] = [span.stop]
        height, losses = -0.45 - 0.27 * row, range(span.first, span.stop)
        axes.plot([span.start - 0.2, span.stop - 0.8], [height] * 2, color=KEPT, lw=6, alpha=0.25)
        axes.plot(losses, [height] * len(losses), "s", color=INK, ms=3.5)


def describe_rule(rule: Rule) -> str:
    if isinstance(rule, Snap1):
        return "edges pass only their diagonals"
    return f"a path crosses at most {rule.max_crossings} edges" if isinstance(rule, Order) else ""


def create_figure() -> Figure:
    figure = Figure(figsize=(8.6, 7.4), layout="constrained")
    panels = figure.subplots(4, 2, gridspec_kw={"wspace": 0.08})
    for axes, name in zip(panels.T.flat, RULES, strict=True):
        rule = parse_rule(name)
        draw_links(axes, rule)
        draw_reach(axes, rule)
        axes.set_title(name, loc="left", family="monospace", weight="bold", size=11)
        axes.set_title(describe_rule(rule), size=9)
        axes.set(xlim=(-0.7, STEPS - 0.5), ylim=(-1.3, 1.6))
        axes.set_axis_off()
    labels = {KEPT: "error passes", LIMITED: "passes in part", CUT: "cut"}
    handles = [Line2D([], [], color=c, ls=STYLES[c], label=text) for c, text in labels.items()]
    handles += [
        Line2D([], [], color=INK, marker="s", ms=3.5, ls="", label="a step's loss"),
        Line2D([], [], color=KEPT, lw=6, alpha=0.25, label="how far it reaches"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context({"svg.hashsalt": "rules"}):
        create_figure().savefig(Path(__file__).with_name("rules.svg"), metadata={"Date": None})

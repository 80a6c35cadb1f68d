"""A diagram of the links and steps at which a rule stops the gradient."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from tbp_verify.core import rules
from tbp_verify.core.formatting import format_list
from tbp_verify.core.rules import Links, Rule
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Figure

PASSES, PARTIAL, UNREACHED = "passes", "passes in part", "not reached"
CUT, RANDOM_CUT = "cut", "cut at random"
_STYLES: dict[str, dict[str, Any]] = {
    PASSES: {"color": plots.RULE_COLOR, "marker": "<"},
    PARTIAL: {"color": plots.RULE_COLOR, "marker": "<", "ls": "--", "markerfacecolor": "white"},
    RANDOM_CUT: {"color": plots.RULE_COLOR, "marker": "x", "ls": "--"},
    CUT: {"color": plots.DROPPED_COLOR, "marker": "x", "ls": ":", "markeredgewidth": 2},
    UNREACHED: {"color": plots.GUIDE_COLOR, "ls": ":"},
}
_MAX_STEPS, _MAX_ROWS = 7, 4
_CARRY_LABEL, _EDGE_LABEL = "each unit's own memory", "read by the gates"


def _get_diagram_length(rule: Rule) -> int:
    """Return a sequence length that shows the rule's pattern."""
    if isinstance(rule, rules.Tbptt):
        return (rule.reach // rule.stride + 1) * rule.stride + (rule.stride == 1)
    return max(2 * rule.length, 4) if isinstance(rule, rules.Chunk) else 5


def _get_link_status(rule: Rule, links: Links, link: str, step: int) -> str:
    """Return what happens to the cotangent that `step` sends back through `link`."""
    length = _get_diagram_length(rule)
    is_edge = link in (links.edges or ())
    match rule:
        case rules.Tbptt():
            start = list(rule.iter_spans(length))[-1].start
            return PASSES if step > start else CUT if step == start else UNREACHED
        case rules.LinkRule():
            is_cut = link in rule.get_affected_links(links) and not rule.get_factors(length)[step]
            return CUT if is_cut else PASSES
        case rules.Layerwise():
            return CUT if is_edge else PARTIAL
        case rules.CellRule():
            return PARTIAL if is_edge else PASSES
        case rules.Detach():
            return RANDOM_CUT if is_edge else PASSES
    return RANDOM_CUT if isinstance(rule, rules.RandomRule) else PARTIAL


def _group_links(rule: Rule, links: Links) -> dict[str, tuple[str, ...]]:
    """Group links of one kind that have equal statuses; return the statuses by group label."""
    mixing_label = f"through the weights {links.format_mixing_blocks()}"
    steps = range(1, _get_diagram_length(rule))
    groups = defaultdict(list)
    for link in links.states:
        statuses = tuple(_get_link_status(rule, links, link, step) for step in steps)
        is_edge = links.exposes_gates and link in (links.edges or ())
        kind = _EDGE_LABEL if is_edge else mixing_label if link in links.mixing else _CARRY_LABEL
        groups[kind, statuses].append(link)
    kinds = [kind for kind, _ in groups]
    rows = {}
    for kind, statuses in sorted(groups, key=lambda key: key[0] == _EDGE_LABEL):  # edges last
        names = groups[kind, statuses]
        states = format_list(dict.fromkeys(links.states[name] for name in names), 3)
        label = f"{states}, {kind}"
        if kind == _CARRY_LABEL and not links.exposes_gates:
            label = f"the state {states}"
        elif kind != _CARRY_LABEL and kinds.count(kind) > 1:
            label = format_list(names, 3)
        rows[label] = statuses
    return rows


def _select_steps(rows: Iterable[Sequence[str]], length: int) -> list[int]:
    """Select all steps of a short sequence, or else the ends and both sides of each cut."""
    if length <= _MAX_STEPS:
        return list(range(length))
    cuts = {step for row in rows for step, status in enumerate(row, 1) if status == CUT}
    return sorted({0, length - 2, length - 1, *cuts, *(step - 1 for step in cuts)})


def plot_rule_diagram(rule: Rule, links: Links) -> Figure:
    """Plot one row per group of links, with one marker between each pair of steps."""
    rows = dict(list(_group_links(rule, links).items())[:_MAX_ROWS])
    steps = _select_steps(rows.values(), _get_diagram_length(rule))
    positions = range(len(steps))

    def draw_panels(panels: Sequence[Axes]) -> None:
        (axes,) = panels
        for y, (label, statuses) in enumerate(rows.items()):
            axes.text(-0.1, y - 0.25, label)
            for x, (earlier, later) in enumerate(pairwise(steps)):
                style = _STYLES[statuses[later - 1]]
                axes.plot([x, x + 0.5, x + 1], [y] * 3, markevery=[1], markersize=6, **style)
                if later > earlier + 1 and y == 0:
                    axes.text(x + 0.5, len(rows) - 0.4, "…", ha="center", va="top")
            axes.plot(positions, [y] * len(steps), "o", color=plots.FULL_COLOR, markersize=5)
        axes.set_xticks(positions, [str(step + 1) for step in steps])
        axes.set(yticks=[], xlabel="step", ylim=(len(rows) - 0.6, -0.7))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        handles = [
            Line2D([], [], label=status, markersize=6, **style)
            for status, style in _STYLES.items()
            if status != UNREACHED and any(status in row for row in rows.values())
        ]
        axes.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 0.95), ncols=2)

    csv_rows = [
        {"link": label, "from step": step, "gradient": status}
        for label, statuses in rows.items()
        for step, status in enumerate(statuses, 2)
    ]
    qualifier = " of the last step's loss" if isinstance(rule, rules.Tbptt) else ""
    caption = f"The gradient{qualifier} on its way back through time, under {rule}."
    height = 0.75 + 0.38 * len(rows)
    return plots.render_figure("rule", caption, draw_panels, height=height, csv_rows=csv_rows)

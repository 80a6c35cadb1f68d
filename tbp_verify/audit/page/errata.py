"""The sections on the errata in the notes' formulas."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes

from tbp_verify.audit.notes_audit import Errata
from tbp_verify.audit.page.text import RANDOM_CASE_SIZE, make_paragraph
from tbp_verify.audit.second_note_errata import FOUR_GATE_RECIPE
from tbp_verify.comparison.messages import describe_excluded_cases, format_cosine
from tbp_verify.comparison.summaries import Summary
from tbp_verify.core.formatting import format_list, format_number, format_percent
from tbp_verify.rendering import plots
from tbp_verify.rendering.document import Block, Figure, Paragraph, Section


class Erratum(NamedTuple):
    """The description of one misprinted formula."""

    title: str
    printed: str
    intended: str
    quantity: str  # on which the effect is measured


# The keys are those of `Errata.effects`.
_FIRST_NOTE_ERRATA = {
    "readout-sign": Erratum(
        "The readout's update has the wrong sign",
        "`Δw = −α·e·y′·h`",
        "`Δw = +α·e·y′·h`, since the loss falls as y nears its target",
        "the readout's update",
    ),
    "output-sign": Erratum(
        "The output gate's update has the wrong sign",
        "`Δw = −α·o′·c·u·Σ e·y′·w`",
        "the opposite sign. The note has it right for the other three gates, so no choice of "
        "sign for α repairs all five updates",
        "the output gate's update",
    ),
    "half-loss": Erratum(
        "A factor of 2 is lost",
        "the loss is `e²`, and its derivative is taken as `−e`",
        "the loss `½·e²`. A learning rate absorbs this, and a gradient check does not",
        "the gradient",
    ),
    "readout-input": Erratum(
        "The readout's update reads the wrong step",
        "it multiplies by `h(t−1)`, while the cell's updates assume that the readout reads `h(t)`",
        "`h(t)`",
        "the readout's update",
    ),
    "readout-delay": Erratum(
        "The readout itself reads the wrong step",
        "`y(t) = σ(w·h(t−1))` in the forward pass. Built that way, the network's error at step t "
        "is charged to a cell state that did not cause it",
        "`y(t) = σ(w·h(t))`",
        "the four gates' update",
    ),
    "forget-unnamed": Erratum(
        "The forget gate never learns",
        "the last update is `Δw_output = −α·∂L/∂c·∂c/∂w_output`, which is zero under the "
        "truncation, and no line updates the forget gate",
        "`Δw_forget = −α·∂L/∂c·∂c/∂w_forget`",
        "the four gates' update",
    ),
    "input-for-output": Erratum(
        "The last update also names the input gate",
        "its middle term is `−α·∂L/∂w_input`, which gives the output gate the input gate's update",
        "`−α·∂L/∂w_forget`",
        "the output gate's update",
    ),
    "no-trace": Erratum(
        "The general rule leaves out the traces",
        "`Δw = −α·∂L/∂z(t)·u(t)` for any weight, where z is a gate before its activation",
        "that rule for the readout and the output gate alone. The other three gates also act "
        "through the cell state from earlier steps, and need their traces",
        "those three gates' update",
    ),
    "unsquashed": Erratum(
        "The cell's output is never defined",
        "the forward pass has no line for h, and the updates silently use `h = o·c`",
        "that equation, stated. Most readers will supply the usual `h = o·tanh(c)`, which needs "
        "other updates",
        "on such a cell, the four gates' update",
    ),
    "trace-equality": Erratum(
        "An equality has already dropped terms",
        "before it truncates, the note expands `∂c(t)/∂w` with no path from `h(t−1)` through g, "
        "and with paths through i and f from the unit's own h alone",
        "paths through all three, from every unit. The truncation drops them anyway, so no update "
        "changes",
        "the implied `∂c(t)/∂h(t−1)`",
    ),
    "chain-rule": Erratum(
        "A chain rule lacks its factors",
        "`∂h(t)/∂h(t−1) = ∂o + ∂f + ∂i`, each by `h(t−1)`",
        "`c·∂o + o·(c(t−1)·∂f + g·∂i + i·∂g)`. The truncation sets both to zero, so no update "
        "changes",
        "that Jacobian",
    ),
}
_SECOND_NOTE_ERRATA = {
    "total-derivative": Erratum(
        "The sum over steps counts paths twice or more",
        "`∂L/∂W = Σ ∂L/∂s(t)·∂s(t)/∂W`, with nothing to say which derivative the last factor is",
        "the immediate derivative, with `s(t−1)` held fixed. The first factor already holds every "
        "path through later steps",
        "read as the total derivative, the lower layer's gradient",
    ),
    "two-steps": Erratum(
        "The worked gradient stops after two steps",
        "`∂L/∂U` as three paths, through the last step and the one before",
        "a formula for sequences of two steps only. On a longer one it is a window of 2 steps",
        "the gradient of U",
    ),
    "stale-use": Erratum(
        "The use gate reads the old cell state",
        "`tanh(W·c(t−1) + b)` in the note's diagram, which its text corrects",
        "`tanh(W·c(t) + b)`",
        "the network's output",
    ),
    "forget-short-term": Erratum(
        "The forget gate scales the wrong memory",
        "in words, f multiplies the short-term memory: `c = f·h(t−1) + i·g`. That cell has no "
        "direct path from `c(t−1)` to c",
        "`c = f·c(t−1) + i·g`",
        "the network's output",
    ),
}


def _format_uphill_count(results: Errata) -> str:
    effect = results.effects["as-printed"]
    return f"{effect.uphill} of {effect.cases} random cases"


def _format_effect(effect: Summary) -> str:
    error, cosine = format_percent(effect.error.median), format_cosine(effect.cosine.median)
    return f"off by {error} (cosine {cosine})"


def _describe_errata(errata: Mapping[str, Erratum], results: Errata) -> list[Paragraph]:
    paragraphs = []
    for name, (title, printed, intended, quantity) in errata.items():
        effect = results.effects[name]
        text = f"Printed: {printed}. Meant: {intended}. Effect: {quantity} is "
        text += f"{_format_effect(effect)}.{describe_excluded_cases([effect])}"
        paragraphs.append(make_paragraph(text, f"{title}."))
    return paragraphs


def _build_figure(name: str, errata: Mapping[str, Erratum], results: Errata) -> Figure:
    errors = {erratum.title: results.effects[key].error for key, erratum in errata.items()}

    def draw_panels(panels: Sequence[Axes]) -> None:
        (axes,) = panels
        lower, median, upper = plots.to_float_array(list(errors.values())).T
        axes.hlines(range(len(errors)), lower, upper, color=plots.GROUP_COLORS[1])
        axes.plot(median, range(len(errors)), "o", color=plots.GROUP_COLORS[1])
        for row, title in enumerate(errors):
            axes.text(0.01, row - 0.2, title, transform=axes.get_yaxis_transform())
        axes.set(title="The effect of each slip alone", xlabel="how far off the result is")
        axes.set(xlim=(0, None), ylim=(len(errors) - 0.6, -0.7), yticks=[])
        plots.set_percent_format(axes.xaxis)

    csv_rows = [{"slip": title} | error._asdict() for title, error in errors.items()]
    caption, height = "Dots are medians, and lines join the quartiles.", 0.9 + 0.36 * len(errors)
    return plots.render_figure(name, caption, draw_panels, height=height, csv_rows=csv_rows)


def build_summary(results: Errata) -> Paragraph:
    """Build the paragraph for the top of the page."""
    return make_paragraph(
        "Taken as printed, the first note's updates point away from the intended step in "
        f"{_format_uphill_count(results)}. Each slip is listed below, with its effect.",
        "The formulas have slips.",
    )


def build_sections(results: Errata) -> list[Section]:
    """Build one section per note."""
    control, as_printed = results.effects["control"], results.effects["as-printed"]
    first_note: list[Block] = [
        make_paragraph(
            "With every slip mended, the note's formulas give the `tbp` gradient to within "
            f"{format_number(control.error.median, '.0e')} of its size. With its final updates "
            f"taken as printed, the step of all the weights is {_format_effect(as_printed)}, and "
            f"it points away from the intended step in {_format_uphill_count(results)}. The cosine "
            "is that of the angle between the two: 1 if they point the same way, and −1 if they "
            "are opposite."
        ),
        make_paragraph(
            f"Each slip below is measured alone, on random cases of {RANDOM_CASE_SIZE}. In the "
            "formulas, `e = target − y`, α is the learning rate, a prime marks an activation's "
            "slope, and `u = [h(t−1), x(t), 1]`."
        ),
        *_describe_errata(_FIRST_NOTE_ERRATA, results),
        _build_figure("slips", _FIRST_NOTE_ERRATA, results),
    ]
    (min_steps, min_steps_size), (max_steps, max_steps_size) = results.weights.items()
    second_note: list[Block] = [
        make_paragraph(
            "The stacked network is measured with a loss at its last step, as in the note, and the "
            f"four-gate cell with a forget bias of {FOUR_GATE_RECIPE.forget_bias:g}."
        ),
        make_paragraph(
            "Printed: a network unrolled over N steps has N times the parameters. Meant: N uses of "
            f"the same parameters. Effect: the gradient has {min_steps_size} entries at N = "
            f"{min_steps} and {max_steps_size} at N = {max_steps}. What grows with N is the stored "
            "states.",
            "Unrolling is said to multiply the parameters.",
        ),
        *_describe_errata(_SECOND_NOTE_ERRATA, results),
        make_paragraph(
            "A use gate that reads the old cell state is worse still under `tbp`, which then cuts "
            "the only path from c to the loss. These weights are left with no gradient at all: "
            f"{format_list(f'`{block}`' for block in results.starved_by_stale_use)}."
        ),
        make_paragraph(
            "Two more slips are in the wording alone. The new cell state is said to have passed "
            "the use gate, where the remember gate (the sum `f·c + i·g`) is meant. And the stacked "
            "network's readout V2 is counted among the weights but appears in no equation."
        ),
        _build_figure("second-slips", _SECOND_NOTE_ERRATA, results),
    ]
    return [
        Section("The first note's slips", first_note),
        Section("The second note's slips", second_note),
    ]

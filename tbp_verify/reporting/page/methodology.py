"""The section on how the report was computed."""

from tbp_verify.core.formatting import format_list, format_percent
from tbp_verify.rendering.document import Block, Bullets, Code, Paragraph
from tbp_verify.reporting.page.commands import build_report_command
from tbp_verify.reporting.page.context import FIELD_LABELS, PageContext
from tbp_verify.reporting.results import BASE_REGIME


def build_method_section(context: PageContext) -> list[Block]:
    """Build the definitions of the error and the base recipe, and the reproducing command."""
    description, recipe, series = context.description, context.base_recipe, context.results.series
    exclusion = " but the readout's" if context.sweep_results.regimes[BASE_REGIME].readout else ""
    fields = (f"{name}={getattr(recipe, name)!r}" for name in FIELD_LABELS if name != "seed")
    items = [
        Paragraph(
            "The error is ‖rule's gradient − full gradient‖ / ‖full gradient‖, over every trained "
            f"parameter{exclusion}."
        ),
        Paragraph(
            f"{'On random sequences, the' if series else 'The'} ordinary setting is ",
            Code(", ".join(fields)),
            ". Your function makes a case from such a Recipe."
            if context.is_factory_model
            else ". Weights are normal with variance 1 / fan-in, times the gain where they read "
            "the previous step. Biases are normal with deviation bias_scale, plus forget_bias on "
            "a forget gate. Random inputs are normal, and their targets uniform.",
        ),
    ]
    if series:
        sizes = f"hidden={recipe.hidden}, inputs={series.columns}, outputs={series.columns}"
        items.append(
            Paragraph(
                "On the series, the ordinary setting has ",
                Code(f"steps={series.steps}, {sizes}"),
                ", and its weights are drawn in the same way. A case is one excerpt, under a "
                "squared error at every step. Each column is scaled to mean 0 and variance 1. "
                "Where the readout ends in a sigmoid, the target passes through one too.",
            )
        )
    notes = {
        "These blocks are fixed, and count in no figure": description.fixed,
        "You set these fields, so every recipe has the same": list(description.settings),
        "These fields made no difference to the gradient, and were not swept": description.ignored,
    }
    for note, names in notes.items():
        if names:
            items.append(Paragraph(f"{note}: {format_list(names, 16)}."))
    if description.rounding_floor:
        floor = format_percent(description.rounding_floor)
        items.append(
            Paragraph(f"In the model's own precision, an error below {floor} is rounding.")
        )
    limitation = Paragraph(
        "A gradient's error does not predict the loss that training ends with. ",
        Code("tbp-verify audit"),
        " trains networks under several rules, and ",
        Code("tv.measure"),
        " finds a truncation length for your own trained model.",
    )
    return [Bullets(*items, limitation), *build_report_command(context)]

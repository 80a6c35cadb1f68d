"""The `tbp-verify measure` command."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tbp_verify.cli import options
from tbp_verify.core.defaults import DEFAULT_MAX_WINDOW, DEFAULT_TOLERANCE
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_percent
from tbp_verify.measurement import FIGURE_NAMES
lazy from tbp_verify.backends.user_errors import wrap_user_errors
lazy from tbp_verify.io.inputs import FileOptions
lazy from tbp_verify.io.user_code import is_code_reference, load_object
lazy from tbp_verify.measurement.api import Measurement
lazy from tbp_verify.measurement.inputs import (
    AnalysisInput,
    create_analysis_input,
    create_layer_input,
)

_POSITIVE_INT = click.IntRange(min=1)


def _make_array_option(name: str, metavar: str, help_text: str) -> Callable[[Any], Any]:
    return click.option(name, type=options.PATH_TYPE, metavar=metavar, help=help_text)


@click.command()
@click.argument("weights", metavar="FILE.py:NAME|WEIGHTS", type=options.PATH_TYPE)
@_make_array_option(
    "--data", "X.npy", "The recurrent layer's input: (T, D), (T, B, D) or (B, T, D)."
)
@click.option(
    "--batch-first/--time-first", default=None, help="Which axis of a batch of data comes first."
)
@_make_array_option("--lengths", "L.npy", "Each sequence's steps before padding.")
@click.option("--unpadded", is_flag=True, help="The data is not padded, though it may look so.")
@click.option(
    "--map",
    multiple=True,
    metavar="OLD=NEW",
    help="Give tensors PyTorch's names, as in cell.W=cell.weight_ih. Repeatable.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="NAME",
    help="A module or tensor that is not between the layer and the loss. Repeatable.",
)
@click.option("--layer", metavar="NAME", help="The layer's prefix, if the file has several.")
@click.option("--nonlinearity", type=click.Choice(["tanh", "relu"]), help="For a plain RNN.")
@_make_array_option("--targets", "Y.npy", "Targets for the file's linear readout.")
@click.option("--readout", metavar="NAME", help="The readout's prefix, if the file has several.")
@click.option(
    "--loss",
    type=click.Choice(["squared", "cross-entropy"]),
    help="The loss on the targets.  [default: squared]",
)
@click.option("--last", is_flag=True, help="The targets are for the last step alone.")
@_make_array_option(
    "--signal",
    "G.npy",
    "Instead of targets: the loss's gradient with respect to the layer's output.",
)
@click.option(
    "--batch-size",
    type=_POSITIVE_INT,
    help="Split the sequences into batches, to measure the noise.",
)
@click.option(
    "--chunk", type=_POSITIVE_INT, help="The length you train with.  [default: 32, at most T / 2]"
)
@click.option("--tolerance", default=DEFAULT_TOLERANCE, help="The relative error that you accept.")
@click.option(
    "--longest", type=_POSITIVE_INT, default=DEFAULT_MAX_WINDOW, help="The longest window to try."
)
@click.option(
    "--fail-above",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="E",
    help="Exit 1 if the error of your chunks is above E: 0.05 for 5%.",
)
@options.seed_option
@options.make_out_option("tbp-measure")
def measure(
    out: Path,
    chunk: int | None,
    tolerance: float,
    longest: int,
    fail_above: float | None,
    **file_options: Any,
) -> int:
    """Find what truncation costs your model, and the length that it needs.

    FILE.py:NAME is a function that returns a case from tv.unroll, or several as batches.

    WEIGHTS is a PyTorch state dict or checkpoint, as .safetensors, .npz or .pt, and needs --data.
    With neither --targets nor --signal, the error signal is random.
    """  # noqa: DOC201, DOC501 (the docstring is the command's help text)
    if fail_above is not None and (chunk is None or math.isnan(fail_above)):
        raise InputError(
            f"--fail-above {fail_above} must be a number and requires --chunk, the training length"
        )
    context = click.get_current_context()
    with options.prepare_output_directory(out, "measure", FIGURE_NAMES) as output_directory:
        is_code = is_code_reference(str(file_options["weights"]))
        inputs = _load_code(context, file_options) if is_code else _load_weights(file_options)
        if fail_above is not None and chunk and chunk >= inputs.data.steps:
            raise InputError(
                f"--chunk {chunk} does not truncate sequences of {inputs.data.steps} steps, so "
                "--fail-above could not fail; measure longer sequences"
            )
        result = Measurement(inputs, chunk=chunk, tolerance=tolerance, longest=longest)
        json_options = {k: str(v) if isinstance(v, Path) else v for k, v in context.params.items()}
        page_path = result.write_report(output_directory, options=json_options)
    click.echo(f"{result}\n\nWrote {escape_unprintable(page_path)}")
    if fail_above is None or result.figures.asked.meets_tolerance(fail_above):
        return 0
    error, limit = (format_percent(value, digits=3) for value in (result.error, fail_above))
    click.echo(f"FAIL: the error of chunks of {chunk} steps, {error}, is above {limit}.")
    return 1


def _load_weights(file_options: dict[str, Any]) -> AnalysisInput:
    if file_options["data"] is None:
        raise InputError("a weight file needs --data X.npy, the recurrent layer's input")
    return create_layer_input(*FileOptions(**file_options).load_batches())


def _load_code(context: click.Context, file_options: dict[str, Any]) -> AnalysisInput:
    reference = str(file_options["weights"])
    for option in context.command.params:
        is_given = context.get_parameter_source(str(option.name)) != ParameterSource.DEFAULT
        if is_given and option.name in file_options.keys() - {"weights"}:
            raise InputError(
                f"{option.opts[0]} is for a weight file, and {reference} creates its own cases; "
                "omit the option"
            )
    user_object = load_object(reference)
    with wrap_user_errors(reference):
        cases = user_object() if callable(user_object) else user_object
        return create_analysis_input(list(cases) if isinstance(cases, Iterable) else [cases])

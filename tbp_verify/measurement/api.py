"""`tv.measure` and its result object."""

import base64
import html
import json
import time
from dataclasses import asdict
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from tbp_verify.core.defaults import DEFAULT_MAX_WINDOW, DEFAULT_TOLERANCE
from tbp_verify.core.errors import InputError
from tbp_verify.measurement import FIGURE_NAMES
from tbp_verify.measurement.analysis import compute_results
from tbp_verify.measurement.inputs import AnalysisInput, create_analysis_input
from tbp_verify.measurement.page.summary import build_summary, format_headline
from tbp_verify.measurement.page.tables import build_length_table, build_part_table
from tbp_verify.rendering.document import Paragraph
from tbp_verify.rendering.output import OutputDirectory, open_output_directory
lazy from tbp_verify.measurement.page.sections import build_document, plot_length_curves

_TABLE_NAMES = ("lengths", "parts", "rules", "remedies")


class Measurement:
    """The truncation error of a model on some batches, and the recommended lengths.

    Call `measure` to create one. `print` shows a summary, and a notebook also shows a plot.

    Args:
        inputs: The normalized batches.
        **options: The keyword arguments of `measure`.

    Attributes:
        error: The relative error of the gradient at the requested chunk length.
        cosine: The cosine between that gradient and the full gradient.
        chunk: The minimum chunk length that meets the tolerance in every part.
        window: The minimum window length that does. It is None if a window of `longest` steps does
            not, or if the cases were unrolled with `every` above 1.
        remedy: The name of the cheapest rule that meets the tolerance, such as `"tbptt:16,32"`.
        headline: The first two sentences of the summary.
        figures: All numbers, as attributes.
    """

    def __init__(self, inputs: AnalysisInput, **options: Any) -> None:
        start_time = time.perf_counter()
        self.figures = figures = compute_results(inputs, **options)
        self._run_metadata = {"seconds": time.perf_counter() - start_time}
        self.error, self.cosine = figures.asked.error, figures.asked.cosine
        self.chunk, self.window = figures.needed.chunk, figures.needed.window
        self.remedy = figures.remedies[0].rule
        self.headline = format_headline(figures)

    @cached_property
    def results(self) -> dict[str, Any]:
        """`figures` as a dict, equal to `results` in `report.json`."""
        return dict(json.loads(json.dumps(asdict(self.figures))))

    def records(self, table: str = "lengths") -> list[dict[str, Any]]:
        """Return the rows of a table, for `pandas.DataFrame`.

        Args:
            table: `"lengths"`, `"parts"`, `"rules"` or `"remedies"`.

        Returns:
            One dict per row. A row of `"lengths"` has a `kind`: chunk, window or shifted.

        Raises:
            InputError: `table` is none of these names.
        """
        if table not in _TABLE_NAMES:
            raise InputError(f"table must be one of {_TABLE_NAMES}, got {table!r}")
        if table != "lengths":
            return [dict(row) for row in self.results[table]]
        curves = self.results["curves"]
        return [{"kind": kind} | row for kind, curve in curves.items() for row in curve]

    def write(self, folder: str | PathLike[str]) -> Path:
        """Write `report.html`, `report.md` and `report.json`.

        Args:
            folder: The output directory. It is created if it does not exist.

        Returns:
            The path of `report.html`.

        Raises:
            InputError: The directory is not writable, or an output file would overwrite a file
                that tbp_verify did not write or that was edited since.
        """
        with open_output_directory(Path(folder), "measure", FIGURE_NAMES) as output_directory:
            return self.write_report(output_directory)

    def write_report(self, output_directory: OutputDirectory, **run_metadata: Any) -> Path:
        """Write the report to a directory that is already open, as the CLI does.

        Args:
            output_directory: The open directory.
            **run_metadata: Additional entries for `run` in `report.json`.

        Returns:
            The path of `report.html`.
        """
        metadata = self._run_metadata | run_metadata
        return output_directory.write_page(build_document(self.figures), self.figures, metadata)

    def __repr__(self) -> str:
        summary = "\n".join(map(str, [Paragraph(self.headline), *build_summary(self.figures)]))
        tables = build_length_table(self.figures), build_part_table(self.figures)
        return "\n\n".join([summary, *map(str, tables)])

    def _repr_html_(self) -> str:
        figure = plot_length_curves(self.figures)
        image_url = f"data:image/svg+xml;base64,{base64.b64encode(figure.svg.encode()).decode()}"
        summary = "".join(
            f"<p>{html.escape(str(text))}</p>" for text in build_summary(self.figures)
        )
        return (
            f"<p><strong>{html.escape(self.headline)}</strong></p>{summary}"
            f'<img alt="{html.escape(figure.caption)}" src="{image_url}">'
        )


def measure(
    *cases: Any,
    chunk: int | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    longest: int = DEFAULT_MAX_WINDOW,
    optimizer: Any = None,
) -> Measurement:
    """Measure the gradient error of chunks of `chunk` steps, and recommend a truncation length.

    Args:
        *cases: Batches at the same weights, all from `unroll`, `watch` or `Case`. The error is that
            of their mean gradient. Two batches add a bias estimate, and three its interval.
        chunk: The truncation length in use. The default is 32, or half a shorter sequence.
        tolerance: The relative error that a recommendation must meet in every part.
        longest: The longest window to measure, in steps.
        optimizer: A PyTorch optimizer or a list of them, an Optax `(transformation, state)` pair,
            a Flax `TrainState`, or each weight's factor. Adds the error of the resulting updates.

    Returns:
        The errors and the recommended lengths.

    Raises:
        InputError: An option is out of range; the cases differ in kind or weights; the full
            gradient is zero or not finite; or `optimizer` has taken a step since the cases were
            created, or its updates are not linear in the gradient.

    Example:
        >>> result = tv.measure(tv.Recipe("lstm", steps=64).case(), chunk=8)
        >>> result.records("remedies")[0]["error"] <= 0.05
        True
    """
    options = {"chunk": chunk, "tolerance": tolerance, "longest": longest, "optimizer": optimizer}
    return Measurement(create_analysis_input(cases), **options)

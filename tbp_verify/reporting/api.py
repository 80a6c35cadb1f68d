"""`tv.report`: runs the analysis, builds the page and writes the files."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbp_verify.core.arrays import validate_integer
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable
from tbp_verify.core.rules import Custom, RuleLike
from tbp_verify.io.series.reader import read_series
from tbp_verify.io.workers import start_workers
from tbp_verify.rendering.output import OutputDirectory, open_output_directory
from tbp_verify.reporting import FIGURE_NAMES, arguments
from tbp_verify.reporting.analysis import run_analysis
from tbp_verify.reporting.analysis.costs import measure_costs
from tbp_verify.reporting.analysis.preflight import create_plan
from tbp_verify.reporting.analysis.report_model import ModelLike, ReportModel
from tbp_verify.reporting.analysis.window_sampler import WindowSampler
from tbp_verify.reporting.arguments import is_file_reference
from tbp_verify.reporting.page import build_page
from tbp_verify.reporting.results import Results
from tbp_verify.reporting.results.run_info import Options, RunInfo
from tbp_verify.reporting.results.serialization import CONVERTER
from tbp_verify.reporting.rule_resolution import resolve_rules

# A step in a framework costs several hundred times as much as a step in the engine.
_DEFAULT_EXAMPLES, _DEFAULT_EXAMPLES_FOR_FACTORY = 1000, 200


@dataclass(frozen=True, repr=False)
class Report:
    """A report that has been written to disk.

    Attributes:
        results: The `results` of report.json, with the key `anatomy` as the field `causes`.
            `results.verified` is whether all cross-checks agreed.
        path: The path of report.html.
        summary: The text of the page's top section.
    """

    results: Results
    path: Path
    summary: str

    def __repr__(self) -> str:
        return f"{self.summary}\n\nWrote {escape_unprintable(self.path)}, report.md and report.json"


def report(
    model: ModelLike = "tbp-lstm",
    rule: RuleLike | Iterable[RuleLike] = "tbp",
    *,
    out: str | Path = "tbp-report",
    examples: int | None = None,
    data: str | Path | None = None,
    columns: str | int | Iterable[str | int] | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int = 0,
    jobs: int | None = 1,
    scheduler: str | None = None,
) -> Report:
    """Measure how a rule's gradient differs from the full gradient, and write a report.

    This is the Python interface of `tbp-verify report`.

    Args:
        model: A built-in model's name, a `Model`, a function from a `Recipe` to a case, or
            "FILE.py:NAME" for either object.
        rule: A rule's name, a function `(case, rng) -> gradient`, "FILE.py:NAME" for such a
            function, or a list of rules to compare. The first rule is analyzed in most depth.
        out: The directory for report.html, report.md, report.json and the figures.
        examples: The number of cases that Hypothesis generates; the sweeps scale with it. The
            default is 1,000, or 200 if `model` is a function.
        data: The path of a time series to measure on: CSV, TSV, .npy or .npz.
        columns: The columns of `data` to use, by name or by number from 1. The default is the
            numeric columns.
        settings: `Recipe` fields to hold constant in every case, such as `{"hidden": 32}`.
        seed: The seed of every random draw.
        jobs: The number of worker processes. 1 runs in the calling process, and None uses one
            per core, up to 4. The results do not depend on it.
        scheduler: The address of a running Dask scheduler, to use instead of local workers.

    Returns:
        The results and the path of the page. A failed cross-check sets `results.verified` to
        False and does not raise.

    Raises:
        InputError: If an argument is invalid, the model or a rule raises or is not deterministic,
            or `out` cannot be written. No file is written in that case.

    Example:
        >>> report = tv.report("gru", ["chunk:8", "snap1"], examples=20, out="chunks")
        >>> report.results.random.regimes["ordinary"].all.error.median
    """
    if not isinstance(scheduler, str | None):
        raise InputError(
            f"scheduler must be an address such as cluster.scheduler_address, not {scheduler!r}"
        )
    output_path = arguments.validate_path(out, "out")
    with open_output_directory(output_path, "report", FIGURE_NAMES) as output_directory:
        return write_report(
            output_directory,
            model=model,
            rules=arguments.ensure_list(rule),
            examples=None if examples is None else validate_integer(examples, "examples"),
            data=arguments.validate_series_path(data),
            columns=arguments.format_columns_option(columns),
            settings=arguments.validate_settings(settings),
            seed=validate_integer(seed, "seed", minimum=0),
            jobs=None if jobs is None else validate_integer(jobs, "jobs"),
            scheduler=scheduler,
        )


def write_report(
    output_directory: OutputDirectory,
    *,
    model: ModelLike,
    rules: Sequence[Any],
    examples: int | None,
    data: Path | None,
    columns: str | None,
    settings: Mapping[str, Any],
    seed: int,
    jobs: int | None,
    scheduler: str | None,
) -> Report:
    """Write a report from options that `report` or the command line has already validated."""
    start_time = time.perf_counter()
    report_model = arguments.load_model(model)
    if examples is None:
        examples = _DEFAULT_EXAMPLES if report_model.architecture else _DEFAULT_EXAMPLES_FOR_FACTORY
    sampler = _load_series(report_model, data, columns)
    with start_workers(jobs, scheduler) as mapper:
        plan = create_plan(report_model, resolve_rules(rules), examples, seed, settings)
        results = run_analysis(plan, sampler, mapper, has_user_series=data is not None)
        costs = measure_costs(plan)

    references = {rule.rpartition(":")[2]: rule for rule in rules if is_file_reference(rule)}
    rule_options = [references.get(name.removesuffix("()"), name) for name in results.by_rule]
    has_model_object = report_model.kind != "built in" and not is_file_reference(model)
    has_rule_object = any(callable(rule) or isinstance(rule, Custom) for rule in rules)
    options = Options(
        model=str(model) if is_file_reference(model) else report_model.name,
        rule=rule_options[0],
        examples=examples,
        seed=seed,
        jobs=jobs,
        data=str(data) if data else None,
        other_rules=rule_options[1:],
        columns=columns,
        out=str(output_directory.path),
        data_from_out=_get_relative_path(data, output_directory.path) if data else None,
        objects=has_model_object or has_rule_object,
    )
    run = RunInfo(options, time.perf_counter() - start_time, costs)
    page = build_page(results, run)
    path = output_directory.write_page(page, *map(CONVERTER.unstructure, (results, run)))
    return Report(results, path, page.format_summary())


def _load_series(
    model: ReportModel, data: Path | None, columns: str | None
) -> WindowSampler | None:
    """Read `data`, or the sunspot series by default. A case factory gets no series."""
    if columns is not None and data is None:
        raise InputError(f"--columns {columns!r} selects columns of a file; pass --data too")
    if model.architecture:
        return WindowSampler(read_series(data, columns))
    if data is not None:
        raise InputError(
            f"--data does not apply to model {model.name!r}, a function that creates its own "
            f"sequences; read {data} inside the function"
        )
    return None


def _get_relative_path(path: Path, start: Path) -> str:
    """Make `path` relative if possible, so that both can move and no home directory is stored."""
    path, start = path.resolve(), start.resolve()
    return os.path.relpath(path, start) if path.drive == start.drive else str(path)

"""`tbp-verify report` and `tbp-verify replay`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from tbp_verify.cli import options
from tbp_verify.core.formatting import format_list
from tbp_verify.core.rules import RULE_SYNTAXES
from tbp_verify.models.names import BUILTIN_MODEL_NAMES
from tbp_verify.reporting import FIGURE_NAMES
lazy from tbp_verify.reporting.api import write_report
lazy from tbp_verify.reporting.replay import replay as replay_case


def _parse_settings(
    _context: click.Context, _parameter: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for pair in pairs:
        field, separator, value = pair.partition("=")
        if not separator:
            raise click.BadParameter(f"expected FIELD=VALUE, such as hidden=32, not {pair!r}")
        settings[field] = value
        with suppress(ValueError):  # a value that is not JSON remains a string
            settings[field] = json.loads(value.lower())
    return settings


@click.command()
@click.option(
    "--model",
    default="tbp-lstm",
    help=f"{format_list(BUILTIN_MODEL_NAMES, conjunction='or')}. Or your own, as FILE.py:NAME: a "
    "Model, or a function from a Recipe to a case.",
)
@click.option(
    "--rule",
    "rules",
    multiple=True,
    default=["tbp"],
    help=f"The truncation: {', '.join(RULE_SYNTAXES)}. Or your own function, as FILE.py:NAME. "
    "Repeat it to set rules side by side.",
)
@click.option(
    "--examples",
    type=click.IntRange(1),
    help="Cases that Hypothesis generates. The sweeps grow with it.  "
    "[default: 1000, or 200 for a model that is a function]",
)
@click.option(
    "--data",
    type=options.PATH_TYPE,
    metavar="FILE",
    help="Your series, with a row for each step: CSV, TSV, .npy or .npz.",
)
@click.option(
    "--columns",
    metavar="A,B",
    help="The series' columns to use, by name or by number from 1.  [default: those of numbers]",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="FIELD=VALUE",
    callback=_parse_settings,
    help="Keep a field of every Recipe at one value, such as hidden=32 or loss=squared.",
)
@options.seed_option
@options.jobs_option
@options.scheduler_option
@options.make_out_option("tbp-report")
def report(out: Path, **arguments: Any) -> int:
    """Report where and how much a truncated gradient differs from the full one."""
    with options.prepare_output_directory(out, "report", FIGURE_NAMES) as output_directory:
        result = write_report(output_directory, **arguments)
    click.echo(result)
    return 0 if result.results.verified else 1


@click.command()
@click.argument("report_path", metavar="REPORT.json", type=options.PATH_TYPE)
@click.argument("case_id", metavar="ID")
@click.option("--model", metavar="FILE.py:NAME", help="The report's model, if it is your own.")
@click.option("--rule", help="Which of the report's rules; FILE.py:NAME if it is your own.")
@click.option(
    "--data",
    type=options.PATH_TYPE,
    metavar="FILE",
    help="The series that the report was given, if it has moved.",
)
def replay(report_path: Path, case_id: str, **arguments: Any) -> int:
    """Rebuild one of a report's cases, and compute it again by every route."""
    result = replay_case(report_path, case_id, **arguments)
    click.echo(result)
    return 0 if result.passed else 1

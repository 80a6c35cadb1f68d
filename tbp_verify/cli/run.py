"""`tbp-verify run`."""

import math
import os
from pathlib import Path

import click

from tbp_verify.cli import console, options
from tbp_verify.core.defaults import DEFAULT_ITERATION_COUNT, DEFAULT_TOLERANCE
from tbp_verify.core.errors import InputError, describe_exception
from tbp_verify.core.formatting import escape_unprintable
lazy from tbp_verify.recording import script, summary
lazy from tbp_verify.recording.api import record_training
lazy from tbp_verify.recording.result import FIGURE_NAMES
lazy from tbp_verify.recording.session import TrainingRecording
lazy from tbp_verify.rendering.output import open_output_directory


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option(
    "--start", type=click.IntRange(min=0), default=0, help="The first iteration to record."
)
@click.option(
    "--iterations",
    type=click.IntRange(min=1),
    help=f"The number of iterations to record.  [default: {DEFAULT_ITERATION_COUNT}]",
)
@click.option(
    "--every",
    type=click.IntRange(min=2),
    metavar="N",
    help="Record once in N iterations, and let the script run to its end.",
)
@click.option("--tolerance", default=DEFAULT_TOLERANCE, help="The relative error that you accept.")
@click.option(
    "--fail-above",
    type=click.FloatRange(0, 1, max_open=True),
    metavar="E",
    help="Exit 1 if the error of any recording is above E: 0.05 for 5%.",
)
@click.option(
    "--truncation",
    "truncations",
    multiple=True,
    metavar="FILE:LINE",
    help="Count this cut as a truncation. Repeatable.",
)
@click.option(
    "--other-cut",
    "other_cuts",
    multiple=True,
    metavar="FILE:LINE",
    help="Leave this cut in place. Repeatable.",
)
@options.make_out_option("tbp-run")
@click.argument("target", metavar="SCRIPT")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    is_module: bool,
    start: int,
    iterations: int | None,
    every: int | None,
    tolerance: float,
    fail_above: float | None,
    truncations: tuple[str, ...],
    other_cuts: tuple[str, ...],
    out: Path,
    target: str,
    arguments: tuple[str, ...],
) -> int:
    """Measure what each detach costs an unmodified PyTorch training script.

    An iteration ends with a backward call. The script really runs; without --every, it is ended
    after the recorded iterations. Options after SCRIPT are the script's own.
    """  # noqa: DOC201, DOC501
    if fail_above is not None and math.isnan(fail_above):
        raise InputError("--fail-above must be a number, not nan")
    script.validate_script(target, is_module)
    iterations = iterations or (None if every else DEFAULT_ITERATION_COUNT)
    recording = record_training(
        start,
        iterations,
        every,
        tolerance=tolerance,
        truncations=truncations,
        other_cuts=other_cuts,
    )
    if os.environ.get("RANK", "0") == "0":
        with open_output_directory(out, "run", FIGURE_NAMES):
            pass  # an unusable directory is rejected before the script starts
    reporter = _Reporter(recording, out, target, fail_above)
    recording.on_window_end = reporter.log_window if every else reporter.end_script
    try:
        with recording:
            if not script.run_script(target, arguments, is_module):
                raise InputError(f"{target} failed")
    except InputError as error:
        reporter.errors.append(error)
    except KeyboardInterrupt:
        reporter.report_results()
        raise
    return reporter.report_results()


class _Reporter:
    """Prints and writes the results. It omits the script's arguments, which may be credentials."""

    def __init__(
        self,
        recording: TrainingRecording,
        directory: Path,
        script_name: str,
        fail_above: float | None,
    ) -> None:
        self.recording, self.script_name, self.fail_above = recording, script_name, fail_above
        self.given_directory = directory
        self.output_directory = directory.absolute()  # the script may change the working directory
        self.errors: list[InputError] = []

    def log_window(self, error: InputError | None) -> None:
        """Let training continue, also after a window that could not be analyzed."""
        if error:
            self.errors.append(error)
        if self.recording.is_main_process:
            console.print_error(
                str(error or summary.format_headline(self.recording.result.metrics))
            )

    def end_script(self, error: InputError | None) -> None:
        self.errors += [error] if error else []
        exit_code = 2
        try:
            exit_code = self.report_results()
        except Exception as failure:  # it must not reach the script's own handlers
            console.print_error(
                str(failure) if isinstance(failure, InputError) else describe_exception(failure)
            )
        finally:
            self.recording.wait_for_processes()
            script.exit_immediately(exit_code)

    def report_results(self) -> int:
        """Print and write whatever was measured, and return the exit code."""
        results = self.recording.results
        if not self.recording.is_main_process:
            return 0  # a launcher would end the main process at the first failure
        if results:
            page = results[-1].write(self.output_directory, script_name=self.script_name)
            click.echo(
                f"{results[-1]}\nWrote {escape_unprintable(self.given_directory / page.name)}"
            )
        if self.errors or not results:
            console.print_error(str(self.errors[0]) if self.errors else "no iteration was recorded")
            return 2
        if self.fail_above is None:
            return 0
        measured = [result.error for result in results if result.error is not None]
        if not measured:
            console.print_error("no truncation was found, so --fail-above has nothing to test")
            return 2
        if max(measured) <= self.fail_above:
            return 0
        error, limit = map(summary.format_error, (max(measured), self.fail_above))
        click.echo(f"FAIL: the error, {error}, is above {limit}.")
        return 1

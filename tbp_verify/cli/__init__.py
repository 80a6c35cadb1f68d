"""The `tbp-verify` command.

The exit code is 0 on success, 1 if a verification fails, and 2 if the input is invalid or the run
could not finish. The commands import their implementations lazily, so that `--help` is fast.
"""

import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import click

from tbp_verify import __version__
from tbp_verify.cli import console
from tbp_verify.cli.audit import audit
from tbp_verify.cli.measure import measure
from tbp_verify.cli.report import replay, report
from tbp_verify.cli.run import run
from tbp_verify.core.errors import InputError, describe_exception

_EXIT_ERROR = 2
_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
@click.option(
    "--traceback", is_flag=True, expose_value=False, help="Show where an error was raised."
)
def command_group() -> None:
    """Verify the gradients of recurrent networks, truncated on purpose or not."""


command_group.add_command(report)
command_group.add_command(replay)
command_group.add_command(audit)
command_group.add_command(measure)
command_group.add_command(run)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line, and exit. An exception is printed as one line, with exit code 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    with console.configure_console():
        try:
            exit_code = _invoke_command(list(arguments))  # click empties the list
        except KeyboardInterrupt:
            console.print_error("interrupted")
            exit_code = _EXIT_INTERRUPTED
        except BrokenPipeError:
            console.discard_stdout()
            exit_code = _EXIT_BROKEN_PIPE
        except (Exception, SystemExit) as error:  # a user's code may call sys.exit(1)
            if "--traceback" in arguments:
                traceback.print_exc()
            console.print_error(_format_exception(error))
            exit_code = _EXIT_ERROR
    sys.exit(exit_code)


def _invoke_command(arguments: list[str]) -> int:
    """Return the exit code. This avoids `click.Command.main`, which exits 1 on a closed pipe."""
    try:
        with command_group.make_context("tbp-verify", arguments) as context:
            return command_group.invoke(context) or 0
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return _EXIT_ERROR


def _format_exception(error: BaseException) -> str:
    match error:
        case click.ClickException():
            return error.format_message()
        case InputError() | OSError():
            return str(error)
        case MemoryError():
            return f"out of memory; reduce the input size or lower --jobs. {error}"
    return (
        f"the run failed with {describe_exception(error)}; "
        "for the traceback, pass --traceback before the command's name"
    )

"""Configure the standard streams, signals and environment for a terminal, pipe or notebook."""

import codecs
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import click

from tbp_verify.core.formatting import escape_unprintable

_ASCII_REPLACEMENTS = {
    "−": "-",
    "–": "-",
    "×": "x",
    "·": "*",
    "‖": "|",
    "→": "->",
    "≤": "<=",
    "≥": ">=",
    "±": "+/-",
    "≈": "~",
    "…": "...",
    "’": "'",
    "σ": "sigmoid",
    "²": "^2",
    "µ": "u",
}


@contextmanager
def configure_console() -> Iterator[None]:
    """Make any text printable, select matplotlib's backend, and treat SIGTERM like Ctrl-C."""
    codecs.register_error("ascii_fallback", _replace_unencodable)
    with ExitStack() as stack:
        # A notebook exports its own backend, which this environment may not have installed.
        stack.enter_context(override_environment(MPLBACKEND="agg"))
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stack.callback(stream.reconfigure, errors=stream.errors)
                stream.reconfigure(errors="ascii_fallback")
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, handler)
        yield


def _replace_unencodable(error: UnicodeError) -> tuple[str, int]:
    """Return ASCII for a character that the console's encoding lacks, as is common on Windows."""
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    return _ASCII_REPLACEMENTS.get(character, ascii(character)[1:-1]), error.start + 1


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set environment variables for the duration of the block."""
    original = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(original)


def print_error(message: str) -> None:
    """Print `message` as one line on standard error, and flush standard output."""
    with suppress(OSError):  # an unwritable stream must not change the exit code
        click.echo(f"tbp-verify: {escape_unprintable(message)}", err=True)
    try:
        sys.stdout.flush()
    except OSError:
        discard_stdout()


def discard_stdout() -> None:
    """Discard buffered output, which Python would otherwise try to flush again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

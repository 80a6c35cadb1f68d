"""Runs a user's script in this process as `python` would, and ends it without its cleanup."""

import gc
import io
import os
import runpy
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import active_children, util
from pathlib import Path
from typing import NoReturn

from tbp_verify.core.errors import InputError


def validate_script(target: str, is_module: bool) -> None:
    """Raise `InputError` if `target` should be a file and does not exist."""
    if not is_module and not Path(target).exists():
        raise InputError(
            f"the script {target!r} does not exist; for a module, put -m before its name"
        )


def run_script(target: str, arguments: Sequence[str], is_module: bool) -> bool:
    """Run a file or a module as `__main__`. If it fails, print its traceback and return False."""
    sys.argv = [target, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(target).resolve().parent))
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(str(Path(target).absolute()), run_name="__main__")
    except SystemExit as request:
        if request.code and not isinstance(request.code, int):
            print(request.code, file=sys.stderr)
        return not request.code
    except Exception as error:
        _print_script_traceback(error)
        return False
    return True


def _print_script_traceback(error: Exception) -> None:
    """Print the traceback without the frames of this package and of runpy."""
    report = traceback.TracebackException.from_exception(error)
    hidden_prefixes = (f"{Path(__file__).parents[1]}{os.sep}", "<frozen runpy>")
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith(hidden_prefixes)
    ]
    report.print()


def exit_immediately(exit_code: int) -> NoReturn:
    """End the process without `finally` blocks and exit handlers, which may save a checkpoint.

    What the script has written to its open files is flushed, and its worker processes are ended.
    """
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # the file is closed, or its reader has left
                each.flush()
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # DataLoader raises when a worker ends
    for child in active_children():
        child.kill()
    util._run_finalizers(0)  # type: ignore[attr-defined]  # unlinks the workers' semaphores
    os._exit(exit_code)

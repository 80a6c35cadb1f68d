"""Write a document and its JSON to an output directory, without overwriting a user's files."""

import json
import os
import platform
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tbp_verify import __version__
from tbp_verify.core.errors import InputError
from tbp_verify.rendering import formats
from tbp_verify.rendering.document import Document
from tbp_verify.rendering.manifest import Manifest

FORMAT_VERSION = 1


class OutputDirectory:
    """A directory validated for one command's files, with a temporary subdirectory."""

    def __init__(self, path: Path, command: str, figure_names: Iterable[str], stem: str) -> None:
        self.path, self._command, self._stem = path, command, stem
        self._prefix = f"figures/{stem}-"
        figures = path / "figures"
        if figures.is_symlink() or figures.is_file():
            raise InputError(f"{figures} is a file or a link; move it or choose another directory")
        names = [f"{stem}.{suffix}" for suffix in ("html", "md", "json")]
        names += [f"{self._prefix}{n}.{suffix}" for n in figure_names for suffix in ("svg", "csv")]
        Manifest(path, command, stem).validate_replaceable(names)
        path.mkdir(parents=True, exist_ok=True)
        if figures.exists() and not os.access(figures, os.W_OK):
            raise InputError(f"cannot write to {figures}: Permission denied")
        self.temp_directory = Path(tempfile.mkdtemp(prefix=".tbp-verify-", dir=path))

    def write_page(self, page: Document, results: Any, run: Any) -> Path:
        """Write the HTML, Markdown, JSON and figure files, replacing those of an earlier run.

        Args:
            page: The document to render.
            results: The value of the JSON key `results`: a dataclass or a dict.
            run: Further entries for the JSON key `run`: a dataclass or a dict.

        Returns:
            The path of the HTML file.
        """
        generator = f"tbp-verify {self._command}"
        run_info = {"command": generator, "versions": _collect_versions()}
        run_info |= run if isinstance(run, dict) else asdict(run)
        stored = {"format": FORMAT_VERSION, "run": run_info, "results": results}
        json_text = json.dumps(stored, allow_nan=False, default=asdict, separators=(",", ":"))
        attachments = formats.render_attachments(page)
        texts = {self._prefix + name: text for name, text in attachments.items()}
        texts[f"{self._stem}.json"] = json_text + "\n"
        texts[f"{self._stem}.md"] = formats.render_markdown(page, generator, self._prefix)
        texts[f"{self._stem}.html"] = formats.render_html(page, generator)
        files = {name: text.encode() for name, text in texts.items()}
        with _defer_signals():
            Manifest(self.path, self._command, self._stem).replace_files(files, self.temp_directory)
        return self.path / f"{self._stem}.html"


@contextmanager
def open_output_directory(
    path: Path, command: str, figure_names: Iterable[str], stem: str = "report"
) -> Iterator[OutputDirectory]:
    """Validate and create an output directory before the work starts, so that errors come early.

    Args:
        path: The directory. If this call creates it and nothing is written, it is removed again.
        command: The name of the command that owns the files.
        figure_names: Every figure and interactive table that the page can have.
        stem: The name of the page's files, without a suffix.

    Yields:
        The directory.

    Raises:
        InputError: If it is not writable, or a file that the command did not write is in the way.
    """
    created = [parent for parent in (path, *path.parents) if not os.path.lexists(parent)]
    try:
        output_directory = OutputDirectory(path, command, figure_names, stem)
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from error
    try:
        yield output_directory
    finally:
        shutil.rmtree(output_directory.temp_directory, ignore_errors=True)
        with suppress(OSError):  # a directory that is not empty stays
            for directory in created:
                directory.rmdir()


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block has finished."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending_signals: list[int] = []
    handlers = {
        signal_number: signal.signal(
            signal_number, lambda received, _: pending_signals.append(received)
        )
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
        if pending_signals:
            signal.raise_signal(pending_signals[0])


def _collect_versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "autograd", "hypothesis", "matplotlib")}
    return {"tbp-verify": __version__, "python": platform.python_version()} | libraries


def read_report_json(path: Path, command: str) -> dict[str, Any]:
    """Return the JSON in `path`, after validating its format version and its `command`."""
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not JSON: {error}") from error
    match stored:
        case {"format": int(format_version)} if format_version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {format_version}, which is newer than this release's "
                f"{FORMAT_VERSION}; upgrade tbp-verify"
            )
        case {"format": 1, "results": dict(), "run": {"command": generator}}:
            if generator == f"tbp-verify {command}":
                return dict(stored)
    raise InputError(f"{path} is damaged, or was not written by tbp-verify {command}")

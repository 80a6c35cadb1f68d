"""Track the files that a command wrote, so that it replaces only those, and only if unmodified."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tbp_verify.core.errors import InputError

_Hashes = dict[str, list[str]]  # the accepted hashes of each file


class Manifest:
    """The hashes of one command's files in an output directory, stored in a hidden JSON file."""

    def __init__(self, directory: Path, command: str, stem: str) -> None:
        self._directory, self._generator, self._stem = directory, f"tbp-verify {command}", stem
        self._path = directory / f".tbp-verify-{command}.json"
        self._hashes = self._read_hashes() if os.path.lexists(self._path) else {}

    def validate_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` if any of `names` exists and does not match its recorded hash."""
        for name in names:
            path = self._directory / name
            if os.path.lexists(path) and not self._is_unmodified(name):
                raise InputError(
                    f"{path} was not written by {self._generator}, or has been changed since; "
                    "move it or choose another output directory"
                )

    def replace_files(self, files: dict[str, bytes], temp_directory: Path) -> None:
        """Write `files` through `temp_directory`, and delete unmodified figures that are stale."""
        for name, content in files.items():
            (temp_directory / Path(name).name).write_bytes(content)
        self.validate_replaceable(files)
        # The manifest could have been edited, so only names that match our pattern are deleted.
        figures = (
            f"figures/{path.name}" for path in self._directory.glob(f"figures/{self._stem}-*")
        )
        stale = [name for name in figures if name not in files and self._is_unmodified(name)]
        hashes = {name: [_compute_hash(content)] for name, content in files.items()}
        # If the process is killed below, each file has either its old hash or its new one.
        combined = {n: self._hashes.get(n, []) + hashes.get(n, []) for n in [*stale, *hashes]}
        self._write_hashes(combined, temp_directory)
        for name in files:
            (self._directory / name).parent.mkdir(exist_ok=True)
            os.replace(temp_directory / Path(name).name, self._directory / name)
        for name in stale:
            (self._directory / name).unlink()
        self._write_hashes(hashes, temp_directory)

    def _is_unmodified(self, name: str) -> bool:
        content = _read_regular_file(self._directory / name) if name in self._hashes else None
        return content is not None and _compute_hash(content) in self._hashes[name]

    def _read_hashes(self) -> _Hashes:
        with suppress(ValueError, RecursionError):
            match json.loads(_read_regular_file(self._path) or b""):
                case {"sha256": dict(hashes)} if all(type(v) is list for v in hashes.values()):
                    return hashes
        raise InputError(
            f"{self._path}, the manifest of {self._generator}, is damaged; "
            "choose another output directory"
        )

    def _write_hashes(self, hashes: _Hashes, temp_directory: Path) -> None:
        temp_path = temp_directory / self._path.name
        temp_path.write_text(json.dumps({"sha256": hashes}, indent=1) + "\n", encoding="utf-8")
        os.replace(temp_path, self._path)


def _compute_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_regular_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() and not path.is_symlink() else None

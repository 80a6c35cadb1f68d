"""Load an object from a user's Python file, given as `FILE.py:NAME`."""

import importlib.util
import sys
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tbp_verify.core.errors import InputError, describe_exception
from tbp_verify.core.formatting import format_list

IMPORT_DIRECTORIES: list[str] = []  # of the loaded files; workers add them to `sys.path`
_MODULE_CACHE: dict[Path, tuple[bytes, ModuleType]] = {}  # each module with its source code


def is_code_reference(text: str) -> bool:
    """Return whether an option's value refers to a Python file rather than a built-in name."""
    return text.endswith(".py") or ".py:" in text


def load_object(reference: str) -> Any:
    """Return the object `FILE.py:NAME`. The file is imported, so its main block does not run."""
    file, _, name = reference.rpartition(":")
    if not (file.endswith(".py") and name):
        raise InputError(f"{reference} does not name an object; expected FILE.py:NAME")
    module = _load_module(file)
    try:
        return attrgetter(name)(module)
    except AttributeError:
        owners = {key: getattr(value, "__module__", "") for key, value in vars(module).items()}
        defined = [key for key, owner in owners.items() if owner == module.__name__]
        raise InputError(f"{file} has no {name}; it defines {format_list(defined, 12)}") from None


def _load_module(file: str) -> ModuleType:
    """Import `file`. It is executed again only if its source has changed."""
    path = Path(file).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    if path in _MODULE_CACHE and _MODULE_CACHE[path][0] == source:
        return _MODULE_CACHE[path][1]
    original_argv, sys.argv = sys.argv, [file]  # the file may parse command-line arguments
    try:
        _MODULE_CACHE[path] = source, _execute_module(path, source)
    except SystemExit as error:
        raise InputError(
            f'{file} exits when it is imported; guard its script with `if __name__ == "__main__":`'
        ) from error
    except SyntaxError as error:
        raise InputError(f"importing {file} raised SyntaxError: {error}") from error
    except Exception as error:
        raise InputError(f"importing {file} raised {describe_exception(error)}") from error
    finally:
        sys.argv = original_argv
    return _MODULE_CACHE[path][1]


def _extend_import_path(path: Path) -> str:
    """Make the file's siblings and its package importable, and return its module name."""
    packages = list(takewhile(lambda parent: (parent / "__init__.py").is_file(), path.parents))
    for parent in map(str, (path.parents[len(packages)], path.parent)):
        if parent not in IMPORT_DIRECTORIES:
            IMPORT_DIRECTORIES.append(parent)
        if parent not in sys.path:
            sys.path.insert(0, parent)
    importlib.invalidate_caches()
    return ".".join([*(package.name for package in reversed(packages)), path.stem])


def _execute_module(path: Path, source: bytes) -> ModuleType:
    name = _extend_import_path(path)
    is_importable = "." not in path.stem and _resolves_to_path(name, path)
    if not is_importable:  # such as random.py, whose name belongs to another module
        name = f"_tbp_verify_file_{len(_MODULE_CACHE)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec  # the suffix is .py
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(source, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    if not is_importable:
        cloudpickle.register_pickle_by_value(module)
    return module


def _resolves_to_path(name: str, path: Path) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin == str(path)

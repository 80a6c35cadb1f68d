"""Validation and conversion of the arguments of `report` and `replay`."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from tbp_verify.backends.arrays import describe_value
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable
from tbp_verify.io.user_code import is_code_reference, load_object
from tbp_verify.models.architecture import Model
from tbp_verify.models.builtin import MODELS, resolve_model
from tbp_verify.reporting.analysis.report_model import ModelLike, ReportModel


def validate_path(value: Any, parameter: str) -> Path:
    """Return `value` as a `Path`, or raise an error that names `parameter`."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{parameter} must be a path, not {describe_value(value)}")
    return Path(value)


def validate_series_path(data: Any) -> Path | None:
    """Return `data` as a `Path` unless it is None."""
    if not isinstance(data, str | os.PathLike | None):
        raise InputError(
            f"data must be a file path, not {describe_value(data)}; save an array with numpy.save"
        )
    return None if data is None else Path(data)


def ensure_list(value: Any) -> list[Any]:
    """Return the items of an ordered iterable, or `[value]` for anything else, such as a set."""
    is_ordered = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping | set)
    return list(value) if is_ordered and not callable(value) else [value]


def format_columns_option(columns: Any) -> str | None:
    """Convert `columns` to the value of `--columns`, which is one CSV row."""
    if isinstance(columns, str | None):
        return columns
    keys = ensure_list(columns)
    if not keys or any(type(key) is bool or not isinstance(key, str | Integral) for key in keys):
        raise InputError(f"columns must be one or more names or numbers from 1, not {columns!r}")
    csv.writer(buffer := io.StringIO(), lineterminator="").writerow(keys)
    return buffer.getvalue()


def validate_settings(settings: Any) -> dict[str, Any]:
    """Return `settings` as a dict, with NumPy values converted so that JSON can store them."""
    if not isinstance(settings, Mapping | None):
        raise InputError(
            f"settings must be a dict such as {{'hidden': 32}}, not {describe_value(settings)}"
        )
    return {
        field: value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for field, value in (settings or {}).items()
    }


def is_file_reference(argument: Any) -> bool:
    """Return whether a model or rule argument has the form `FILE.py:NAME`."""
    return isinstance(argument, str) and is_code_reference(argument)


def load_with_name(argument: Any) -> tuple[Any, str]:
    """Return the object that a model or rule argument refers to, and the object's name."""
    if is_file_reference(argument):
        return load_object(argument), argument.rpartition(":")[2]
    return argument, escape_unprintable(getattr(argument, "__name__", type(argument).__name__))


def load_model(argument: ModelLike) -> ReportModel:
    """Resolve the `model` argument, importing its file if it is `FILE.py:NAME`."""
    model, name = load_with_name(argument)
    if callable(model):
        return ReportModel(name, model)
    if not isinstance(model, str | Model):
        raise InputError(
            "model must be a built-in model's name, a tv.Model, or a function from a Recipe to a "
            f"case, not {describe_value(model)}"
        )
    model = resolve_model(model)
    return ReportModel(model.name, model.name if MODELS.get(model.name) is model else model)

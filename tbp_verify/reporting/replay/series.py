"""Locating the series of a stored report, which holds only the file's path and a fingerprint."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from tbp_verify.core.errors import InputError
from tbp_verify.io.series.columns import read_file
from tbp_verify.io.series.reader import (
    Series,
    mask_fill_values,
    read_series,
    stack_columns,
    standardize_columns,
)
from tbp_verify.reporting.analysis.window_sampler import WindowSampler
from tbp_verify.reporting.results.run_info import Options
from tbp_verify.reporting.results.sweeps import SeriesResults


def locate_series(
    json_path: Path, stored: SeriesResults | None, options: Options, data: Path | None
) -> WindowSampler:
    """Load the series with the stored fingerprint, from `data` or else from the stored path."""
    paths: list[Path | None] = [data]  # None selects the built-in sunspot series
    if options.data and not data:
        directory = json_path.resolve().parent
        candidates = [directory / (options.data_from_out or options.data), Path(options.data)]
        candidates += [parent / options.data for parent in directory.parents]
        paths = [path for path in candidates if path.is_file()]
    for path in paths:
        for sampler in map(WindowSampler, _read_candidates(path, options.columns, stored)):
            if stored and sampler.fingerprint == stored.fingerprint:
                return sampler
    problem = f"{paths[0]} is not the report's series" if paths else f"cannot find {options.data}"
    raise InputError(f"{problem}; pass the report's original file as --data")


def _read_candidates(
    path: Path | None, columns: str | None, stored: SeriesResults | None
) -> Iterator[Series]:
    """Yield each series that a release may have read from `path`; the fingerprint selects one."""
    # Versions up to 0.2.0 ignored gaps in time, and version 0.1.0 took fill values as data.
    if path and stored:
        with suppress(InputError):
            file = read_file(path)
            by_name = {column.name: column for column in file.columns}
            names = tuple(name for name in stored.column_names or by_name if name in by_name)
            values = stack_columns(file, [by_name[name] for name in names] or file.columns)
            if stored.fill_values:
                mask_fill_values(values)
            if np.isfinite(values).all(axis=1).any() and not np.isinf(values).any():
                values = standardize_columns(values, str(path))
                yield Series(values[::-1].copy() if stored.newest_first else values, names)
    yield read_series(path, columns)

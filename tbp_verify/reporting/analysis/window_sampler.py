"""Sampling of windows from a time series, avoiding missing rows and time gaps."""

import hashlib
from functools import cache

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core.arrays import Array
from tbp_verify.io.series.reader import Series

MAX_SEQUENCE_LENGTH = 256  # steps in the longest case of a sweep


class WindowSampler:
    """Samples windows of a series. A window of T steps has T + 1 rows: inputs and a last target."""

    def __init__(self, series: Series) -> None:
        self.series = series
        rows = np.arange(len(series.values))
        stops = np.where(np.isin(rows + 1, series.gaps), rows + 1, len(rows))
        next_stop = np.minimum.accumulate(np.where(series.missing_mask, rows, stops)[::-1])[::-1]
        self._max_steps_by_start = next_stop - rows - 1
        self.max_steps = min(int(self._max_steps_by_start.max()), MAX_SEQUENCE_LENGTH)
        self.get_valid_starts = cache(self._find_valid_starts)

    def _find_valid_starts(self, steps: int) -> NDArray[np.intp]:
        return np.flatnonzero(self._max_steps_by_start >= steps)

    def sample_window(self, steps: int, seed: int) -> Array:
        """Return a window of `min(steps, self.max_steps)` steps, at an offset drawn from `seed`."""
        steps = min(steps, self.max_steps)
        rng = np.random.default_rng([seed, 5])
        start_count = len(self.series.values) - steps
        # A seed's shorter windows lie inside its longest, so a sweep changes only the length.
        position = rng.random()
        margin = min(MAX_SEQUENCE_LENGTH - steps, start_count - 1)
        start = int(position * (start_count - margin)) + int(position * (margin + 1))
        if self._max_steps_by_start[start] < steps:  # resample only windows that contain a gap
            start = int(rng.choice(self.get_valid_starts(steps)))
        return self.series.values[start : start + steps + 1]

    @property
    def fingerprint(self) -> str:
        """A hash of the series' values and gaps."""
        gaps = np.array(self.series.gaps, np.int64)
        return hashlib.sha256(self.series.values.tobytes() + gaps.tobytes()).hexdigest()[:16]

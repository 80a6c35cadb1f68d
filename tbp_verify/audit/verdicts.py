"""Summary statistics, the significance test and the verdict that every claim uses."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from tbp_verify.comparison.summaries import Quartiles, Summary

HOLDS, CONDITIONAL, FAILS, INCONCLUSIVE = "holds", "holds only when", "fails", "inconclusive"
TOLERANCE = 0.1  # the largest fraction that any claim may lose and still lose "a little"
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Spread:
    """The quartiles of the finite values, and the count of missing or non-finite values."""

    low: float | None
    median: float | None
    high: float | None
    undefined: int

    @classmethod
    def from_values(cls, values: Iterable[float | None]) -> Self:
        values = list(values)
        finite = [value for value in values if value is not None and math.isfinite(value)]
        return cls(*Quartiles.from_values(finite), len(values) - len(finite))


@dataclass(frozen=True)
class Verdict:
    """A claim's outcome, and the names of its settings grouped by finding."""

    outcome: str
    held: list[str]
    failed: list[str]
    undecided: list[str]

    @classmethod
    def from_findings(cls, findings: Mapping[str, bool | None]) -> Self:
        """Combine the claim's truth value in each setting, where None means undecided."""
        held, failed, undecided = (
            [setting for setting, finding in findings.items() if finding is truth_value]
            for truth_value in (True, False, None)
        )
        if held:
            return cls(CONDITIONAL if failed else HOLDS, held, failed, undecided)
        return cls(FAILS if failed else INCONCLUSIVE, held, failed, undecided)

    def get_finding(self, setting: str) -> bool | None:
        """Return the claim's truth value in `setting`, or None if it is undecided."""
        return True if setting in self.held else False if setting in self.failed else None


def get_median_error(summary: Summary) -> float | None:
    """Return the median error, or None if at least half of the cases are zero or overflow."""
    is_representative = 2 * (summary.zero + summary.overflow) < summary.cases
    return summary.error.median if is_representative else None


def is_within_tolerance(summary: Summary) -> bool | None:
    """Return whether the median error is at most `TOLERANCE`, or None if it is undefined."""
    error = get_median_error(summary)
    return None if error is None else error <= TOLERANCE


def compute_p_value(higher: Sequence[float | None], lower: Sequence[float | None]) -> float:
    """Test whether `higher` tends to exceed `lower`, by a paired permutation test of ranks.

    Runs with one seed share their initial weights and data, so only those runs are exchanged.
    None denotes a failed run, and ranks above every number.

    Returns:
        The exact one-sided p-value.
    """
    ranks = stats.rankdata([math.inf if value is None else value for value in (*higher, *lower)])
    result = stats.permutation_test(
        np.split(ranks, 2),
        lambda higher_ranks, _, axis: higher_ranks.sum(axis),
        n_resamples=math.inf,
        permutation_type="samples",
        alternative="greater",
    )
    return float(result.pvalue)

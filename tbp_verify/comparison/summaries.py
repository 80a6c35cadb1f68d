"""Summary statistics of divergences. Zero full gradients and overflows are only counted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from tbp_verify.comparison.divergence import Comparison, Divergence

METRIC_NAMES = ("error", "cosine", "norm_ratio", "sign_agreement")


class Quartiles(NamedTuple):
    """The quartiles of a sample, or None if it is empty."""

    lower: float | None = None
    median: float | None = None
    upper: float | None = None

    @classmethod
    def from_values(cls, values: Sequence[float | None]) -> Self:
        return cls(*compute_quartiles([value for value in values if value is not None]))


@dataclass(frozen=True)
class Summary:
    """Case counts, and the quartiles of each metric over the cases in which it is defined."""

    cases: int
    zero: int
    overflow: int
    uphill: int
    error: Quartiles
    cosine: Quartiles
    norm_ratio: Quartiles
    sign_agreement: Quartiles
    # The subset of `zero` in which only the rule's gradient is zero: a relative error of 100%.
    vanished: int = field(default=0, kw_only=True)

    @classmethod
    def from_divergences(cls, divergences: Sequence[Divergence]) -> Self:
        defined = [d for d in divergences if d.norm_ratio is not None]
        quartiles = {
            name: Quartiles.from_values([getattr(d, name) for d in defined])
            for name in METRIC_NAMES
        }
        return cls(
            len(divergences),
            sum(d.status == "zero" for d in divergences),
            sum(d.status == "overflow" for d in divergences),
            sum(d.cosine is not None and d.cosine < 0 for d in defined),
            **quartiles,
            vanished=sum(d.cosine is None for d in defined),
        )


def extract_divergence(comparison: Comparison) -> Divergence:
    """Return the metrics without the gradients, which are too large to store for many cases."""
    return Divergence(comparison.status, *(getattr(comparison, name) for name in METRIC_NAMES))


def compute_quartiles(values: Sequence[Any]) -> list[Any]:
    """Return the lower quartile, the median and the upper quartile along axis 0."""
    return list(np.quantile(values, [0.25, 0.5, 0.75], axis=0).tolist()) if values else [None] * 3


def rank_by_median_error(summaries: Mapping[str, Summary]) -> list[tuple[str, float]]:
    """Return the names with their defined median errors, in descending order."""
    errors = [(name, s.error.median) for name, s in summaries.items() if s.error.median is not None]
    return sorted(errors, key=lambda pair: pair[1], reverse=True)


def summarize_trees(trees: Sequence[Any]) -> Any:
    """Merge equally structured dicts and lists of divergences into one tree of summaries."""
    match trees[0]:
        case dict(first):
            return {key: summarize_trees([tree[key] for tree in trees]) for key in first}
        case list():
            return [summarize_trees(leaves) for leaves in zip(*trees, strict=True)]
    return Summary.from_divergences(trees)

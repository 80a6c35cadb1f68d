"""Results for individual cases: the generated cases and the worst cases."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from tbp_verify.comparison.divergence import Divergence, Status
from tbp_verify.comparison.summaries import METRIC_NAMES, Summary
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.results.cross_checks import CrossChecks


@dataclass(frozen=True)
class DivergenceColumns:
    """The divergences of many cases, with one list per field of `Divergence`."""

    status: list[Status]
    error: list[float | None]
    cosine: list[float | None]
    norm_ratio: list[float | None]
    sign_agreement: list[float | None]

    @classmethod
    def from_divergences(cls, divergences: Sequence[Divergence]) -> Self:
        names = ("status", *METRIC_NAMES)
        return cls(*([getattr(row, name) for row in divergences] for name in names))

    def get_divergence(self, index: int) -> Divergence:
        return Divergence(*(column[index] for column in vars(self).values()))

    def get_defined_values(self, metric: str) -> dict[int, float]:
        """Return `metric` by case index, omitting overflows and zero full gradients."""
        return {
            index: value
            for index, value in enumerate(getattr(self, metric))
            if None not in (value, self.norm_ratio[index])
        }

    def rank_worst_first(self, metric: Literal["error", "cosine"]) -> list[int]:
        """Return case indices by descending error or ascending cosine."""
        values = self.get_defined_values(metric)
        return sorted(values, key=values.__getitem__, reverse=metric == "error")


@dataclass(frozen=True)
class Trait:
    """A condition on a recipe field, and the fractions of cases that satisfy it."""

    field: str
    relation: Literal["is", "at least", "at most"]
    value: bool | int | float | str
    among_worst: float
    among_others: float

    @property
    def excess_frequency(self) -> float:
        return self.among_worst - self.among_others


@dataclass(frozen=True)
class WorstDecile:
    """The 10% of generated cases with the largest errors, and the traits that distinguish them."""

    cases: int
    least_error: float
    traits: list[Trait]


@dataclass(frozen=True)
class GeneratedResults:
    """One rule's results on the cases that Hypothesis generated. A case's ID is its index."""

    summary: Summary
    recipes: dict[str, list[Any]]  # one list per field of `Recipe`
    each: DivergenceColumns
    fingerprints: list[str] = field(default_factory=list)
    lossless: int | None = None  # number of cases whose error is at rounding level
    too_short: int | None = None  # number of lossless cases too short for the rule to truncate
    worst_tenth: WorstDecile | None = None

    def get_recipe(self, index: int) -> Recipe:
        return Recipe(**{name: values[index] for name, values in self.recipes.items()})


@dataclass(frozen=True)
class CaseArguments:
    """The arguments of `Case` for a single sequence, as nested lists."""

    model: str
    params: dict[str, list[Any]]
    inputs: list[list[float]]
    targets: list[list[float]]


@dataclass(frozen=True)
class StoredCase:
    """A case that can be replayed, from either its `recipe` or its `numbers`."""

    id: str
    why: str  # how the case was found
    steps: int
    status: Status
    error: float | None
    cosine: float | None
    norm_ratio: float | None
    sign_agreement: float | None
    routes: CrossChecks
    recipe: Recipe | None = None
    on_series: bool = False  # whether the recipe's weights run on a window of the series
    fingerprint: str | None = None
    numbers: CaseArguments | None = None
    full: dict[str, list[Any]] | None = None  # the gradients are stored only with `numbers`
    truncated: dict[str, list[Any]] | None = None

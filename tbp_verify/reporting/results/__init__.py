"""The result types of a report.

Field names are the keys of report.json (see docs/json.md), so they cannot be renamed. A field that
was added after version 0.1.0 needs a default, so that older files still load.
"""

from dataclasses import dataclass, field

from tbp_verify.comparison.summaries import Quartiles
from tbp_verify.models.recipes import Recipe
from tbp_verify.reporting.results.cases import GeneratedResults, StoredCase
from tbp_verify.reporting.results.causes import Causes
from tbp_verify.reporting.results.cross_checks import CrossCheckSummary
from tbp_verify.reporting.results.description import ModelDescription
from tbp_verify.reporting.results.sweeps import SeriesResults, SweepResults

BASE_REGIME = "ordinary"  # the name of the regime from which every sweep starts
ROUNDING_TOLERANCE = 1e-12  # relative differences up to this are float64 rounding


@dataclass(frozen=True)
class BiasSummary:
    """A stochastic rule's bias and noise in one regime, relative to the full gradient's norm."""

    cases: int
    draws: int  # samples of the rule per case
    detected: int  # number of cases with a significant bias
    size: Quartiles
    bound: Quartiles  # empty if any case is undecided
    noise: Quartiles
    undecided: int = 0  # number of cases whose samples support neither a bias nor a bound


@dataclass(frozen=True)
class RuleResults:
    """The results of one rule."""

    rule: str
    generated: GeneratedResults
    random: SweepResults
    series: SeriesResults | None  # None for a case factory, which creates its own sequences
    worst: list[StoredCase]
    routes: dict[str, CrossCheckSummary]  # by implementation
    own_rule: bool = False  # whether the rule is a user's function; only its name is stored
    bias: dict[str, BiasSummary] = field(default_factory=dict)  # by regime; stochastic rules only


@dataclass(frozen=True, kw_only=True)
class Results(RuleResults):
    """The results of the first rule with its `causes`, and of the `others` on the same cases."""

    model: str
    recipes: dict[str, Recipe]  # by regime
    causes: Causes
    series_causes: Causes | None = None  # only if the user passed a series
    others: list[RuleResults] = field(default_factory=list)
    description: ModelDescription = field(default_factory=ModelDescription)

    @property
    def by_rule(self) -> dict[str, RuleResults]:
        """The results of every rule, by its name."""
        return {results.rule: results for results in (self, *self.others)}

    @property
    def verified(self) -> bool:
        """Whether no cross-check found two implementations to disagree."""
        rules = self.by_rule.values()
        return not any(summary.disagree for rule in rules for summary in rule.routes.values())

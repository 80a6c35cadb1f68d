"""Results on the causes of the first rule's error, and on the baseline rules."""

from dataclasses import dataclass, field
from operator import itemgetter

from tbp_verify.comparison.lags import find_minimum_length
from tbp_verify.comparison.summaries import Summary


@dataclass(frozen=True)
class RegimeCauses:
    """The baseline rules, and the decompositions by lag and by link, in one regime."""

    rules: dict[str, Summary]
    orders: list[Summary]  # at `Causes.orders`
    windows: list[Summary]  # at `Causes.lengths`
    chunks: list[Summary]  # at `Causes.lengths`
    lag_cases: int
    lags: dict[str, list[list[float]]]  # quartiles by lag of the full, kept and dropped norms
    blame_cases: int
    blame: dict[str, list[float]]  # each link's mean share of the gradient difference, by step
    restored: dict[str, Summary] = field(default_factory=dict)  # at `Causes.restoring`
    window_errors: list[float | None] = field(default_factory=list)  # at `Causes.all_lengths`

    @property
    def link_shares(self) -> dict[str, float]:
        """Each link's mean share of the gradient difference, in descending order."""
        shares = {link: sum(by_step) for link, by_step in self.blame.items()}
        return dict(sorted(shares.items(), key=itemgetter(1), reverse=True))

    @property
    def crossover_lag(self) -> int | None:
        """The first lag at which the median dropped norm exceeds the median kept norm."""
        (_, kept, _), (_, dropped, _) = self.lags["kept"], self.lags["dropped"]
        return next((lag for lag in range(len(kept)) if dropped[lag] > kept[lag]), None)


@dataclass(frozen=True)
class Causes:
    """The causes of the first rule's error in each regime, and the rule parameters measured."""

    orders: list[int]
    lengths: list[int]  # the geometric grid of window and chunk lengths
    regimes: dict[str, RegimeCauses]
    restoring: dict[str, str] = field(default_factory=dict)  # by link: the rule that cuts the rest
    all_lengths: list[int] = field(default_factory=list)  # every window length measured

    def get_median_errors(self, regime_name: str, family: str) -> dict[int, float | None]:
        """Return the median error by rule parameter; `family` is "window", "chunk" or "order"."""
        regime = self.regimes[regime_name]
        parameters, errors = {
            "window": (self.all_lengths, regime.window_errors),
            "chunk": (self.lengths, [summary.error.median for summary in regime.chunks]),
            "order": (self.orders, [summary.error.median for summary in regime.orders]),
        }[family]
        return dict(zip(parameters, errors, strict=True))

    def find_minimum_parameter(self, regime_name: str, family: str, max_error: float) -> int | None:
        """Return the smallest parameter that meets `max_error`, as all larger ones must too."""
        errors = self.get_median_errors(regime_name, family)
        # If the report's rule is itself a window, `max_error` was summed in a different order.
        return find_minimum_length(errors, errors.get, max_error * (1 + 1e-6))

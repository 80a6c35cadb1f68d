"""Results of the controlled experiments: the regimes, and sweeps over one recipe field."""

from dataclasses import dataclass, field

from tbp_verify.comparison.summaries import Summary
from tbp_verify.reporting.results.cases import DivergenceColumns


@dataclass(frozen=True)
class RegimeResults:
    """The divergence over many draws of one regime, in total and by group of blocks."""

    all: Summary
    by_gate: dict[str, Summary]
    by_source: dict[str, Summary]  # the keys are "recurrent", "input" and "bias"
    by_block: dict[str, Summary]
    each: DivergenceColumns
    readout: Summary | None = None


@dataclass(frozen=True)
class SweepResults:
    """One rule's results in each regime, and in a sweep over each axis of the base recipe."""

    regimes: dict[str, RegimeResults]
    axes: dict[str, list[int | float]]  # the swept values of each recipe field
    sweeps: dict[str, list[Summary]]  # one summary per value in `axes`
    map: list[list[Summary]]  # indexed by forget bias, then by gain

    @property
    def regime_summaries(self) -> dict[str, Summary]:
        return {name: regime.all for name, regime in self.regimes.items()}


@dataclass(frozen=True)
class SeriesResults(SweepResults):
    """The sweep results on a time series, and how that series was read."""

    rows: int
    columns: int
    constant_columns: int
    fingerprint: str
    column_names: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    missing_rows: int = 0
    fill_values: list[float] = field(default_factory=list)  # values that were read as missing
    newest_first: bool = False
    time_columns: list[str] | None = None  # empty if the rows were taken in file order
    gaps: int = 0  # number of time gaps between consecutive rows
    skipped_lines: list[int] = field(default_factory=list)
    steps: int | None = None  # window length in the regimes
    windows: int | None = None  # number of distinct windows of that length

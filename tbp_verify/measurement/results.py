"""The result types of a measurement. Their field names are the keys in `report.json`."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tbp_verify.comparison.divergence import Divergence
from tbp_verify.gradients.steps.stops import StepStop
from tbp_verify.io.sources import Source


@dataclass(frozen=True, kw_only=True)
class Metrics(Divergence):
    """The divergence of the batches' mean gradient, with estimates for the population mean.

    Attributes:
        bias: The error without the sampling noise, or None if it is not estimable.
        low: The lower end of the 95% confidence interval of `bias`. It requires three batches.
        high: The upper end. If only this end is None, the interval is unbounded.
        doubt: The remainder bound: how much the lags that were not computed can add to `error`.
        worst_part: The parameter or part with the largest relative error.
        worst_error: The error of `worst_part`, plus its own remainder bound.
    """

    bias: float | None = None
    low: float | None = None
    high: float | None = None
    doubt: float = 0.0
    worst_part: str | None = None
    worst_error: float = 0.0

    @property
    def is_converged(self) -> bool:
        """Whether the remainder bound is too small to affect the leading digits of `error`."""
        return self.error is None or self.doubt <= self.error / 100

    @property
    def error_bound(self) -> float | None:
        """An upper bound on the error of the whole gradient and of every part, if it is defined."""
        if self.error is None or math.isnan(self.doubt):
            return None
        return max(self.error + self.doubt, self.worst_error)

    def meets_tolerance(self, tolerance: float) -> bool:
        """Return whether the error of the whole gradient is at most `tolerance`."""
        return self.error is not None and self.error + self.doubt <= tolerance

    def meets_tolerance_in_all_parts(self, tolerance: float) -> bool:
        """Return whether `error_bound` is at most `tolerance`."""
        return self.error_bound is not None and self.error_bound <= tolerance


@dataclass(frozen=True, kw_only=True)
class LengthMetrics(Metrics):
    """The metrics at one truncation length."""

    length: int


@dataclass(frozen=True, kw_only=True)
class RuleMetrics(Metrics):
    """The metrics of one rule."""

    rule: str


@dataclass(frozen=True, kw_only=True)
class PartMetrics(Metrics):
    """The metrics of one `inputs.Part` at the requested chunk length."""

    name: str
    depth: int  # the nesting level; 0 for a top-level part
    layer: int | None  # `layer` and `gate` are set only for PyTorch's built-in layers
    gate: str | None
    share: float  # the fraction of the full gradient's squared norm
    needed: int | None  # the minimum chunk length, both unshifted and averaged over shifts
    scaled_error: float | None  # after the optimizer's scaling


@dataclass(frozen=True, kw_only=True)
class Recommendation(RuleMetrics):
    """A rule that meets the tolerance both unshifted and averaged over shifts of its cuts."""

    stride: int  # the steps whose losses share one backward pass
    steps_kept: int  # the steps whose activations are in memory at once
    memory: float  # `steps_kept` divided by the requested chunk length
    time: float  # the steps computed per step of data; 1 without overlap
    deciding_part: str | None  # the parameter or part that fails at the next shorter length


@dataclass(frozen=True)
class NetworkSummary:
    """The size of the model. Only PyTorch's built-in layers set the fields after `parameters`."""

    parameters: int  # the number of trainable scalars that the metrics include
    cell: str | None = None
    depth: int | None = None
    inputs: int | None = None
    hidden: int | None = None
    outputs: int | None = None
    bias: bool | None = None
    frozen: tuple[str, ...] = ()


@dataclass(frozen=True)
class DataSummary:
    """The size of the data."""

    batches: int
    sequences: int | None  # None for a step function, whose batch axis is unknown
    steps: int  # the maximum sequence length
    median_steps: float
    every: int  # the segment length


class LengthRange(NamedTuple):
    """The minimum length at the lower and at the upper ends of the confidence intervals."""

    shortest: int | None
    longest: int | None


@dataclass(frozen=True)
class MinimumLengths:
    """The minimum chunk and window lengths that meet the tolerance in every part."""

    chunk: int
    window: int | None
    chunk_range: LengthRange | None
    window_range: LengthRange | None
    is_limited_by_longest: bool  # whether a shorter chunk failed only by its remainder bound


@dataclass(frozen=True)
class LengthCurves:
    """The metrics of each truncation scheme, in ascending order of length."""

    chunk: list[LengthMetrics]
    window: list[LengthMetrics]
    shifted: list[LengthMetrics]  # chunks, averaged over shifts of the cuts


@dataclass(frozen=True)
class MeasurementResults:
    """All numbers of a measurement."""

    source: Source
    network: NetworkSummary
    states: list[str]  # the states that are detached at a chunk boundary
    data: DataSummary
    tolerance: float
    asked: LengthMetrics  # at the requested chunk length
    scaled: Metrics | None  # `asked` after the optimizer's scaling
    assumed_optimizer: str | None  # the transformation that was assumed for a bare Optax state
    unseen: Metrics | None  # of the paths longer than a chunk; None if every > 1
    cuts: Metrics | None  # of the shorter paths that cross a chunk boundary; None if every > 1
    needed: MinimumLengths
    remedies: list[Recommendation]  # in ascending order of cost
    norm: float  # of the mean full gradient
    noise: float | None  # the standard deviation of one batch's full gradient, divided by `norm`
    rounding_floor: float
    curves: LengthCurves
    parts: list[PartMetrics]  # one for each key of `AnalysisInput.parts`
    rules: list[RuleMetrics]
    stops: list[StepStop]  # the stop-gradients inside the step, measured on the first batch

    @property
    def is_truncated(self) -> bool:
        """Whether the requested chunk length is less than the sequence length."""
        return self.asked.length < self.data.steps

    @property
    def shift_averaged(self) -> LengthMetrics | None:
        """The metrics at the requested chunk length, averaged over shifts of the cuts."""
        return {point.length: point for point in self.curves.shifted}.get(self.asked.length)

    @property
    def break_even_batch_count(self) -> float | None:
        """The number of batches at which the noise of their mean equals the bias."""
        return (self.noise / self.asked.bias) ** 2 if self.noise and self.asked.bias else None

"""The training tasks, each with its error metric, baselines and hyperparameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from tbp_verify.audit import sequences
from tbp_verify.audit.sequences import Batch
from tbp_verify.core.arrays import Array

type Split = Literal["training", "validation", "test"]
type Baselines = Mapping[str, Callable[[Batch], Array]]  # predictors; the first sets the goal

BENCHMARK_MIN_LENGTH, XOR_MIN_LENGTH = 100, 30
FIRST_YEAR, CONTEXT_YEARS, AR_ORDER = 1700, 24, 9
SPLIT_YEARS: dict[Split, range] = {
    "training": range(FIRST_YEAR + CONTEXT_YEARS, 1921),
    "validation": range(1921, 1956),
    "test": range(1956, 2009),
}
_INPUT_SCALE, _OUTPUT_SCALE = 50, 250  # sunspots per unit of the input and of the sigmoid output


@dataclass(frozen=True)
class Task:
    """A data distribution, with the network and the training settings that all rules share."""

    name: str
    sample_batch: Callable[[Generator, int, Split], Batch]
    baselines: Baselines
    loss: str = "cross-entropy"
    error_scale: float = 1.0  # converts a root mean square error to the task's own unit
    goal: float = 0.2  # the fraction of the first baseline's error at which the task is learned
    model: str = "tbp-lstm"
    hidden: int = 8
    forget_bias: float = 5.0
    input_bias: float = -3.0
    update_count: int = 400

    def compute_error(self, outputs: Array, batch: Batch) -> float:
        """Return the root mean square error or the misclassification rate; NaN on overflow."""
        predictions, targets = outputs[batch.metric_mask > 0], batch.targets[batch.metric_mask > 0]
        if not np.isfinite(predictions).all():
            return np.nan
        if self.loss == "squared":
            return self.error_scale * float(np.sqrt(np.mean((predictions - targets) ** 2)))
        return float(np.mean(predictions.argmax(axis=-1) != targets.argmax(axis=-1)))


def _ignore_split(
    generator: Callable[..., Batch], *arguments: int
) -> Callable[[Generator, int, Split], Batch]:
    """Adapt a generator of synthetic sequences, whose splits all have one distribution."""
    return lambda rng, batch_size, _: generator(*arguments, rng, batch_size)


def _sample_sunspots(series: Array, rng: Generator, batch_size: int, split: Split) -> Batch:
    """Return windows that end in `split`: a random sample for training, and otherwise all."""
    split_years = np.array(SPLIT_YEARS[split])
    years = rng.choice(split_years, batch_size) if split == "training" else split_years
    windows = series[years - FIRST_YEAR + np.arange(-CONTEXT_YEARS, 1)[:, None]]
    metric_mask = np.zeros((CONTEXT_YEARS, len(years)))
    metric_mask[-1] = 1
    inputs, targets = windows[:-1] / _INPUT_SCALE - 1, _scale_to_output(windows[1:])
    return Batch(inputs, targets, np.ones_like(metric_mask), metric_mask)


def _scale_to_output(sunspots: Array) -> Array:
    return 0.1 + sunspots / _OUTPUT_SCALE


def _predict_persistence(batch: Batch) -> Array:
    return _scale_to_output((batch.inputs + 1) * _INPUT_SCALE)


def _predict_autoregression(series: Array, batch: Batch) -> Array:
    """Forecast the last step with a linear model fitted to the training years by least squares."""
    training_series = _scale_to_output(series[: SPLIT_YEARS["training"].stop - FIRST_YEAR, 0])
    windows = sliding_window_view(training_series, AR_ORDER + 1)
    design_matrix = np.column_stack([windows[:, :-1], np.ones(len(windows))])
    *coefficients, intercept = np.linalg.lstsq(design_matrix, windows[:, -1])[0]
    forecast = np.tensordot(coefficients, _predict_persistence(batch)[-AR_ORDER:], 1) + intercept
    return np.broadcast_to(forecast, batch.targets.shape)


def _make_constant_baseline(*output: float) -> Baselines:
    return {"constant answer": lambda batch: np.broadcast_to(output, batch.targets.shape)}


def make_benchmark_tasks(sunspots: Array) -> list[Task]:
    """Return the tasks of claim 1. `sunspots` has one row per year from `FIRST_YEAR`."""
    adding = _ignore_split(sequences.sample_adding, BENCHMARK_MIN_LENGTH)
    temporal_order = _ignore_split(sequences.sample_temporal_order, BENCHMARK_MIN_LENGTH)
    xor = _ignore_split(sequences.sample_delayed_xor, XOR_MIN_LENGTH)
    forecasters: Baselines = {
        "last year's value": _predict_persistence,
        f"AR({AR_ORDER})": partial(_predict_autoregression, sunspots),
    }
    return [
        Task("adding", adding, _make_constant_baseline(0.5), "squared", error_scale=4),
        Task("temporal order", temporal_order, _make_constant_baseline(1, 0, 0, 0)),
        Task("delayed XOR", xor, _make_constant_baseline(1, 0), hidden=12, update_count=600),
        Task(
            "embedded Reber",
            _ignore_split(sequences.sample_embedded_reber),
            _make_constant_baseline(*(symbol == "T" for symbol in sequences.REBER_SYMBOLS)),
            hidden=12,
            forget_bias=3,
            input_bias=-1,
            update_count=300,
        ),
        Task(
            "sunspots",
            partial(_sample_sunspots, sunspots),
            forecasters,
            "squared",
            error_scale=_OUTPUT_SCALE,
            goal=0.8,
            hidden=12,
            forget_bias=1,
            input_bias=0,
            update_count=300,
        ),
    ]


def make_recall_task(name: str, lag: int) -> Task:
    """Return the task of recalling a bit after `lag` steps of noise."""
    sample_batch = _ignore_split(sequences.sample_recall, lag)
    return Task(name, sample_batch, _make_constant_baseline(1, 0), update_count=150)

"""One training run by the protocol of Hochreiter and Schmidhuber (1997), experiments 4 and 6a."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from tbp_verify.audit.sequences import Batch, sample_adding, sample_temporal_order
from tbp_verify.audit.sgd import run_sgd
from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.models.builtin import MODELS

MODEL, CELL_COUNT, MIN_LENGTH = MODELS["lstm-1997"], 4, 100
LEARNING_RATE = 0.5
INITIAL_WEIGHT_BOUND = 0.1
STOPPING_WINDOW = 2000  # the number of recent sequences that the stopping criterion evaluates
TEST_SET_SIZE = 2560
SATURATION_MARGIN = 0.1  # a target this close to 0 or 1 requires a saturated sigmoid


@dataclass(frozen=True)
class PublishedResult:
    """The paper's number of runs, and its means over those runs."""

    runs: int
    sequences: int  # training sequences until the stopping criterion held
    wrong: int  # incorrect test sequences


@dataclass(frozen=True)
class Experiment:
    """One experiment. A sequence's error is the largest absolute error of its final outputs."""

    name: str
    sample_batch: Callable[[Generator, int], Batch]
    input_biases: tuple[float, float]  # the initial bias of each memory block's input gate
    tolerance: float  # a sequence with a smaller error is correct
    mean_error_threshold: float  # training may stop when the mean error is smaller
    published: PublishedResult


# The published results are from the paper's tables 7 and 9.
EXPERIMENTS = (
    Experiment(
        "adding",
        partial(sample_adding, MIN_LENGTH),
        input_biases=(-3, -6),
        tolerance=0.04,
        mean_error_threshold=0.01,
        published=PublishedResult(runs=10, sequences=74_000, wrong=1),
    ),
    Experiment(
        "temporal order",
        partial(sample_temporal_order, MIN_LENGTH),
        input_biases=(-2, -4),
        tolerance=0.3,
        mean_error_threshold=0.1,
        published=PublishedResult(runs=20, sequences=31_390, wrong=1),
    ),
)


@dataclass(frozen=True)
class ProtocolRun:
    """One run. Each `*_after` is the sequence count when a condition first held, or None."""

    seed: int
    low_error_after: int | None
    all_right_after: int | None
    stopped_after: int | None  # both conditions at once
    wrong: int  # incorrect test sequences, after stopping or at the sequence limit
    wrong_at_extremes: int  # those with a target within `SATURATION_MARGIN` of 0 or 1
    test_error: float
    curve: list[float]  # the mean error of each `STOPPING_WINDOW` training sequences


class StoppingCriterion:
    """Records the sequence count at which each stopping condition first holds."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment, self._sequence_count, self._recent_errors = experiment, 0, np.empty(0)
        self.first_met: dict[str, int] = {}

    def record_errors(self, errors: Array) -> None:
        """Append the next sequences' errors. The first call needs `STOPPING_WINDOW` or more."""
        self._sequence_count += len(errors)
        errors = np.concatenate([self._recent_errors, errors])
        self._recent_errors = errors[1 - STOPPING_WINDOW :]
        windows = sliding_window_view(errors, STOPPING_WINDOW)
        window_ends = np.arange(self._sequence_count - len(windows), self._sequence_count) + 1
        is_low = windows.mean(axis=1) < self._experiment.mean_error_threshold
        is_correct = windows.max(axis=1) < self._experiment.tolerance
        conditions = {"low_error": is_low, "all_right": is_correct, "stopped": is_low & is_correct}
        for name, holds in conditions.items():
            if holds.any():
                self.first_met.setdefault(name, int(window_ends[holds.argmax()]))


def initialize_params(experiment: Experiment, rng: Generator) -> Blocks:
    """Sample uniform weights, and set the input gates' biases to the paper's values."""
    batch = experiment.sample_batch(rng, 1)
    shapes = MODEL.shapes(batch.inputs.shape[-1], CELL_COUNT, batch.targets.shape[-1])
    bound = INITIAL_WEIGHT_BOUND
    params = {name: rng.uniform(-bound, bound, shape) for name, shape in shapes.items()}
    return params | {"input.bias": np.array(experiment.input_biases, float)}


def _train_on_batch(
    params: Blocks, rule: str, learning_rate: float, batch: Batch, count: int | None = None
) -> tuple[Blocks, Array]:
    """Train on the first `count` sequences; return the parameters and the pre-update errors."""
    inputs, targets = batch.inputs[:, :count], batch.targets[0, :count]
    lengths = batch.lengths[:count]
    params, outputs = run_sgd(MODEL, params, rule, learning_rate, inputs, lengths, targets)
    # A NaN output counts as 1, the largest error that a sigmoid output can have.
    return params, np.nan_to_num(np.abs(outputs - targets).max(axis=-1), nan=1)


def run_protocol(experiment: Experiment, rule: str, seed: int, max_sequences: int) -> ProtocolRun:
    """Train and test one network. The seed alone determines the initial weights and all data."""
    weights_rng, training_rng, test_rng = np.random.default_rng(seed).spawn(3)
    params = initialize_params(experiment, weights_rng)
    criterion, curve = StoppingCriterion(experiment), []
    for offset in range(0, max_sequences, STOPPING_WINDOW):
        batch, previous_params = experiment.sample_batch(training_rng, STOPPING_WINDOW), params
        params, errors = _train_on_batch(previous_params, rule, LEARNING_RATE, batch)
        criterion.record_errors(errors)
        curve.append(float(errors.mean()))
        if stop := criterion.first_met.get("stopped"):
            # The criterion held partway through the batch: recompute the parameters at that point.
            params, _ = _train_on_batch(previous_params, rule, LEARNING_RATE, batch, stop - offset)
            break

    test_set = experiment.sample_batch(test_rng, TEST_SET_SIZE)
    _, errors = _train_on_batch(params, rule, learning_rate=0, batch=test_set)
    missed_targets = test_set.targets[0, errors >= experiment.tolerance]
    is_saturated = np.minimum(missed_targets, 1 - missed_targets) < SATURATION_MARGIN
    return ProtocolRun(
        seed,
        low_error_after=criterion.first_met.get("low_error"),
        all_right_after=criterion.first_met.get("all_right"),
        stopped_after=criterion.first_met.get("stopped"),
        wrong=len(missed_targets),
        wrong_at_extremes=int(is_saturated.all(axis=1).sum()),
        test_error=float(errors.mean()),
        curve=curve,
    )

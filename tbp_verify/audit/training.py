"""One training run: a task, a rule, a learning rate and a seed."""

from dataclasses import dataclass, field
from math import isfinite
from typing import NamedTuple

import numpy as np

from tbp_verify.audit.instrumentation import compute_activations, compute_outputs
from tbp_verify.audit.plan import NotesPlan
from tbp_verify.audit.sequences import Batch
from tbp_verify.audit.tasks import Task
from tbp_verify.comparison.divergence import Divergence, compare
from tbp_verify.comparison.summaries import extract_divergence
from tbp_verify.core.arrays import Array, Blocks, compute_norm, flatten_blocks
from tbp_verify.gradients import compute_gradients
from tbp_verify.models.case import Case
from tbp_verify.models.recipes import Recipe

BATCH_SIZE = 16
MAX_GRADIENT_NORM = 1.0
ADAM_BETAS = (0.9, 0.99)
DECAY_FRACTION = 0.25  # the final fraction of the updates, in which the learning rate falls to 0


class RunConfig(NamedTuple):
    """The inputs of one training run."""

    task: Task
    rule: str
    learning_rate: float
    seed: int
    plan: NotesPlan


@dataclass
class RunResult:
    """The measurements of one run. Each list has an entry per checkpoint until the run diverges."""

    validation_errors: list[float] = field(default_factory=list)
    test_errors: list[float] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)
    baseline_errors: dict[str, float] = field(default_factory=dict)
    # By gate, on the last batch. The peak is that of each sequence, averaged over the batch.
    mean_activations: dict[str, float] = field(default_factory=dict)
    peak_activations: dict[str, float] = field(default_factory=dict)
    diverged: bool = True

    @property
    def baseline_error(self) -> float:
        """The test error of the task's first baseline."""
        return next(iter(self.baseline_errors.values()))

    @property
    def error(self) -> float | None:
        """The test error at the last checkpoint with the lowest validation error."""
        if self.diverged:
            return None
        return self.test_errors[-1 - int(np.argmin(self.validation_errors[::-1]))]


class Adam:
    """The Adam optimizer on a flat gradient, with a learning rate of 1."""

    def __init__(self) -> None:
        self._step_count, self._first_moment, self._second_moment = 0, np.zeros(1), np.zeros(1)

    def compute_direction(self, gradient: Array) -> Array:
        """Update the moments with `gradient`, and return the bias-corrected ascent direction."""
        beta1, beta2 = ADAM_BETAS
        self._step_count += 1
        self._first_moment = beta1 * self._first_moment + (1 - beta1) * gradient
        self._second_moment = beta2 * self._second_moment + (1 - beta2) * gradient**2
        scale = np.sqrt(self._second_moment / (1 - beta2**self._step_count)) + 1e-8
        direction: Array = self._first_moment / (1 - beta1**self._step_count) / scale
        return direction


def list_checkpoints(task: Task, plan: NotesPlan) -> list[int]:
    """Return the update counts at which a run is evaluated."""
    interval = max(1, round(task.update_count * plan.effort / plan.checkpoints))
    return [interval * index for index in range(plan.checkpoints + 1)]


def _initialize_params(task: Task, batch: Batch, seed: int) -> Blocks:
    params = Recipe(
        task.model,
        hidden=task.hidden,
        inputs=batch.inputs.shape[-1],
        outputs=batch.targets.shape[-1],
        forget_bias=task.forget_bias,
        seed=seed,
    ).params()
    return {name: w + task.input_bias * (name == "input.bias") for name, w in params.items()}


def _apply_update(params: Blocks, update: Array) -> Blocks:
    parts = np.split(update, np.cumsum([block.size for block in params.values()])[:-1])
    pairs = zip(params.items(), parts, strict=True)
    return {name: block + part.reshape(block.shape) for (name, block), part in pairs}


def _make_case(task: Task, params: Blocks, batch: Batch) -> Case:
    mask = batch.loss_mask / BATCH_SIZE
    return Case(task.model, params, batch.inputs, batch.targets, loss=task.loss, mask=mask)


def train_network(config: RunConfig) -> RunResult:
    """Train one network. The seed alone determines the initial weights and all data."""
    task, rule, learning_rate, seed, plan = config
    # `Recipe` uses the streams below 5.
    training_rng, validation_rng, test_rng = (np.random.default_rng([seed, n]) for n in (5, 6, 7))
    validation_set = task.sample_batch(validation_rng, plan.held_out, "validation")
    test_set = task.sample_batch(test_rng, plan.held_out, "test")
    params, optimizer = _initialize_params(task, test_set, seed), Adam()
    checkpoints, result = list_checkpoints(task, plan), RunResult()
    for name, predict in task.baselines.items():
        result.baseline_errors[name] = task.compute_error(predict(test_set), test_set)

    for step in range(checkpoints[-1] + 1):
        batch = task.sample_batch(training_rng, BATCH_SIZE, "training")
        case = _make_case(task, params, batch)
        if step in checkpoints:
            validation_error, test_error = (
                task.compute_error(compute_outputs(_make_case(task, params, data)), data)
                for data in (validation_set, test_set)
            )
            if not (isfinite(validation_error) and isfinite(test_error)):
                return result
            result.validation_errors.append(validation_error)
            result.test_errors.append(test_error)
            result.divergences.append(extract_divergence(compare(case, rule)))
        gradient = flatten_blocks(compute_gradients(case, [rule])[0], params)
        if not isfinite(gradient_norm := compute_norm(gradient)):
            return result
        step_size = learning_rate * min(1, (1 - step / checkpoints[-1]) / DECAY_FRACTION)
        clipped_gradient = gradient / max(1, gradient_norm / MAX_GRADIENT_NORM)
        params = _apply_update(params, -step_size * optimizer.compute_direction(clipped_gradient))

    is_unpadded = (np.arange(case.steps)[:, None] < batch.lengths)[..., None]
    for gate, activations in compute_activations(case).items():
        peaks = activations.max(axis=(0, 2), where=is_unpadded, initial=-1)
        result.mean_activations[gate] = float(activations.mean(where=is_unpadded))
        result.peak_activations[gate] = float(peaks.mean())
    result.diverged = False
    return result

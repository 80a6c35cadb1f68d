"""The parameter values at which a gradient is checked."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from tbp_verify.checker.finite_differences.vectors import add_scaled, compute_rms, sample_like
from tbp_verify.core.arrays import Array, Blocks
from tbp_verify.core.rng import create_rng

type PointKind = Literal["given", "fresh", "near_linear", "saturated", "low_gain", "long_memory"]


class _Distribution(NamedTuple):
    kind: PointKind
    matrix_gain: float
    vector_std: float


_DISTRIBUTIONS = [
    _Distribution("fresh", 1.0, 0.5),
    # Makes a plain RNN nearly linear and, with a signed permutation added, orthogonal.
    _Distribution("near_linear", 0.03, 0.02),
    # Saturates the gates with large biases, or with a high gain.
    _Distribution("saturated", 1.0, 2.5),
    _Distribution("saturated", 2.0, 0.3),
    # Fallbacks for when the others overflow or are chaotic.
    _Distribution("low_gain", 0.6, 0.25),
    _Distribution("low_gain", 0.3, 0.1),
    _Distribution("low_gain", 0.1, 0.03),
]
_LONG_MEMORY = _Distribution("long_memory", 0.1, 0.05)
_LONG_MEMORY_POINT_COUNT = 24  # one in ten gives a single LSTM unit a long memory
_MAX_FUSED_GATES = 4
LARGE_PERTURBATION = 0.1  # measurably changes every quantity that depends on the weights


def is_matrix(block: Array) -> bool:
    """Return whether more than one axis of `block` is longer than 1."""
    return sum(size > 1 for size in block.shape) > 1


def _compute_unit_gain_std(block: Array) -> float:
    """Return the standard deviation that gives `block` a gain of about 1, transposed or not."""
    if not is_matrix(block) or not block.size:
        return 1.0
    longest_axis = max(block.shape)
    return 1 / math.sqrt(max(block.size / longest_axis, longest_axis / _MAX_FUSED_GATES))


@dataclass(frozen=True, eq=False)
class Point:
    """Values of all the blocks, with the seed of the random directions that are used there."""

    blocks: Blocks
    kind: PointKind
    seed: tuple[int, ...]

    @cached_property
    def scales(self) -> dict[str, float]:
        """For each block, the change in its entries over which the loss becomes nonlinear."""
        return {k: max(_compute_unit_gain_std(v), compute_rms(v)) for k, v in self.blocks.items()}

    def replace_blocks(self, blocks: Blocks) -> Point:
        """Return a copy with new values for `blocks`, and a new seed."""
        return replace(self, blocks=self.blocks | blocks, seed=(*self.seed, 1))

    def perturb_blocks(self, distance: float, sample_index: int = 0) -> Point:
        """Return a copy with each entry moved at random by up to `distance` times its scale."""
        uniform = partial(create_rng(sample_index, f"nudge from {self.seed}").uniform, -1, 1)
        offsets = {k: self.scales[k] * sample_like(v, uniform) for k, v in self.blocks.items()}
        return self.replace_blocks(add_scaled(self.blocks, offsets, distance))

    def describe_kind(self, noun: str = "weights") -> str:
        """Return the phrase for this point in a message."""
        return f"the given {noun}" if self.kind == "given" else f"fresh {noun}"


def _sample_blocks(given: Point, distribution: _Distribution, rng: np.random.Generator) -> Blocks:
    """Sample blocks with the shapes and dtypes of the `given` ones."""
    kind, matrix_gain, vector_std = distribution
    blocks = {}
    for name, block in given.blocks.items():
        std = matrix_gain * _compute_unit_gain_std(block) if is_matrix(block) else vector_std
        blocks[name] = sample_like(block, partial(rng.normal, 0, std))
        if kind == "near_linear" and block.ndim == 2 and len(block) == len(block.T):
            size = len(block)
            blocks[name][np.arange(size), rng.permutation(size)] += rng.choice([-1, 1], size)
    return blocks


def sample_points(given: Point, kind: PointKind) -> Iterator[Point]:
    """Yield one random point for each distribution of this `kind`."""
    for index, distribution in enumerate(_DISTRIBUTIONS, start=2):
        if distribution.kind == kind:
            rng = np.random.default_rng((*given.seed, 0, index))
            yield Point(_sample_blocks(given, distribution, rng), kind, (*given.seed, index))


def sample_long_memory_points(given: Point, steps: int) -> Iterator[Point]:
    """Yield points at which some units may retain their state for `steps` steps.

    The matrices are small. At the first point, the vectors' entries are decay factors near 1. At
    the others, each entry is near 0, or is a bias that holds a gate open or closed for that long.
    """
    bias = math.log(steps) + 1
    first_index = len(_DISTRIBUTIONS) + 2  # the seeds continue those of `sample_points`
    for index in range(first_index, first_index + _LONG_MEMORY_POINT_COUNT):
        rng = np.random.default_rng((*given.seed, 0, index))
        blocks = _sample_blocks(given, _LONG_MEMORY, rng)
        for name, block in blocks.items():
            if is_matrix(block):
                continue
            if index == first_index or np.iscomplexobj(block):
                blocks[name] = np.asarray(np.sign(block) * (1 - 1 / steps))
            else:
                biases = rng.choice([-bias, 0, 0, bias, bias], block.shape)
                blocks[name] = np.asarray(block + biases)
        yield Point(blocks, "long_memory", (*given.seed, index))

"""Vector operations on named blocks. A complex entry counts as two real entries."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tbp_verify.core.arrays import Array, Blocks, compute_norm


def compute_total_norm(blocks: Blocks) -> float:
    """Return the Euclidean norm of all the blocks together."""
    return math.hypot(*map(compute_norm, blocks.values()))


def compute_rms(values: Array | list[float]) -> float:
    """Return the root mean square of `values`, or 0 if there are none."""
    return compute_norm(np.asarray(values)) / math.sqrt(np.size(values) or 1)


def dot_arrays(first: Array, second: Array) -> float:
    """Return the real inner product of two arrays."""
    return float(np.vdot(first, second).real)


def dot_blocks(blocks: Blocks, direction: Blocks) -> float:
    """Return the real inner product over the blocks that `direction` has."""
    return sum(dot_arrays(blocks[name], part) for name, part in direction.items())


def add_scaled(blocks: Blocks, direction: Blocks, scale: float) -> Blocks:
    """Return `blocks + scale * direction`. Blocks that `direction` lacks are unchanged."""
    return blocks | {name: blocks[name] + scale * part for name, part in direction.items()}


def count_real_entries(block: Array) -> int:
    """Return the dimension of `block` as a real vector."""
    return block.size * (1 + np.iscomplexobj(block))


def sample_like(block: Array, sampler: Callable[[int], Any]) -> Array:
    """Return an array with the shape and dtype of `block`, filled from `sampler(count)`."""
    return np.asarray(sampler(count_real_entries(block))).view(block.dtype).reshape(block.shape)


def compute_ratio(numerator: float, denominator: float) -> float:
    """Return the absolute ratio, which is infinite if `denominator` is 0."""
    return abs(numerator / denominator) if denominator else math.inf

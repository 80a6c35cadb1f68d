"""Generators of synthetic sequences. Adding and temporal order follow the 1997 paper."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from tbp_verify.core.arrays import Array

type IntArray = NDArray[np.int64]

ORDER_SYMBOLS = "abcdXYEB"
REBER_SYMBOLS = "BTPSXVE"
FIRST_MARKER_STEPS = 10  # the first of two markers is within this many steps of the start
# For each state of the Reber grammar, two equally likely (symbol, next state) pairs.
_REBER_TRANSITIONS = (
    (("T", 1), ("P", 2)),
    (("S", 1), ("X", 3)),
    (("T", 2), ("V", 4)),
    (("X", 2), ("S", 5)),
    (("P", 3), ("V", 5)),
)


class Batch(NamedTuple):
    """Padded sequences and their targets, with time as the first axis."""

    inputs: Array
    targets: Array
    loss_mask: Array  # (T, B): the steps that have a loss
    metric_mask: Array  # (T, B): the steps at which the task's error is measured

    @property
    def lengths(self) -> IntArray:
        """The unpadded lengths. Each sequence ends at its last loss."""
        lengths: IntArray = len(self.loss_mask) - (self.loss_mask[::-1] > 0).argmax(axis=0)
        return lengths


def get_max_length(min_length: int) -> int:
    """Return the upper bound of the sequence length, which is 10% above `min_length`."""
    return min_length + min_length // 10


def _sample_lengths(min_length: int, rng: Generator, batch_size: int) -> IntArray:
    return rng.integers(min_length, get_max_length(min_length), batch_size, endpoint=True)


def _make_last_step_batch(inputs: Array, lengths: IntArray, targets: Array) -> Batch:
    """Return a batch with one loss per sequence, at its last unpadded step."""
    mask = 1.0 * (np.arange(1, len(inputs) + 1)[:, None] == lengths)
    return Batch(inputs, np.broadcast_to(targets, (len(inputs), *targets.shape)), mask, mask)


def _sample_markers(min_length: int, rng: Generator, batch_size: int) -> Array:
    """Mark one step near the start of each sequence, and another in its first half."""
    first = rng.integers(FIRST_MARKER_STEPS, size=batch_size)
    second = rng.integers(min_length // 2 - 1, size=batch_size)
    markers = np.zeros((get_max_length(min_length), batch_size))
    markers[[first, second + (second >= first)], np.arange(batch_size)] = 1
    return markers


def sample_adding(min_length: int, rng: Generator, batch_size: int) -> Batch:
    """Sample sequences whose target is the sum of two marked values, scaled to [0, 1]."""
    lengths = _sample_lengths(min_length, rng, batch_size)
    markers = _sample_markers(min_length, rng, batch_size)
    values = rng.uniform(-1, 1, markers.shape)
    values[0, markers[0] == 1] = 0
    targets = 0.5 + (values * markers).sum(axis=0)[:, None] / 4
    markers[0, markers[0] == 0] = markers[lengths - 1, np.arange(batch_size)] = -1
    return _make_last_step_batch(np.stack([values, markers], axis=-1), lengths, targets)


def get_order_symbol_ranges(min_length: int) -> list[tuple[int, int]]:
    """Return the inclusive range of 1-based steps for each of the two X or Y symbols."""
    return [(min_length * tenths // 10, min_length * (tenths + 1) // 10) for tenths in (1, 5)]


def sample_temporal_order(min_length: int, rng: Generator, batch_size: int) -> Batch:
    """Sample sequences whose class is the order of two symbols in noise: XX, XY, YX or YY."""
    lengths, columns = _sample_lengths(min_length, rng, batch_size), np.arange(batch_size)
    codes = rng.integers(ORDER_SYMBOLS.index("X"), size=(get_max_length(min_length), batch_size))
    codes[0], codes[lengths - 1, columns] = ORDER_SYMBOLS.index("E"), ORDER_SYMBOLS.index("B")
    is_y = rng.integers(2, size=(2, batch_size))
    for (first, last), bits in zip(get_order_symbol_ranges(min_length), is_y, strict=True):
        codes[rng.integers(first - 1, last, batch_size), columns] = ORDER_SYMBOLS.index("X") + bits
    inputs = np.eye(len(ORDER_SYMBOLS)).take(codes, axis=0)
    return _make_last_step_batch(inputs, lengths, np.eye(4)[2 * is_y[0] + is_y[1]])


def sample_delayed_xor(min_length: int, rng: Generator, batch_size: int) -> Batch:
    """Sample sequences of random bits whose class is the XOR of the two marked bits."""
    lengths = _sample_lengths(min_length, rng, batch_size)
    markers = _sample_markers(min_length, rng, batch_size)
    bits = rng.choice([-1, 1], markers.shape)
    labels = ((bits * markers).sum(axis=0) == 0).astype(int)
    return _make_last_step_batch(np.stack([bits, markers], axis=-1), lengths, np.eye(2)[labels])


def sample_recall(lag: int, rng: Generator, batch_size: int) -> Batch:
    """Sample sequences of one marked bit, which is the class, and `lag` steps of noise."""
    values, markers = rng.normal(size=(lag + 1, batch_size)), np.zeros((lag + 1, batch_size))
    bits = rng.integers(2, size=batch_size)
    values[0], markers[0] = 2 * bits - 1, 1
    inputs = np.stack([values, markers], axis=-1)
    return _make_last_step_batch(inputs, np.full(batch_size, lag + 1), np.eye(2)[bits])


def _sample_reber_string(rng: Generator) -> str:
    branch, inner_string, state = "TP"[rng.random() < 0.5], "", 0
    while state < len(_REBER_TRANSITIONS):
        symbol, state = _REBER_TRANSITIONS[state][rng.random() < 0.5]
        inner_string += symbol
    return f"B{branch}B{inner_string}E{branch}E"


def sample_embedded_reber(rng: Generator, batch_size: int) -> Batch:
    """Sample next-symbol predictions, scored on the penultimate symbol, a repeat of the second."""
    strings = [_sample_reber_string(rng) for _ in range(batch_size)]
    lengths = np.array([len(string) for string in strings])
    padded = [string.ljust(lengths.max(), "E") for string in strings]
    codes = [[REBER_SYMBOLS.index(symbol) for symbol in string] for string in padded]
    one_hot = np.eye(len(REBER_SYMBOLS))[np.transpose(codes)]
    remaining = lengths - np.arange(1, len(one_hot))[:, None]  # includes the predicted symbol
    return Batch(one_hot[:-1], one_hot[1:], 1.0 * (remaining > 0), 1.0 * (remaining == 2))

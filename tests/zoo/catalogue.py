"""The injected faults with their expected verdicts, and random correct programs."""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from zoo.kernels import CHUNK_LENGTH, KERNELS
from zoo.network import LATE_FAULT_ONSET, Network

RECURRENT_BLOCKS = ("Wx", "Wh", "b")
# These signatures describe when or where a gradient is wrong. All the others identify a cause.
OBSERVATIONS = {"within-step", "between-steps", "late", "faint", "some-lengths", "unrepeatable"}
OBSERVATIONS |= {"rescaled", "zero-at-first-step"}


class Fault(NamedTuple):
    """A fault in a network that should compute full BPTT, and its expected verdict."""

    name: str
    cells: tuple[str, ...]
    signature: str | None
    wrong: tuple[str, ...] | None = RECURRENT_BLOCKS  # None where it depends on the seed
    computes: str | None = None
    steps: int = 6
    entry: tuple[int, int] | None = None
    other_causes: tuple[str, ...] = ()  # other signatures that correctly describe the fault

    def make_program(self, cell, seed=0, **options):
        return make_faulty_program([self], cell, seed, **options)

    @property
    def causes(self):
        rules = {"mixed-rules", "path-weights"} if self.computes else set()
        return {self.signature, *self.other_causes, *rules} - OBSERVATIONS - {None}

    def assert_detected(self, verdict):
        assert (verdict.status, verdict.computes) == ("fail", self.computes), verdict
        assert self.signature is None or self.signature in verdict.signatures, verdict
        assert set(verdict.signatures) <= self.causes | OBSERVATIONS, verdict
        assert self.wrong is None or set(verdict.wrong) == set(self.wrong), verdict
        if self.entry:
            row, column = ({self.wrong[0]: (range(n, n + 1),)} for n in self.entry)
            assert (verdict.rows, verdict.columns) == (row, column), verdict


def make_faulty_program(faults, cell, seed=0, **options):
    steps = max(fault.steps for fault in faults)
    if cell in KERNELS:
        model = KERNELS[cell](" + ".join(fault.name for fault in faults), **options)
    else:
        rule = next((fault.computes for fault in faults if fault.computes), "full")
        model = Network(cell, rule, " + ".join(fault.name for fault in faults), inputs=4, **options)
    return model.make_program(steps, seed, expect="full")


ALL_CELLS = ("rnn", "lstm", "gru")
SCAN, ATTENTION = ("scan",), ("attention",)
ALL_BLOCKS, SCAN_BLOCKS = (*RECURRENT_BLOCKS, "Wy", "by"), ("A", "B", "bias")
FAULTS = [
    Fault("no cell carry", ("lstm",), "rule", computes="cut:c"),
    Fault("no hidden carry", ("lstm",), "rule", computes="cut:h"),
    Fault("no carry", ALL_CELLS, "rule", computes="window:1"),
    Fault("window enabled", ALL_CELLS, "rule", computes="window:4"),
    Fault("chunking enabled", ALL_CELLS, "rule", computes="chunk:4"),
    Fault("only h detached", ("lstm",), "partial-detach", steps=8),
    Fault("carry halved", ALL_CELLS, "between-steps", other_causes=("path-weights",)),
    Fault("late", ALL_CELLS, "late", steps=LATE_FAULT_ONSET + 3),
    Fault("clipped by value", ALL_CELLS, "clipping", None),
    Fault("clipped by norm", ALL_CELLS, "clipping", ALL_BLOCKS),
    Fault("h[-1] wraps", ALL_CELLS, "time-index", None),
    Fault("first step skipped", ALL_CELLS, "skipped-step", None),
    Fault("c[t] for c[t-1]", ("lstm",), "within-step"),
    Fault("copied", ALL_CELLS, "copied", ("Wx",)),
    Fault("never written", ALL_CELLS, "zero", ("b",)),
    Fault("bias omitted from derivative", ("rnn",), "bias", other_causes=("slope",)),
    Fault("derivative missing", ("rnn",), "slope"),
    Fault("derivative applied twice", ("rnn",), "slope"),
    Fault("output gate's derivative", ("lstm",), "slope"),
    Fault("tanh derivative omitted", ("lstm",), "within-step"),
    Fault("reset gate omitted", ("gru",), "between-steps"),
    Fault("sign flipped", ALL_CELLS, "factor", ALL_BLOCKS),
    Fault("doubled", ALL_CELLS, "factor", ALL_BLOCKS),
    Fault("mean for sum", ALL_CELLS, "factor", ALL_BLOCKS),
    Fault("one part in 10,000", ALL_CELLS, "factor", ("Wh",)),
    # An entry can be near zero for some steps, so this fault has a location but no fixed onset.
    Fault("one entry", ALL_CELLS, None, ("Wh",), entry=(1, 2)),
    Fault("buffers not zeroed", ALL_CELLS, "stale", None),
    Fault("state not reset", ALL_CELLS, "stale", None),
    Fault("inputs overwritten", ALL_CELLS, "mutation", ()),
    Fault("not accumulated", ALL_CELLS, "not-accumulated", ("Wx",), other_causes=("path-weights",)),
    Fault("transposed", ALL_CELLS, "transposed"),
    Fault("short chunk halved", SCAN, "some-lengths", SCAN_BLOCKS, steps=3 * CHUNK_LENGTH),
    Fault(
        "state dropped between chunks",
        SCAN,
        "rule",
        SCAN_BLOCKS,
        f"chunk:{CHUNK_LENGTH}",
        3 * CHUNK_LENGTH,
    ),
    Fault("state permuted between chunks", SCAN, "late", SCAN_BLOCKS, steps=3 * CHUNK_LENGTH),
    Fault("decay omitted", SCAN, "between-steps", SCAN_BLOCKS),
    Fault(
        "decay uses next state", SCAN, "within-step", ("A", "bias"), other_causes=("time-index",)
    ),
    Fault("cotangent counted twice", SCAN, "counted-twice", SCAN_BLOCKS),
    Fault("bias detached", SCAN, "none", ("bias",)),
    Fault("mean over the batch", SCAN, "factor", ("B",)),
    Fault("normaliser detached", ATTENTION, "within-step", ("K",)),
    Fault("diagonal omitted", ATTENTION, "within-step", ("V",)),
    Fault("mask excludes diagonal", ATTENTION, "zero-at-first-step", ("Q", "K", "V")),
    Fault("temperature omitted", ATTENTION, "factor", ("Q",)),
]


def iter_fault_pairs():
    """Yield each pair of compatible faults, with a cell that supports both."""
    for index, pair in enumerate(combinations(FAULTS, 2)):
        cells = [cell for cell in pair[0].cells if cell in pair[1].cells]
        if cells and not all(fault.computes for fault in pair):
            yield pair, cells[index % len(cells)]


def grade_diagnosis(faults, verdict):
    """Return whether the reported causes are "correct" or "incorrect", or there are "none"."""
    reported = set(verdict.signatures) - OBSERVATIONS
    rules = set(verdict.by_block.values()) - {fault.computes for fault in faults}
    if rules or not reported <= set().union(*(fault.causes for fault in faults)):
        return "incorrect"
    return "correct" if reported else "none"


def sample_correct_program(seed):
    """Return a correct network with a random cell, size, rule, loss, scale and precision."""
    rng = np.random.default_rng(seed)

    def choose_option(*options):
        return options[rng.integers(len(options))]

    cell = choose_option("rnn", "relu", "lstm", "gru")
    cuts = ("tbp", "cut:c") if cell == "lstm" else ("cut:h",)
    network = Network(
        cell,
        rule=choose_option("full", "full", "full", "window:3", "chunk:2", "tbptt:2,3", *cuts),
        hidden=choose_option(2, 3, 5, 8),
        inputs=choose_option(2, 3, 6),
        batch=choose_option(1, 1, 3),
        tokens=choose_option(False, True),
        losses=choose_option("sum", "sum", "mean", "last"),
        scale=choose_option(1.0, 1.0, 1e-9, 1e9),
        loss_type=choose_option(float, float, float, float, np.float32),
    )
    return network.make_program(choose_option(5, 6, 9), seed, std=choose_option(0.001, 0.1, 0.5))

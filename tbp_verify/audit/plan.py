"""The sample sizes, seeds and baseline rules of an audit."""

from dataclasses import dataclass

WINDOW_RULE, CHUNK_RULE = "window:8", "chunk:8"
_SEEDS_PER_AUDIT = 1000  # audits with different seeds use disjoint ranges


def derive_seeds(audit_seed: int, count: int, *, tuning: bool = False) -> range:
    """Return `count` seeds for cases or runs. The seeds for tuning are disjoint from the others."""
    first_seed = audit_seed * _SEEDS_PER_AUDIT + (_SEEDS_PER_AUDIT // 2 if tuning else 0)
    return range(first_seed, first_seed + count)


@dataclass(frozen=True)
class NotesPlan:
    """The seed and the sample sizes of the audit of the notes."""

    seed: int = 0
    quick: bool = False
    draws: int = 48  # random cases per point of a sweep
    runs: int = 10  # reported training runs per rule and task
    tuning_runs: int = 3  # per learning rate
    rates: tuple[float, ...] = (0.01, 0.03, 0.1)  # the initial grid of learning rates
    extensions: int = 8  # the maximum number of rates added to a grid
    effort: float = 1.0  # a factor on each task's update count
    checkpoints: int = 10
    held_out: int = 256  # sequences in a validation or test set
    lags: tuple[int, ...] = (6, 24, 96)
    lengths: tuple[int, ...] = (16, 64, 256, 1024)  # of the timed sequences
    online_lengths: tuple[int, ...] = (10, 100, 1000)


def make_quick_plan(seed: int) -> NotesPlan:
    """Return a smoke-test plan, which runs all of the code and is too short to learn a task."""
    return NotesPlan(
        seed,
        quick=True,
        draws=3,
        runs=2,
        tuning_runs=1,
        rates=(0.03,),
        extensions=0,
        effort=0.01,
        checkpoints=1,
        held_out=8,
        lags=(6, 12),
        lengths=(4, 16),
        online_lengths=(4, 16),
    )

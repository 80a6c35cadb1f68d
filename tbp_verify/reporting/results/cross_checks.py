"""Results of comparing the engine's gradients with independent implementations."""

from dataclasses import dataclass

# The key of the one cross-check of the full gradient; the others recompute the rule's gradient.
FULL_REFERENCE = "reference, full"


@dataclass(frozen=True)
class CrossCheck:
    """The agreement of one implementation with the engine on one case, in the worst block."""

    status: str
    block: str
    difference: float | None
    tolerance: float | None


CrossChecks = dict[str, CrossCheck]  # by implementation


def get_worst_status(checks: CrossChecks) -> str | None:
    """Return the most severe status in `checks`, or None if it is empty."""
    statuses = (check.status for check in checks.values())
    return min(statuses, key=("disagree", "unverifiable", "agree").index, default=None)


@dataclass(frozen=True)
class CrossCheckSummary:
    """The agreement of one implementation with the engine, over all cases that it recomputed."""

    checked: int
    within_tolerance: int
    largest_difference: float | None  # among the cases within tolerance
    within_rounding_noise: int
    unverifiable: list[str]  # case IDs
    disagree: list[str]  # case IDs
    largest_within_noise: float | None = None

    @property
    def max_agreeing_difference(self) -> float | None:
        """The largest difference in any case with status "agree"."""
        return self.largest_within_noise or self.largest_difference

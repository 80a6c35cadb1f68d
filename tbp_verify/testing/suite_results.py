"""Summarize a test suite's assertions. The field names are the keys in `report.json`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tbp_verify.core.listeners import Observation


@dataclass(frozen=True)
class FiveNumberSummary:
    """The minimum, the three quartiles and the maximum of some values."""

    least: float
    lower: float
    median: float
    upper: float
    most: float


@dataclass(frozen=True)
class Example:
    """The sizes and the message of one call of an assertion."""

    sizes: dict[str, int]
    message: str


@dataclass(frozen=True)
class AssertionSummary:
    """One test's calls of one assertion on one subject. Metrics exclude inconclusive calls."""

    test: str
    assertion: str
    subject: str
    passed: int
    failed: int
    inconclusive: int
    sizes: dict[str, list[int]]  # the distinct values of each size, in ascending order
    error: FiveNumberSummary | None
    cosine: FiveNumberSummary | None
    block_error: FiveNumberSummary | None  # of each call's worst block
    blocks: dict[str, FiveNumberSummary]  # of each block's error, the worst block first
    worst: Example  # with the largest error in a block; a failure if there is one
    # Each of these is None if there is no such call, or if it is the worst one.
    least_aligned: Example | None  # with the lowest cosine
    last_failure: Example | None  # the one that Hypothesis has shrunk
    last_inconclusive: Example | None

    @property
    def call_count(self) -> int:
        return self.passed + self.failed + self.inconclusive


def summarize_observations(
    test: str, observations: Iterable[Observation]
) -> list[AssertionSummary]:
    """Return a summary for each assertion and subject in the test with the node ID `test`."""
    groups = defaultdict(list)
    for call in observations:
        groups[call.assertion, call.subject].append(call)
    return [_summarize_calls(test, group) for group in groups.values()]


def _summarize_calls(test: str, calls: Sequence[Observation]) -> AssertionSummary:
    counts = Counter(call.status for call in calls)
    conclusive = [call for call in calls if call.status != "inconclusive"]
    failures = [call for call in calls if call.status == "fail"]
    worst = max(failures or conclusive or calls, key=lambda call: _get_max_error(call) or 0.0)
    misaligned = [call for call in conclusive if call.cosine is not None and call.cosine < 1 - 1e-9]
    least_aligned = min(misaligned, key=lambda call: call.cosine or 0.0, default=None)
    last_by_status = {call.status: call for call in calls}

    def create_other_example(call: Observation | None) -> Example | None:
        return None if call is None or call == worst else _create_example(call)

    blocks = {
        name: summary
        for name, errors in _group_by_key(call.errors for call in conclusive).items()
        if (summary := _summarize_values(errors))
    }
    sizes = _group_by_key(call.sizes for call in conclusive)
    return AssertionSummary(
        test,
        worst.assertion,
        worst.subject,
        counts["pass"],
        counts["fail"],
        counts["inconclusive"],
        sizes={name: sorted(set(map(int, values))) for name, values in sizes.items()},
        error=_summarize_values(call.error for call in conclusive),
        cosine=_summarize_values(call.cosine for call in conclusive),
        block_error=_summarize_values(_get_max_error(call) for call in conclusive),
        blocks=dict(sorted(blocks.items(), key=lambda item: (-item[1].most, -item[1].median))),
        worst=_create_example(worst),
        least_aligned=create_other_example(least_aligned),
        last_failure=create_other_example(last_by_status.get("fail")),
        last_inconclusive=create_other_example(last_by_status.get("inconclusive")),
    )


def _summarize_values(values: Iterable[float | None]) -> FiveNumberSummary | None:
    if finite := [value for value in values if value is not None and math.isfinite(value)]:
        return FiveNumberSummary(*np.quantile(finite, np.linspace(0, 1, 5)).tolist())
    return None


def _create_example(call: Observation) -> Example:
    return Example({name: int(size) for name, size in call.sizes.items()}, call.message)


def _get_max_error(call: Observation) -> float | None:
    return max(call.errors.values(), default=None)


def _group_by_key(mappings: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for mapping in mappings:
        for name, value in mapping.items():
            values[name].append(value)
    return values


@dataclass(frozen=True)
class SuiteResults:
    """The assertion summaries and outcomes of one pytest run."""

    claims: list[AssertionSummary]  # sorted by test node ID
    outcomes: dict[str, str]  # pytest's outcome for each test that has a summary
    other_failures: int  # the number of failed tests without a summary
    finished: bool  # False if the run stopped before its last test

    @property
    def failed_tests(self) -> list[str]:
        return [test for test, outcome in self.outcomes.items() if outcome == "failed"]

    @property
    def call_count(self) -> int:
        return sum(summary.call_count for summary in self.claims)

    @property
    def inconclusive_count(self) -> int:
        return sum(summary.inconclusive for summary in self.claims)

    @property
    def tolerated_failure_count(self) -> int:
        """The number of failed calls in tests that did not fail."""
        return sum(
            summary.failed for summary in self.claims if self.outcomes[summary.test] != "failed"
        )

    def sort_by_severity(self) -> list[AssertionSummary]:
        """Return the summaries of failed tests first, and then by descending block error."""

        def get_sort_key(summary: AssertionSummary) -> tuple[bool, float]:
            error = summary.block_error.most if summary.block_error else 0.0
            return self.outcomes[summary.test] != "failed", -error

        return sorted(self.claims, key=get_sort_key)

"""Replication of the 1997 paper's experiments, with a comparison of `tbp` and `full`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean, median
from typing import Self

from tbp_verify.audit import paper_protocol as protocol
from tbp_verify.audit.paper_protocol import Experiment, ProtocolRun, PublishedResult
from tbp_verify.audit.plan import WINDOW_RULE, derive_seeds
from tbp_verify.audit.verdicts import SIGNIFICANCE_LEVEL, compute_p_value
from tbp_verify.core.mapper import Mapper

RULES = ("tbp", "full", WINDOW_RULE)
MAX_COUNT_RATIO = 2  # a mean count within this factor of the published count reproduces it
PER_TEST_LEVEL = SIGNIFICANCE_LEVEL / 2  # Bonferroni correction for an experiment's two tests


@dataclass(frozen=True)
class PaperPlan:
    """The seed and the sample sizes of the audit of the paper."""

    seed: int = 0
    quick: bool = False
    runs: int = 10
    patience: float = 5  # the sequence limit of a run, as a multiple of the published count

    def get_max_sequences(self, experiment: Experiment) -> int:
        """Return the sequence limit, rounded up to a multiple of the stopping window."""
        window = protocol.STOPPING_WINDOW
        return window * math.ceil(self.patience * experiment.published.sequences / window)


def make_quick_paper_plan(seed: int) -> PaperPlan:
    """Return a smoke-test plan, which runs all of the code and is too short to learn a task."""
    return PaperPlan(seed, quick=True, runs=2, patience=0.01)


@dataclass(frozen=True)
class SequenceCounts:
    """The number of sequences that each run needed to meet a condition.

    A run that never met it is censored: it is None in `each`, and contributes the sequence limit
    to `mean` and `median`, which may then be lower bounds.
    """

    each: list[int | None]
    reached: int
    mean: float
    median: float

    @classmethod
    def from_counts(cls, counts: list[int | None], max_sequences: int) -> Self:
        capped = [max_sequences if count is None else count for count in counts]
        return cls(counts, len(counts) - counts.count(None), fmean(capped), median(capped))

    @property
    def is_mean_exact(self) -> bool:
        return self.reached == len(self.each)

    @property
    def is_median_exact(self) -> bool:
        return 2 * self.reached > len(self.each)


@dataclass(frozen=True)
class RuleRuns:
    """The aggregate of one rule's runs of one experiment."""

    outcomes: list[ProtocolRun]
    low_error: SequenceCounts
    all_right: SequenceCounts
    stopped: SequenceCounts
    wrong: float  # the mean number of incorrect test sequences
    test_error: float

    @classmethod
    def from_runs(cls, runs: Sequence[ProtocolRun], max_sequences: int) -> Self:
        return cls(
            list(runs),
            SequenceCounts.from_counts([run.low_error_after for run in runs], max_sequences),
            SequenceCounts.from_counts([run.all_right_after for run in runs], max_sequences),
            SequenceCounts.from_counts([run.stopped_after for run in runs], max_sequences),
            fmean(run.wrong for run in runs),
            fmean(run.test_error for run in runs),
        )

    @property
    def saturated_fraction(self) -> float | None:
        """The fraction of the incorrect test sequences whose target is near 0 or 1."""
        total = sum(run.wrong for run in self.outcomes)
        return sum(run.wrong_at_extremes for run in self.outcomes) / total if total else None


@dataclass(frozen=True)
class Slowdown:
    """The sequence counts of `tbp` relative to those of `full`."""

    ratio: float | None  # of the medians, if both are exact
    seeds_slower: int  # the number of seeds on which `tbp` needed more sequences
    p: float  # two-sided
    slower: bool | None  # None if the difference is not significant

    @classmethod
    def from_counts(cls, tbp: SequenceCounts, full: SequenceCounts) -> Self:
        p_slower = compute_p_value(tbp.each, full.each)
        p_faster = compute_p_value(full.each, tbp.each)
        p_value = min(1.0, 2 * min(p_slower, p_faster))
        ratio = tbp.median / full.median if tbp.is_median_exact and full.is_median_exact else None
        seeds_slower = sum(
            (tbp_count or math.inf) > (full_count or math.inf)
            for tbp_count, full_count in zip(tbp.each, full.each, strict=True)
        )
        is_slower = p_slower < p_faster if p_value < PER_TEST_LEVEL else None
        return cls(ratio, seeds_slower, p_value, is_slower)


@dataclass(frozen=True)
class Replication:
    """The results of one experiment under every rule."""

    published: PublishedResult
    cap: int  # the sequence limit of a run
    rules: dict[str, RuleRuns]
    against_published: float  # the mean count of `tbp`, as a multiple of the published count
    reproduced: bool | None  # None if censored runs leave it undecided
    price_of_low_error: Slowdown
    price_of_stopping: Slowdown

    @classmethod
    def from_rules(
        cls, published: PublishedResult, max_sequences: int, rules: dict[str, RuleRuns]
    ) -> Self:
        tbp, full = rules["tbp"], rules["full"]
        ratio = tbp.stopped.mean / published.sequences
        is_decided = tbp.stopped.is_mean_exact or ratio > MAX_COUNT_RATIO
        return cls(
            published,
            max_sequences,
            rules,
            against_published=ratio,
            reproduced=1 / MAX_COUNT_RATIO <= ratio <= MAX_COUNT_RATIO if is_decided else None,
            price_of_low_error=Slowdown.from_counts(tbp.low_error, full.low_error),
            price_of_stopping=Slowdown.from_counts(tbp.stopped, full.stopped),
        )

    @property
    def slower(self) -> bool | None:
        """Whether `tbp` is slower; None if neither test is significant or the two disagree."""
        findings = {self.price_of_low_error.slower, self.price_of_stopping.slower} - {None}
        return findings.pop() if len(findings) == 1 else None


@dataclass(frozen=True)
class PaperAudit:
    """The results of the audit of the paper, by experiment."""

    plan: PaperPlan
    tasks: dict[str, Replication]


def run_paper_audit(
    plan: PaperPlan, mapper: Mapper, experiments: Sequence[Experiment] = protocol.EXPERIMENTS
) -> PaperAudit:
    """Run each experiment under each of `RULES`, in parallel through `mapper`."""
    configs = [
        (experiment, rule, seed, plan.get_max_sequences(experiment))
        for experiment in experiments
        for rule in RULES
        for seed in derive_seeds(plan.seed, plan.runs)
    ]
    runs = mapper(lambda config: protocol.run_protocol(*config), configs, "training")
    run_groups, tasks = batched(runs, plan.runs, strict=True), {}
    for experiment in experiments:
        max_sequences = plan.get_max_sequences(experiment)
        rules = {rule: RuleRuns.from_runs(next(run_groups), max_sequences) for rule in RULES}
        tasks[experiment.name] = Replication.from_rules(experiment.published, max_sequences, rules)
    return PaperAudit(plan, tasks)

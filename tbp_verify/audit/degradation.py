"""Claim 1: the loss of accuracy from training under `tbp` instead of `full`."""

from dataclasses import dataclass
from typing import Self

from tbp_verify.audit.plan import CHUNK_RULE, WINDOW_RULE
from tbp_verify.audit.training_comparison import RelativeImprovement, TrainingComparison
from tbp_verify.audit.verdicts import Verdict

RULES = ["full", "tbp", WINDOW_RULE, CHUNK_RULE]


@dataclass(frozen=True)
class Degradation:
    """The results of claim 1, on the benchmark tasks."""

    tasks: dict[str, TrainingComparison]
    against_full: dict[str, dict[str, RelativeImprovement]]  # by task, then by rule
    verdict: Verdict

    @classmethod
    def from_tasks(cls, tasks: dict[str, TrainingComparison]) -> Self:
        against_full = {
            name: {rule: task.compare_with_full(rule) for rule in task.rules if rule != "full"}
            for name, task in tasks.items()
        }
        findings = {
            name: against_full[name]["tbp"].unharmed if task.is_discriminative else None
            for name, task in tasks.items()
        }
        return cls(tasks, against_full, Verdict.from_findings(findings))

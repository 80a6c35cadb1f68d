"""Claim 2: whether `tbp` learns lags that a window does not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from tbp_verify.audit.plan import WINDOW_RULE
from tbp_verify.audit.tasks import Task, make_recall_task
from tbp_verify.audit.training_comparison import TrainingComparison
from tbp_verify.audit.verdicts import Verdict

RULES = ["full", "tbp", WINDOW_RULE]
INITIAL_BIASES = {"open": (5.0, -3.0), "ordinary": (1.0, 0.0)}  # of the forget and input gates


def format_task_name(initialization: str, lag: int) -> str:
    """Return the name of the recall task for a key of `INITIAL_BIASES` and a lag."""
    return f"{initialization} start, lag {lag}"


def make_lag_tasks(lags: Sequence[int]) -> list[Task]:
    """Return one recall task per initialization and lag."""
    return [
        replace(
            make_recall_task(format_task_name(initialization, lag), lag),
            forget_bias=forget_bias,
            input_bias=input_bias,
        )
        for initialization, (forget_bias, input_bias) in INITIAL_BIASES.items()
        for lag in lags
    ]


@dataclass(frozen=True)
class LongLags:
    """The results of claim 2, on the recall tasks."""

    tasks: dict[str, TrainingComparison]
    verdict: Verdict

    @classmethod
    def from_tasks(cls, tasks: dict[str, TrainingComparison]) -> Self:
        findings = {
            name: task.rules["tbp"].learns if task.is_discriminative else None
            for name, task in tasks.items()
        }
        return cls(tasks, Verdict.from_findings(findings))

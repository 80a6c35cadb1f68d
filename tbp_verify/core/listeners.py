"""Notification of listeners, such as the pytest plugin, about each assertion call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Observation:
    """One call of an assertion. An unknown or undefined metric is None or omitted."""

    assertion: Literal["assert_aligned", "assert_gradient"]
    subject: str  # the compared gradients, such as "mine vs tbp"
    status: Literal["pass", "fail", "inconclusive"]
    sizes: Mapping[str, int]  # such as the step count and the weight count
    errors: Mapping[str, float]  # the relative error of each block
    message: str  # the outcome, with code that reproduces it
    error: float | None = None  # the relative error over all blocks
    cosine: float | None = None


listeners: list[Callable[[Observation], None]] = []


def notify_listeners(make_observation: Callable[[], Observation]) -> None:
    """Call every listener. Without listeners, `make_observation` is not called."""
    for listener in listeners:
        listener(make_observation())

"""The stored description of a report's model."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tbp_verify.core.rules import Links

ModelKind = Literal["built in", "Model", "function"]


@dataclass(frozen=True)
class ModelDescription:
    """The structure of the model, and which recipe fields affect it."""

    kind: ModelKind = "built in"
    equations: list[str] = field(default_factory=list)
    states: dict[str, str] = field(default_factory=dict)  # the state that each link reads
    edges: list[str] | None = None  # None if edges cannot be distinguished from carries
    fixed: list[str] = field(default_factory=list)  # blocks excluded from every metric
    steps: int | None = None  # length of the case that the model built from the base recipe
    rounding_floor: float = 0.0
    settings: dict[str, Any] = field(default_factory=dict)  # recipe fields that the user set
    ignored: list[str] = field(default_factory=list)  # recipe fields that have no effect
    mixing: dict[str, list[str]] = field(default_factory=dict)  # see `Links.mixing`

    @property
    def links(self) -> Links:
        edges = None if self.edges is None else frozenset(self.edges)
        return Links("the model", self.states, edges, self.kind != "function", self.mixing)

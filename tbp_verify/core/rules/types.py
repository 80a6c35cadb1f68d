"""One class for each kind of rule. `parsing.py` maps the rule strings to them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

# Lazy, because the command line reads the rule syntaxes without loading NumPy.
lazy from numpy.random import Generator

from tbp_verify.core.formatting import format_list, format_percent
from tbp_verify.core.rules.base import CellRule, LinkRule, RandomRule, Rule, Scaled, Span
from tbp_verify.core.rules.links import Links


@dataclass(frozen=True)
class Full(LinkRule):
    """Keeps every path."""

    def describe(self, links: Links) -> str:
        return "is full backpropagation through time, and drops nothing."

    def get_affected_links(self, links: Links) -> frozenset[str]:
        return frozenset()

    def get_factors(self, steps: int) -> Sequence[float]:
        return [1.0] * steps


@dataclass(frozen=True)
class Cut(LinkRule):
    """Drops the paths that cross any of the states and links in `names`."""

    names: frozenset[str]

    def describe(self, links: Links) -> str:
        noun = "state or link" if len(self.names) == 1 else "states or links"
        names = format_list(sorted(self.names))
        return f"stops the gradient between steps at the {noun} named {names}."

    def get_affected_links(self, links: Links) -> frozenset[str]:
        return links.resolve_names(self.names, self.name)


@dataclass(frozen=True)
class Tbp(LinkRule):
    """Drops the paths that cross an edge."""

    def describe(self, links: Links) -> str:
        return (
            f"lets the gradient go back any number of steps along {links.describe_carries()}, "
            f"but stops it wherever {links.describe_edges()}."
        )

    def get_affected_links(self, links: Links) -> frozenset[str]:
        return links.require_edges(self.name)


@dataclass(frozen=True)
class Chunk(LinkRule):
    """Detaches every state before each step that is a multiple of `length`."""

    length: int

    def describe(self, links: Links) -> str:
        if self.length == 1:
            return "sends no gradient back from one step to another."
        return (
            f"cuts the sequence into chunks of {self.length:,} steps, and sends no gradient "
            "from one chunk back to another."
        )

    @property
    def max_exact_length(self) -> int:
        return self.length

    def get_factors(self, steps: int) -> Sequence[float]:
        return [float(t == 0 or t % self.length > 0) for t in range(steps)]

    def iter_spans(self, steps: int) -> Iterator[Span]:
        return Tbptt(self.name, self.length, self.length).iter_spans(steps)


@dataclass(frozen=True)
class Tbptt(Rule):
    """Backpropagates each group of `stride` losses through its last `reach` steps."""

    stride: int
    reach: int

    def describe(self, links: Links) -> str:
        if self.stride == 1:
            return (
                f"sends each loss's gradient back through a window of {self.reach:,} steps, which "
                "ends with the loss's own step."
            )
        return (
            f"takes the losses {self.stride:,} steps at a time, and sends their gradient "
            f"through the last {self.reach:,} steps, their own included."
        )

    @property
    def max_exact_length(self) -> int:
        return self.reach - self.reach % self.stride

    def iter_spans(self, steps: int) -> Iterator[Span]:
        for first in range(0, steps, self.stride):
            start = max(0, first + self.stride - self.reach)
            yield Span(start, first, min(first + self.stride, steps))


@dataclass(frozen=True)
class Order(CellRule):
    """Keeps the paths that cross at most `max_crossings` edges, which is at least 1."""

    max_crossings: int

    def describe(self, links: Links) -> str:
        limit = "once" if self.max_crossings == 1 else f"{self.max_crossings} times"
        return (
            f"keeps {links.describe_carries()}, and lets the gradient pass at most "
            f"{limit} through a place where {links.describe_edges()}."
        )

    @property
    def max_exact_length(self) -> int:
        return self.max_crossings + 1


@dataclass(frozen=True)
class Snap1(CellRule):
    """Keeps the paths that cross edges only on their diagonals."""

    def describe(self, links: Links) -> str:
        return (
            f"keeps {links.describe_carries()}, and wherever {links.describe_edges()} it lets "
            "the gradient pass only from a unit to itself."
        )


@dataclass(frozen=True)
class Layerwise(CellRule):
    """Keeps, for each layer's weights, the paths that cross only that layer's own carries."""

    def describe(self, links: Links) -> str:
        return (
            f"stops the gradient wherever {links.describe_edges()}, and lets it reach a layer's "
            "weights only along that layer's own memory."
        )


@dataclass(frozen=True)
class Shifted(Rule):
    """Averages `chunk:length` over all offsets of its boundaries."""

    length: int

    def describe(self, links: Links) -> str:
        return f"is the mean of chunk:{self.length} over all the places where its cuts can fall."

    def get_lag_weight(self, lag: int) -> float:
        """Return the fraction of the offsets that keep a path of `lag` steps."""
        return max(0.0, 1 - lag / self.length)

    def iter_components(
        self, steps: int, segment_length: int = 1
    ) -> Iterator[tuple[float, LinkRule]]:
        """Yield the weight and the rule of each offset that is a multiple of `segment_length`."""
        offsets = range(segment_length, min(self.length + 1, steps), segment_length)
        for offset in offsets:
            factors = (
                float(t == 0 or t % self.length != offset % self.length) for t in range(steps)
            )
            yield segment_length / self.length, Scaled(self.name, tuple(factors))
        # An offset beyond the end of the sequence cuts nothing.
        if remainder := self.length - segment_length * len(offsets):
            yield remainder / self.length, FULL


@dataclass(frozen=True)
class Detach(RandomRule):
    """Cuts every edge with `probability`, independently at each step."""

    probability: float

    def describe(self, links: Links) -> str:
        return (
            f"picks each step with probability {format_percent(self.probability)}, and there "
            f"stops the gradient wherever {links.describe_edges()}."
        )

    def validate_links(self, links: Links) -> None:
        links.require_edges(self.name)

    def draw_sample(self, rng: Generator, steps: int) -> Scaled:
        is_kept = rng.random(steps) >= self.probability
        return Scaled(self.name, tuple((1.0 * is_kept).tolist()), edges_only=True)

    def get_mean_rule(self, steps: int) -> LinkRule:
        return Scaled(self.name, (1 - self.probability,) * steps, edges_only=True)


@dataclass(frozen=True)
class Artbp(RandomRule):
    """Cuts every state with probability 1 / `length` at each step, and rescales the rest."""

    length: int

    def describe(self, links: Links) -> str:
        return (
            f"stops every path at random, once in {self.length:,} steps on average, and "
            "scales up what passes so that the mean is the full gradient."
        )

    def draw_sample(self, rng: Generator, steps: int) -> Scaled:
        keep_probability = 1 - 1 / self.length
        is_kept = rng.random(steps - 1) < keep_probability
        return Scaled(self.name, (1.0, *(is_kept / keep_probability).tolist()))

    def get_mean_rule(self, steps: int) -> LinkRule:
        return FULL


@dataclass(frozen=True)
class Custom(Rule):
    """A user's rule: `function(case, rng)` returns a gradient."""

    function: Callable[..., Any] = field(repr=False)

    def describe(self, links: Links) -> str:
        return "is your own function from a case to a gradient."


FULL, TBP = Full("full"), Tbp("tbp")

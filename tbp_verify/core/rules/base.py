"""The base classes of the rules.

A gradient implementation handles three families: a `LinkRule` scales the cotangents on links, a
`Tbptt` limits how far each loss is backpropagated, and a `CellRule` depends on the cell's gates.
Every other rule is composed of those, or is a user's function.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# Lazy, because the command line reads the rule syntaxes without loading NumPy.
lazy from numpy.random import Generator

from tbp_verify.core.rules.links import Links


class Span(NamedTuple):
    """The losses of steps `first` to `stop - 1`, which are backpropagated to step `start`."""

    start: int
    first: int
    stop: int


@dataclass(frozen=True)
class Rule:
    """A selection of the paths through the unrolled graph that contribute to the gradient."""

    name: str

    def __str__(self) -> str:
        return self.name

    def describe(self, links: Links) -> str:
        """Return the one-sentence definition that follows the rule's name in a report."""
        raise NotImplementedError

    @property
    def max_exact_length(self) -> int:
        """The maximum sequence length at which the rule is guaranteed to drop no path."""
        return 1

    def iter_spans(self, steps: int) -> Iterator[Span]:
        """Yield each group of losses in a sequence of `steps` steps."""
        yield Span(0, 0, steps)

    def get_start_steps(self, steps: int) -> tuple[int, ...]:
        """Return, for each loss, the earliest step to which it is backpropagated."""
        spans = self.iter_spans(steps)
        return tuple(span.start for span in spans for _ in range(span.first, span.stop))

    def validate_links(self, links: Links) -> None:
        """Raise `InputError` if the rule is undefined on `links`."""


@dataclass(frozen=True)
class LinkRule(Rule):
    """A rule that scales the cotangent which each step sends through the affected links."""

    def get_affected_links(self, links: Links) -> frozenset[str]:
        """Return the names of the links whose cotangents are scaled; by default, all."""
        return frozenset(links.states)

    def get_factors(self, steps: int) -> Sequence[float]:
        """Return the factor on the cotangents that each step sends to the previous step.

        The default of 0 cuts the links. With `unroll(every=k)`, only the factor of each segment's
        first step applies. The checker and the rule diagram treat every nonzero factor as 1.
        """
        return [0.0] * steps

    def validate_links(self, links: Links) -> None:
        self.get_affected_links(links)


@dataclass(frozen=True)
class CellRule(Rule):
    """A rule that is defined only for a cell whose gates are known."""

    def validate_links(self, links: Links) -> None:
        if not links.exposes_gates:
            raise links.make_missing_gates_error(self.name)


@dataclass(frozen=True)
class Scaled(LinkRule):
    """Explicit factors for one sequence length, which no rule string produces.

    It represents a sample or the mean of a random rule, or chunks at an offset.
    """

    factors: tuple[float, ...]
    edges_only: bool = False

    def get_affected_links(self, links: Links) -> frozenset[str]:
        return links.require_edges(self.name) if self.edges_only else frozenset(links.states)

    def get_factors(self, steps: int) -> Sequence[float]:
        return self.factors


@dataclass(frozen=True)
class RandomRule(Rule, ABC):
    """A distribution over link rules."""

    @abstractmethod
    def draw_sample(self, rng: Generator, steps: int) -> Scaled:
        """Draw one sample, which all sequences of a batch share."""

    @abstractmethod
    def get_mean_rule(self, steps: int) -> LinkRule:
        """Return the rule whose gradient is the mean over the samples.

        Steps are sampled independently and a path crosses each step once, so this is the rule
        with the mean factors.
        """

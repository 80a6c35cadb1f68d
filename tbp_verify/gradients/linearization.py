"""The interface between the analyses and the implementations that differentiate a case."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tbp_verify.core.arrays import Array, Blocks, flatten_blocks
from tbp_verify.core.rules import FULL, CellRule, LinkRule, Links, Rule, Shifted, Tbptt

# The rules that one backward pass applies. Other built-in rules are averages or samples of these.
PrimitiveRule = LinkRule | Tbptt | CellRule


class DroppedCotangents(NamedTuple):
    """The effect of the cotangents that a rule drops at the links.

    Attributes:
        gradient_difference: The full gradient minus the rule's. It is backpropagated from the
            dropped cotangents, since subtracting the gradients would cancel significant digits.
        project_onto: Maps a parameter direction to a (T, units) array for each link: the cotangent
            dropped at step t times the tangent of the state that the link reads.
    """

    gradient_difference: Blocks
    project_onto: Callable[[Blocks], Blocks]


class Linearization(ABC):
    """One forward pass of a case, through which cotangents can be propagated under any rule.

    A method raises `InputError` before it starts if it would exceed the resource limits. An
    overflow gives inf or NaN silently.

    Attributes:
        steps: The sequence length.
        links: The connections between consecutive steps, which rules can cut.
        shapes: The shape of each parameter block.
        included_blocks: The blocks that aggregate metrics include.
        complex_blocks: The blocks with a complex dtype.
        fixed_blocks: The blocks that are not trained. No metric includes them.
        segment_length: Cuts are possible only at multiples of this number of steps.
    """

    steps: int
    links: Links
    shapes: dict[str, tuple[int, ...]]
    included_blocks: list[str]
    complex_blocks: frozenset[str] = frozenset()
    fixed_blocks: frozenset[str] = frozenset()
    segment_length: int = 1

    @property
    def trainable_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each block that is not fixed."""
        return {name: shape for name, shape in self.shapes.items() if name not in self.fixed_blocks}

    @property
    def rounding_floor(self) -> float:
        """The relative error that rounding can cause in a low-precision dtype; 0 in float64."""
        return 0.0

    @abstractmethod
    def run_backward_passes(self, rules: Sequence[PrimitiveRule]) -> list[Blocks]:
        """Compute the gradient of every block under each rule."""

    @abstractmethod
    def run_backward_pass_by_lag(self, rule: PrimitiveRule, max_lag_count: int) -> Iterator[Array]:
        """Return the included blocks' gradient at each lag, as one vector per lag.

        The lags are `range(0, min(max_lag_count, steps), segment_length)`.
        """

    @abstractmethod
    def compute_dropped_cotangents(self, rule: LinkRule | CellRule) -> DroppedCotangents:
        """Record the cotangents that `rule` drops, and backpropagate them without truncation."""

    def revalidate_model(self) -> None:  # noqa: B027
        """Check the model again after user code has run, since that code may have changed it."""

    def flatten_included(self, blocks: Blocks) -> Array:
        """Concatenate the included blocks into one vector."""
        return flatten_blocks(blocks, self.included_blocks)

    def validate_rule(self, rule: Rule) -> None:
        """Raise `InputError` if `rule` does not apply to this case."""
        rule.validate_links(self.links)

    def compute_gradients(self, rules: Sequence[Rule]) -> list[Blocks]:
        """Compute the gradient under each rule. Random rules must be sampled first."""
        for rule in rules:
            self.validate_rule(rule)
        primitives = [_as_primitive(rule) for rule in rules if not isinstance(rule, Shifted)]
        gradients = iter(self.run_backward_passes(primitives))
        return [
            self._average_over_shifts(rule) if isinstance(rule, Shifted) else next(gradients)
            for rule in rules
        ]

    def split_by_lag(self, rule: Rule, max_lag_count: int) -> Iterator[Array]:
        """Validate `rule`, and split its gradient as `run_backward_pass_by_lag` does."""
        self.validate_rule(rule)
        if not isinstance(rule, Shifted):
            return self.run_backward_pass_by_lag(_as_primitive(rule), max_lag_count)
        terms = enumerate(self.run_backward_pass_by_lag(FULL, max_lag_count))
        return (rule.get_lag_weight(index * self.segment_length) * term for index, term in terms)

    def _average_over_shifts(self, rule: Shifted) -> Blocks:
        # Averaging the differences from the first component keeps untruncated blocks exact.
        components = rule.iter_components(self.steps, self.segment_length)
        (first,) = self.run_backward_passes([next(components)[1]])
        mean = dict(first)
        for weight, component in components:
            (blocks,) = self.run_backward_passes([component])
            mean = {name: mean[name] + weight * (blocks[name] - first[name]) for name in mean}
        return mean


def _as_primitive(rule: Rule) -> PrimitiveRule:
    assert isinstance(rule, PrimitiveRule), f"{rule} must be sampled or called first"
    return rule

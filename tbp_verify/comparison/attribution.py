"""Exact attribution of the truncation error to links, steps and units.

The difference g = full - truncated is the full backpropagation of the cotangents d that the rule
drops. With ḣ the tangent of the states along g, the products <d, ḣ> therefore sum to |g|².
"""

import math
from dataclasses import dataclass

import numpy as np

from tbp_verify.comparison.divergence import Status
from tbp_verify.core.arrays import UNDERFLOW_THRESHOLD, Array, Blocks, compute_norm
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import format_table
from tbp_verify.core.rules import CellRule, Custom, LinkRule, RandomRule, Rule, RuleLike, parse_rule
from tbp_verify.gradients import AnyCase, linearize_case, sample_rule

# If the terms of a difference exceed it by this factor, the difference is only rounding error.
_MAX_CANCELLATION = 1e14


@dataclass(frozen=True)
class Blame:
    """The attribution of a rule's truncation error, as shares that sum to 1 and may be negative.

    Attributes:
        rule: The rule.
        status: "ok"; "zero" if the rule drops nothing that float64 can resolve; or "overflow".
            There are shares only if it is "ok".
        shares: A (T, units) array for each link. `shares[link][t, j]` belongs to the cotangent that
            step t would have sent through that link to unit j of step t - 1.
        sources: The state that each link reads.
    """

    rule: Rule
    status: Status
    shares: Blocks
    sources: dict[str, str]

    @property
    def by_edge(self) -> dict[str, float]:
        """The total share of each edge or carry."""
        return {link: float(shares.sum()) for link, shares in self.shares.items()}

    @property
    def by_step(self) -> Array:
        """The total share of each step."""
        by_link = np.array([shares.sum(axis=1) for shares in self.shares.values()], ndmin=2)
        return np.asarray(by_link.sum(axis=0))

    @property
    def by_unit(self) -> Blocks:
        """For each state, the share of the cotangents that did not reach each of its units."""
        totals: Blocks = {}
        for link, shares in self.shares.items():
            totals[self.sources[link]] = totals.get(self.sources[link], 0) + shares.sum(axis=0)
        return totals

    def records(self) -> list[dict[str, object]]:
        """Return one dict for each link and step, as rows for `pandas.DataFrame`."""
        return [
            {"link": link, "step": step, "share": float(share)}
            for link, shares in self.shares.items()
            for step, share in enumerate(shares.sum(axis=1))
        ]

    def __repr__(self) -> str:
        if self.status != "ok":
            cause = "is zero" if self.status == "zero" else "overflows"
            return f"The gap between full and {self.rule} {cause}, so it has no shares."
        rows = [[link, f"{share:.1%}"] for link, share in self.by_edge.items()]
        return format_table([f"where {self.rule} drops error", "share"], rows)


def supports_attribution(rule: Rule) -> bool:
    """Return whether `rule` drops paths by the links that they cross, and not by their length."""
    return isinstance(rule, LinkRule | CellRule | RandomRule)


@np.errstate(all="ignore")
def attribute(case: AnyCase, rule: RuleLike = "tbp", *, seed: int = 0) -> Blame:
    """Attribute the difference between the full gradient and a rule's to links, steps and units.

    Args:
        case: The model and data, from `Case`, `Recipe.case` or `unroll`.
        rule: A rule string for a rule that cuts links, such as "tbp" or "chunk:32".
        seed: The seed from which a random rule is sampled once.

    Returns:
        The shares of the difference.

    Raises:
        InputError: If `rule` is a function, drops paths by their length or is invalid for the
            case, or if a resource limit is exceeded.

    Example:
        >>> import tbp_verify as tv
        >>> list(tv.attribute(tv.Recipe("gru").case(), "tbp").by_edge)
        ['reset.h', 'update.h', 'recall.h']
    """
    rule, linearization = parse_rule(rule), linearize_case(case)
    sampled_rule = sample_rule(rule, linearization, seed)
    if isinstance(sampled_rule, Custom):
        raise InputError(
            f"rule {rule.name!r} is a function, which does not expose the cotangents that it "
            "drops; use compare() for its relative error by block"
        )
    if not isinstance(sampled_rule, LinkRule | CellRule):
        raise InputError(
            f"rule {rule.name!r} drops paths by their length and cuts no link, so it cannot be "
            "attributed to links; use horizon(), which splits the gradient by lag"
        )
    difference, project_onto = linearization.compute_dropped_cotangents(sampled_rule)
    norm = compute_norm(linearization.flatten_included(difference))
    if norm < UNDERFLOW_THRESHOLD:
        return Blame(rule, "zero", {}, {})

    direction = {name: difference[name] / norm for name in linearization.included_blocks}
    shares = {link: product / norm for link, product in project_onto(direction).items()}
    cancellation = sum(np.abs(array).sum() for array in shares.values())
    if not math.isfinite(norm + cancellation):
        return Blame(rule, "overflow", {}, {})
    if cancellation > _MAX_CANCELLATION or cancellation * linearization.rounding_floor > 1:
        return Blame(rule, "zero", {}, {})
    return Blame(rule, "ok", shares, {link: linearization.links.states[link] for link in shares})

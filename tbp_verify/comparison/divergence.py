"""Metrics of the difference between one rule's gradient and another's, usually the full one."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from tbp_verify.core.arrays import UNDERFLOW_THRESHOLD, Array, Blocks, compute_norm, flatten_blocks
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import (
    escape_unprintable,
    format_number,
    format_percent,
    format_table,
)
from tbp_verify.core.rules import FULL, Rule, RuleLike, parse_rule
from tbp_verify.gradients import AnyCase, compute_rule_gradients, linearize_case

Status = Literal["ok", "zero", "overflow"]


@dataclass(frozen=True)
class Divergence:
    """Four metrics of a truncated gradient against the full one. Undefined ones are None, not NaN.

    Attributes:
        status: "zero" if either gradient is zero or underflows, "overflow" if either is not
            finite, and otherwise "ok".
        error: |truncated - full| / |full|, or 0 if both are zero.
        cosine: The cosine of the angle between the gradients.
        norm_ratio: |truncated| / |full|.
        sign_agreement: The fraction of entries with equal signs, among those not zero in both.
    """

    status: Status
    error: float | None = None
    cosine: float | None = None
    norm_ratio: float | None = None
    sign_agreement: float | None = None


@np.errstate(all="ignore")
def compute_divergence(truncated: Array, full: Array) -> Divergence:
    """Return the metrics of two flat vectors, at any scale that float64 can represent."""
    truncated_norm, full_norm = compute_norm(truncated), compute_norm(full)
    if not (math.isfinite(truncated_norm) and math.isfinite(full_norm)):
        return Divergence("overflow")
    if full_norm < UNDERFLOW_THRESHOLD:
        return Divergence("zero", error=None if truncated_norm or full_norm else 0.0)
    error, norm_ratio = compute_norm(truncated - full) / full_norm, truncated_norm / full_norm
    if not math.isfinite(error):
        return Divergence("overflow")
    nonzero_count = int(np.count_nonzero(np.logical_or(truncated, full)))
    mismatch_count = int(np.count_nonzero(np.sign(truncated) != np.sign(full)))
    sign_agreement = (nonzero_count - mismatch_count) / nonzero_count
    if truncated_norm < UNDERFLOW_THRESHOLD:
        return Divergence("zero", error, None, norm_ratio, sign_agreement)
    if 1e-200 < truncated_norm * full_norm < 1e200:
        cosine = float(np.vdot(truncated, full)) / (truncated_norm * full_norm)
    else:
        cosine = float(np.vdot(truncated / truncated_norm, full / full_norm))
    return Divergence("ok", error, max(-1.0, min(1.0, cosine)), norm_ratio, sign_agreement)


def describe_rounding_floor(error: float | None, rounding_floor: float) -> list[str]:
    """Return one sentence if `error` is within a nonzero `rounding_floor`, and otherwise none."""
    if error is None or not rounding_floor or error > rounding_floor:
        return []
    return [
        f"This error is below the rounding floor, which is {format_percent(rounding_floor)} in "
        "the model's own precision. Use float64 to measure it."
    ]


def describe_scope(included_blocks: Collection[str], blocks: Collection[str]) -> str:
    """Return the label of the aggregate metric, which excludes the readout of a `Model`."""
    return "all" if len(included_blocks) == len(blocks) else "all but the readout"


class Comparison(Divergence):
    """Two gradients and their `Divergence`, as returned by `compare`.

    Args:
        rule: The rule under test.
        truncated: The gradient under `rule`, by block name.
        full: The gradient under `against`, by block name.
        counted: The blocks over which the aggregate metrics are computed.
        against: The reference rule.
        rounding_floor: The relative error that rounding alone can cause; 0 in float64.
        every: The number of steps between the boundaries at which the rule can cut.
    """

    def __init__(
        self,
        rule: Rule,
        truncated: Blocks,
        full: Blocks,
        counted: Sequence[str],
        against: Rule = FULL,
        rounding_floor: float = 0.0,
        every: int = 1,
    ) -> None:
        self.rule, self.against, self.truncated, self.full = rule, against, truncated, full
        self.counted, self.rounding_floor, self._segment_length = counted, rounding_floor, every
        vars(self).update(vars(self._compute_divergence(counted)))  # the base class is frozen

    def _compute_divergence(self, blocks: Sequence[str]) -> Divergence:
        truncated, full = flatten_blocks(self.truncated, blocks), flatten_blocks(self.full, blocks)
        return compute_divergence(truncated, full)

    def over(self, *blocks: str) -> Divergence:
        """Compute the divergence over several blocks together, such as those of a gate or layer.

        Args:
            *blocks: At least one block name.

        Returns:
            The metrics of the concatenated blocks.

        Raises:
            InputError: If `blocks` is empty or contains an unknown name.
        """
        if not blocks or not self.full.keys() >= set(blocks):
            raise InputError(
                escape_unprintable(f"expected blocks among {', '.join(self.full)}, not {blocks}")
            )
        return self._compute_divergence(blocks)

    @cached_property
    def blocks(self) -> dict[str, Divergence]:
        """The divergence of each block."""
        return {name: self.over(name) for name in self.full}

    def records(self) -> list[dict[str, object]]:
        """Return one dict for each block, as rows for `pandas.DataFrame`."""
        return [{"block": name} | vars(divergence) for name, divergence in self.blocks.items()]

    def __repr__(self) -> str:
        title = f"{self.rule} vs {self.against}"
        aggregate = describe_scope(self.counted, self.full), self
        rows = [
            [
                name,
                *map(format_number, (row.error, row.cosine, row.norm_ratio, row.sign_agreement)),
                "" if row.status == "ok" else f"({row.status})",
            ]
            for name, row in [aggregate, *self.blocks.items()]
        ]
        table = format_table([title, "error", "cosine", "norm ratio", "same sign", ""], rows)
        lines = [table, *describe_rounding_floor(self.error, self.rounding_floor)]
        if self._segment_length > 1:
            lines.append(f"The rule cuts only between segments of {self._segment_length} steps.")
        return "\n".join(lines)


def compare(
    case: AnyCase, rule: RuleLike = "tbp", against: RuleLike = "full", seed: int = 0
) -> Comparison:
    """Compare the gradients of a case under two rules.

    Args:
        case: The model and data, from `Case`, `Recipe.case` or `unroll`.
        rule: A rule string such as "chunk:32", or a function `rule(case, rng)`.
        against: The reference rule.
        seed: The seed from which a random rule is sampled once.

    Returns:
        Both gradients, with their metrics in aggregate and by block.

    Raises:
        InputError: If a rule is invalid for the case, or a resource limit is exceeded.

    Example:
        >>> import tbp_verify as tv
        >>> tv.compare(tv.Recipe("lstm", steps=8).case(), "chunk:8").error
        0.0
    """
    rule, against, linearization = parse_rule(rule), parse_rule(against), linearize_case(case)
    truncated, full = compute_rule_gradients(case, linearization, [rule, against], seed)
    for name in linearization.fixed_blocks:
        truncated.pop(name, None)
        full.pop(name, None)
    return Comparison(
        rule,
        truncated,
        full,
        linearization.included_blocks,
        against,
        linearization.rounding_floor,
        linearization.segment_length,
    )

"""Repeated sampling of one rule's gradient on one case."""

from collections.abc import Iterator
from itertools import count, repeat

import numpy as np

from tbp_verify.core.arrays import Array, flatten_blocks
from tbp_verify.core.rules import Custom, RandomRule, Rule
from tbp_verify.gradients import AnyCase
from tbp_verify.gradients.custom import CustomRuleRunner
from tbp_verify.gradients.linearization import Linearization


def sample_gradient_vectors(
    case: AnyCase, linearization: Linearization, rule: Rule, rng: np.random.Generator
) -> Iterator[Array]:
    """Return an infinite iterator of gradient samples. Callers must not modify the vectors."""
    if isinstance(rule, Custom):
        return CustomRuleRunner(rule, case, linearization).sample_vectors(rng)
    linearization.validate_rule(rule)

    def compute_vector(sample: Rule) -> Array:
        (blocks,) = linearization.compute_gradients([sample])
        return flatten_blocks(blocks, linearization.trainable_shapes)

    if isinstance(rule, RandomRule):
        return (compute_vector(rule.draw_sample(rng, linearization.steps)) for _ in count())
    return repeat(compute_vector(rule))

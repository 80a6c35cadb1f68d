"""Operations on a single case: comparing rules with the full gradient, and fingerprinting."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from tbp_verify.backends.arrays import to_numpy
from tbp_verify.comparison.divergence import Comparison
from tbp_verify.core.arrays import Array, Blocks, compute_norm, flatten_blocks
from tbp_verify.core.rules import FULL, Custom, Rule
from tbp_verify.core.trees import Tree
from tbp_verify.gradients import AnyCase, compute_rule_gradients, linearize_case
from tbp_verify.gradients.custom import NotFiniteError
from tbp_verify.models.case import Case
from tbp_verify.reporting.results import ROUNDING_TOLERANCE


def compare_rules(case: AnyCase, rules: Sequence[Rule], seed: int) -> list[Comparison]:
    """Compare each rule with the full gradient. NaN from a custom rule counts as an overflow."""
    linearization = linearize_case(case)
    built_in = [rule for rule in dict.fromkeys([FULL, *rules]) if not isinstance(rule, Custom)]
    gradients = compute_rule_gradients(case, linearization, built_in, seed)
    by_rule = dict(zip(built_in, gradients, strict=True))
    trained_blocks = [name for name in by_rule[FULL] if name not in linearization.fixed_blocks]

    def get_gradient(rule: Rule) -> Blocks:
        if not isinstance(rule, Custom):
            return {name: by_rule[rule][name] for name in trained_blocks}
        try:
            return compute_rule_gradients(case, linearization, [rule], seed)[0]
        except NotFiniteError:
            return {name: np.full_like(by_rule[FULL][name], np.nan) for name in trained_blocks}

    full = get_gradient(FULL)
    included, floor = linearization.included_blocks, linearization.rounding_floor
    return [Comparison(rule, get_gradient(rule), full, included, FULL, floor) for rule in rules]


def compare_rule(case: AnyCase, rule: Rule, seed: int) -> Comparison:
    """Compare one rule with the full gradient, as `compare_rules` does."""
    return compare_rules(case, [rule], seed)[0]


@np.errstate(all="ignore")
def are_gradients_close(first: Comparison, second: Comparison) -> bool:
    """Return whether the two truncated gradients are equal up to rounding."""
    first_vector = flatten_blocks(first.truncated, first.counted)
    second_vector = flatten_blocks(second.truncated, second.counted)
    if first.status != second.status or first_vector.shape != second_vector.shape:
        return False
    tolerance = max(ROUNDING_TOLERANCE, first.rounding_floor) * compute_norm(first_vector)
    return not compute_norm(first_vector - second_vector) > tolerance  # two overflows are close


@np.errstate(over="ignore")
def compute_fingerprint(case: AnyCase) -> str:
    """Hash the arrays of `case` in single precision, since the last digits vary by machine."""
    digest = hashlib.sha256()
    for array in _iter_arrays(case):
        digest.update(np.ascontiguousarray(array, np.complex64).tobytes())
    return digest.hexdigest()[:10]


def _iter_arrays(case: AnyCase) -> Iterator[Array]:
    if isinstance(case, Case):
        yield from (*case.params.values(), case.inputs, case.mask, *case.state.values())
        yield from [] if case.targets is None else [case.targets]
        return
    for leaf in (*case.autodiff.weights.values(), *Tree(case.data, "data").leaves.values()):
        with suppress(TypeError):  # not convertible, such as a JAX random key
            yield to_numpy(leaf)

"""Calls a user-defined rule, and validates its result against the blocks of the case."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from tbp_verify.backends.arrays import describe_value, to_numpy
from tbp_verify.backends.randomness import seed_global_generators
from tbp_verify.core.arrays import Array, Blocks, compute_norm, flatten_blocks
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list
from tbp_verify.core.rules import FULL, Custom
from tbp_verify.core.trees import Tree
from tbp_verify.gradients.linearization import Linearization
from tbp_verify.gradients.unrolled import Unrolled
from tbp_verify.models.case import Case

_MAX_LISTED_NAMES = 8
_OVERFLOW_RISK_NORM = 1e150  # above this gradient norm, a correct rule's intermediates can overflow


class NotFiniteError(InputError):
    """A rule returned NaN or inf on a case whose full gradient is finite."""


def seed_global_rngs_from(rng: np.random.Generator) -> AbstractContextManager[None]:
    """Seed the global generators with a stream that differs from `rng` and from small seeds."""
    return seed_global_generators(int(rng.spawn(1)[0].integers(2**32)))


class CustomRuleRunner:
    """Evaluates one user-defined rule on one case.

    The rule may omit fixed blocks. It may return inf or NaN only if the full gradient overflows.
    """

    def __init__(self, rule: Custom, case: Case | Unrolled, linearization: Linearization) -> None:
        self._rule, self._case, self._linearization = rule, case, linearization
        self._shapes = linearization.trainable_shapes

    def compute_gradient(self, rng: np.random.Generator) -> Blocks:
        """Call the rule once, and return float64 or complex128 copies of its blocks."""
        protect_case = self._make_context_factory()
        with seed_global_rngs_from(rng), protect_case():
            return self._to_blocks(self._call_rule(rng))

    def sample_vectors(self, rng: np.random.Generator) -> Iterator[Array]:
        """Call the rule indefinitely, and yield each gradient as one vector."""
        protect_case = self._make_context_factory()
        while True:
            with protect_case():
                vector = self._to_vector(self._call_rule(rng))
            yield vector

    def _make_context_factory(self) -> Callable[[], AbstractContextManager[None]]:
        """Guard against in-place updates: unlike a `Case`, `Unrolled` shares the user's arrays."""
        if isinstance(self._case, Case):
            return nullcontext
        return partial(self._case.restore_for_rule, self._rule.name, self._case.record_draw_order())

    def _call_rule(self, rng: np.random.Generator) -> Any:
        try:
            return self._rule.function(self._case, rng)
        except TypeError:
            _validate_signature(self._rule)
            raise

    def _to_vector(self, result: Any) -> Array:
        """Flatten `result`, with a fast path for a dict of finite float64 arrays."""
        shapes = self._shapes
        if not self._linearization.complex_blocks and _get_ndarray_shapes(result) == shapes:
            vector = np.concatenate([result[name] for name in shapes], axis=None)
            if vector.dtype == np.float64 and math.isfinite(compute_norm(vector)):
                return vector
        return flatten_blocks(self._to_blocks(result), shapes)

    def _to_blocks(self, result: Any) -> Blocks:
        is_flat = isinstance(result, dict) and result.keys() == self._shapes.keys()
        leaves = result if is_flat else self._flatten_tree(result)
        if absent := [name for name in self._shapes if leaves.get(name) is None]:
            # PyTorch returns None for a parameter that the loss does not use.
            (full,) = self._linearization.run_backward_passes([FULL])
            if missing := [name for name in absent if name not in leaves or full[name].any()]:
                raise InputError(
                    f"rule {self._rule.name!r} returned no gradient for {_format_names(missing)}; "
                    "return an array for each trainable block"
                )
            leaves = leaves | {name: full[name] for name in absent}
        blocks = {name: self._to_block(name, leaves[name]) for name in self._shapes}
        if not math.isfinite(compute_norm(flatten_blocks(blocks, blocks))):
            self._validate_overflow(blocks)
        return blocks

    def _flatten_tree(self, result: Any) -> dict[str, Any]:
        """Return the leaves of `result` by name, and reject names that the case does not have."""
        known = {*self._shapes, *_get_untrained_blocks(self._case)}
        leaves = Tree(result, "params").leaves
        if leaves.keys().isdisjoint(self._shapes):
            keys = f" with {_format_names(leaves)}" if isinstance(result, dict) else ""
            raise InputError(
                f"rule {self._rule.name!r} must return a dict with the gradient of each block "
                f"({_format_names(self._shapes)}), but it returned {describe_value(result)}{keys}"
            )
        if unknown := [n for n, value in leaves.items() if n not in known and value is not None]:
            missing = [name for name in self._shapes if name not in leaves]
            suffix = f", and no gradient for {_format_names(missing)}" if missing else ""
            raise InputError(
                f"rule {self._rule.name!r} returned the unknown keys {_format_names(unknown)}"
                f"{suffix}; use the block names of the case"
            )
        return leaves

    def _to_block(self, name: str, value: Any) -> Array:
        prefix = f"rule {self._rule.name!r} returned a gradient for {name!r} that"
        try:
            block = to_numpy(value)
        except TypeError, ValueError:
            raise InputError(f"{prefix} is {describe_value(value)}; expected an array") from None
        if block.shape != self._shapes[name]:
            raise InputError(f"{prefix} has shape {block.shape}; expected {self._shapes[name]}")
        if name in self._linearization.complex_blocks:
            return block.astype(complex, copy=False)
        if block.dtype.kind == "c":
            raise InputError(f"{prefix} is complex; the block is real, so return the real part")
        return block

    def _validate_overflow(self, blocks: Blocks) -> None:
        """Raise `NotFiniteError` for inf or NaN, unless the full gradient is near overflow too."""
        (full,) = self._linearization.run_backward_passes([FULL])
        names = [name for name, block in blocks.items() if not np.isfinite(block).all()]
        if names and compute_norm(flatten_blocks(full, full)) < _OVERFLOW_RISK_NORM:
            kind = "NaN" if any(np.isnan(blocks[name]).any() for name in names) else "an infinity"
            raise NotFiniteError(
                f"rule {self._rule.name!r} returned {kind} in the gradient of "
                f"{_format_names(names)}, where the full gradient is finite"
            )


def _get_ndarray_shapes(result: Any) -> dict[str, Any]:
    """Return the shape of each value of a dict, or False for a value that is not an ndarray."""
    items = result.items() if isinstance(result, dict) else ()
    return {name: type(value) is np.ndarray and value.shape for name, value in items}


def _get_untrained_blocks(case: Case | Unrolled) -> Collection[str]:
    if isinstance(case, Case):
        return case.model.fixed
    return case.autodiff.parameters.leaves.keys() - case.autodiff.parameters.canonical_names.keys()


def _format_names(names: Iterable[str]) -> str:
    return escape_unprintable(format_list(names, _MAX_LISTED_NAMES))


def _validate_signature(rule: Custom) -> None:
    try:
        with suppress(ValueError):  # a built-in function may have no signature
            inspect.signature(rule.function).bind(None, None)
    except TypeError as error:
        raise InputError(f"rule {rule.name!r} must take (case, rng): {error}") from None

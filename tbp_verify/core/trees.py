"""Nested containers of arrays, whose leaves are named by their dotted paths."""

import copy
import dataclasses
import operator
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import optree

from tbp_verify.core.errors import InputError

# A private namespace, so that the user's own optree settings are unaffected.
_NAMESPACE = "tbp_verify"
_PROCESS_CONTEXTS = ExitStack()  # never closed
_PROCESS_CONTEXTS.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))

# The children, a function that builds the container from new children, and the children's keys.
# The function is optree's node metadata, and must not keep the old children alive.
_FlattenedNode = tuple[list[Any], Callable[[Any], Any], list[Any]]


class Tree:
    """Arbitrarily nested dicts, lists, tuples, dataclasses and types registered with JAX.

    A tree that is a single leaf names it `root`. `None` is a leaf, as is any value for which
    `is_leaf` returns true.
    """

    def __init__(self, tree: Any, root: str, is_leaf: Callable[[Any], bool] | None = None) -> None:
        self._root = root
        while True:
            self._values, self._spec = optree.tree_flatten(
                tree, is_leaf, none_is_leaf=True, namespace=_NAMESPACE
            )
            leaf_types: set[type] = {type(v) for v in self._values if not (is_leaf and is_leaf(v))}
            unregistered_types = list(filter(_find_flattener, leaf_types))
            if not unregistered_types:
                break
            for node_type in unregistered_types:
                _register_node_type(node_type)

    @cached_property
    def leaves(self) -> dict[str, Any]:
        names = [self._root if path is None else path for path in _format_paths(self._spec)]
        leaves = dict(zip(names, self._values, strict=True))
        if len(leaves) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise InputError(f"two arrays share the name {duplicate!r}; rename one")
        return leaves

    def replace_leaves(self, changes: Mapping[str, Any]) -> Any:
        """Return a tree of the same structure, with the leaves named in `changes` replaced."""
        return self._spec.unflatten(changes.get(name, leaf) for name, leaf in self.leaves.items())

    def map_leaves(self, function: Callable[[Any], Any]) -> Any:
        """Return a tree of the same structure, with `function` applied to every leaf."""
        return self._spec.unflatten(map(function, self._values))


@lru_cache(maxsize=64)
def _format_paths(spec: optree.PyTreeSpec) -> list[str | None]:
    def format_key(entry: optree.PyTreeEntry) -> str:
        return str(entry.field if isinstance(entry, optree.NamedTupleEntry) else entry.entry)

    return [".".join(map(format_key, path)) if path else None for path in spec.accessors()]


def _flatten_jax_node(node: Any) -> _FlattenedNode:
    tree_util = sys.modules["jax"].tree_util
    pairs, treedef = tree_util.tree_flatten_with_path(node, is_leaf=lambda child: child is not node)
    keys = [tree_util.keystr(path, simple=True) for path, _ in pairs]
    return [child for _, child in pairs], partial(tree_util.tree_unflatten, treedef), keys


def _flatten_mapping(node: Any) -> _FlattenedNode:
    keys, node_type = list(node), type(node)

    def fill_template(template: Any, children: Any) -> Any:
        items = dict(zip(keys, children, strict=True))
        if not issubclass(node_type, dict):
            return node_type(items)
        mapping = copy.copy(template)
        mapping.update(items)
        return mapping

    template = fill_template(node, [None] * len(keys)) if isinstance(node, dict) else None
    return list(node.values()), partial(fill_template, template), keys


def _flatten_dataclass(node: Any) -> _FlattenedNode:
    names = [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]

    def fill_template(template: Any, children: Any) -> Any:
        instance = copy.copy(template)  # bypasses __init__, which the user may have overridden
        for name, child in zip(names, children, strict=True):
            object.__setattr__(instance, name, child)
        return instance

    template = fill_template(node, [None] * len(names))
    return [getattr(node, name) for name in names], partial(fill_template, template), names


def _flatten_sequence(node: Any) -> _FlattenedNode:
    return list(node), type(node), list(range(len(node)))


@cache
def _find_flattener(node_type: type) -> Callable[[Any], _FlattenedNode] | None:
    """Return the flatten function for a type that optree does not know, or None for a leaf."""
    tree_util = getattr(sys.modules.get("jax"), "tree_util", None)
    if tree_util and node_type is not type(None) and tree_util.is_tree_node(node_type):
        return _flatten_jax_node
    if issubclass(node_type, Mapping):
        return _flatten_mapping
    if dataclasses.is_dataclass(node_type):
        return _flatten_dataclass
    return _flatten_sequence if issubclass(node_type, list | tuple) else None


@cache
def _register_node_type(node_type: type) -> None:
    flatten: Any = _find_flattener(node_type)
    unflatten: Any = operator.call
    optree.register_pytree_node(node_type, flatten, unflatten, namespace=_NAMESPACE)

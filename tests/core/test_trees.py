"""`Tree` preserves container types and names leaves by their paths."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest

import tbp_verify as tv
from tbp_verify.core.trees import Tree

Pair = namedtuple("Pair", "h c")


@dataclass(frozen=True)
class CustomInitDataclass:
    h: int
    c: int

    def __init__(self, **fields):
        vars(self).update(fields)


class DictSubclass(dict):
    pass


@pytest.mark.parametrize(
    "container",
    [dict, OrderedDict, DictSubclass, Pair, CustomInitDataclass, lambda **k: MappingProxyType(k)],
)
def test_leaf_names_and_container_type(container):
    tree = Tree([container(h=1, c=None), 3], "root")
    assert list(tree.leaves.items()) == [("0.h", 1), ("0.c", None), ("1", 3)]
    rebuilt = tree.replace_leaves({"0.c": 2})
    assert rebuilt == [container(h=1, c=2), 3]
    assert type(rebuilt[0]) is type(container(h=1, c=2))


class ListSubclass(list):
    pass


def test_sequence_subclass_roundtrip():
    for length in (1, 2):
        tree = Tree(ListSubclass(range(length)), "root")
        assert list(tree.leaves) == [str(index) for index in range(length)]
        assert type(tree.map_leaves(str)) is ListSubclass


def test_single_leaf_uses_root_name():
    assert Tree(1, "root").leaves == {"root": 1}


def test_duplicate_leaf_name_raises():
    with pytest.raises(tv.InputError, match=r"'a\.b'"):
        _ = Tree({"a": {"b": 1}, "a.b": 2}, "root").leaves

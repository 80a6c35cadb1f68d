"""The parser of rule strings."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable
from tbp_verify.core.rules import types
from tbp_verify.core.rules.base import Rule

RuleLike = str | Rule | Callable[..., Any]


def _make_order(name: str, max_crossings: str) -> Rule:
    return types.Order(name, int(max_crossings)) if int(max_crossings) else types.Tbp(name)


def _make_tbptt(name: str, stride: str, reach: str) -> Rule:
    if int(stride) > int(reach):
        raise InputError(f"rule {name!r}: tbptt:K1,K2 requires 1 <= K1 <= K2")
    if stride == reach:
        return types.Chunk(name, int(stride))
    return types.Tbptt(name, int(stride), int(reach))


def _make_detach(name: str, probability: str) -> Rule:
    if float(probability) > 1:
        raise InputError(f"rule {name!r}: detach:P requires a probability P from 0 to 1")
    return types.Detach(name, float(probability))


def _make_artbp(name: str, length: str) -> Rule:
    if int(length) < 2:
        raise InputError(f"rule {name!r}: artbp:K requires K >= 2, since K=1 cuts every step")
    return types.Artbp(name, int(length))


# Each factory receives the normalized rule string, then the groups of its placeholder's pattern.
_FACTORIES: dict[str, Callable[..., Rule]] = {
    "full": types.Full,
    "tbp": types.Tbp,
    "snap1": types.Snap1,
    "layerwise": types.Layerwise,
    "order:N": _make_order,
    "window:K": lambda name, length: _make_tbptt(name, "1", length),
    "chunk:K": lambda name, length: types.Chunk(name, int(length)),
    "shifted:K": lambda name, length: types.Shifted(name, int(length)),
    "tbptt:K1,K2": _make_tbptt,
    "cut:A+B": lambda name, names: types.Cut(name, frozenset(names.split("+"))),
    "detach:P": _make_detach,
    "artbp:K": _make_artbp,
}
RULE_SYNTAXES = tuple(_FACTORIES)

_LENGTH_PATTERN = "([1-9][0-9]{0,17})"
_PLACEHOLDER_PATTERNS = {
    "": "",
    "N": ":([0-9]{1,18})",
    "K": f":{_LENGTH_PATTERN}",
    "K1,K2": f":{_LENGTH_PATTERN},{_LENGTH_PATTERN}",
    "A+B": r":([\w.]+(?:\+[\w.]+)*)",
    "P": r":([0-9]*\.?[0-9]+(?:e-[0-9]+)?)",
}


def parse_rule(rule: RuleLike) -> Rule:
    """Convert a string such as `"chunk:32"`, or a user's function, to a `Rule`."""
    if isinstance(rule, Rule):
        return rule
    if callable(rule):
        function = rule.func if isinstance(rule, partial) else rule
        name = getattr(function, "__name__", type(function).__name__)
        return types.Custom(escape_unprintable(name), rule)
    return _parse_string(str(rule))


@lru_cache(1024)
def _parse_string(rule: str) -> Rule:
    # The names after `cut:` are the user's, so only the keyword is case-insensitive.
    keyword, colon, arguments = re.sub(r"\s*([:,+])\s*", r"\1", rule.strip()).partition(":")
    name = keyword.lower() + colon + arguments
    for syntax, factory in _FACTORIES.items():
        prefix, _, placeholder = syntax.partition(":")
        if match := re.fullmatch(prefix + _PLACEHOLDER_PATTERNS[placeholder], name):
            return factory(name, *match.groups())
    raise InputError(
        f"unknown or malformed rule {rule!r}; the rules are {', '.join(RULE_SYNTAXES)}, "
        "with integers K >= 1 and N >= 0"
    )

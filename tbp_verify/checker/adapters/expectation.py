"""The rule that each block is expected to follow."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from tbp_verify.checker.verdict import format_block_names
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable, format_list
from tbp_verify.core.rules import FULL, CellRule, Custom, RandomRule, Rule, Scaled, parse_rule

Expect = str | Rule | Mapping[str, str | Rule] | Mapping[str | tuple[str, ...], str | Rule]

_UNSUPPORTED_RULE_MESSAGES: dict[type[Rule], str] = {
    CellRule: "needs the inside of the cell, which step does not expose; name the states to cut "
    "with cut:A+B, for each block if necessary, or write the cuts into step with tv.stop",
    RandomRule: "is random, and check compares single gradients; measure its mean with tv.bias",
    Scaled: "is one draw of a random rule; measure the rule's mean with tv.bias",
    Custom: "is a function, and check needs a rule's name; write its cuts into step with "
    "tv.stop, or compare it with another rule through tv.assert_aligned",
}


def _parse_verifiable_rule(expect: str | Rule) -> Rule:
    rule = parse_rule(expect)
    for rule_class, message in _UNSUPPORTED_RULE_MESSAGES.items():
        if isinstance(rule, rule_class):
            raise InputError(f"rule {rule.name!r} {message}")
    return rule


def parse_expected_rules(expect: Expect) -> dict[str, Rule]:
    """Return the rule for each key of `expect`. A tuple key applies to each of its members."""
    return {
        str(key): _parse_verifiable_rule(rule)
        for keys, rule in (expect if isinstance(expect, Mapping) else {"*": expect}).items()
        for key in (keys if isinstance(keys, tuple) else (keys,))
    }


def _get_match_specificity(key: str, name: str) -> tuple[bool, int] | None:
    """Rank a key that is the block's name, a prefix of its path or a glob; or else return None."""
    is_match = f"{name}.".startswith(f"{key}.") or fnmatchcase(name, key)
    return (key == name, len(key.replace("*", ""))) if is_match else None


class Expectation:
    """Assigns each block the rule of its most specific key, or `full` if no key matches it."""

    def __init__(self, expect: Expect, names: Collection[str]) -> None:
        rules = parse_expected_rules(expect)
        unknown = [key for key in rules if not any(_get_match_specificity(key, n) for n in names)]
        if unknown:
            raise InputError(
                escape_unprintable(
                    f"expect names {format_list(map(repr, unknown))}, but the trained blocks are "
                    f"{format_block_names(names)}"
                )
            )
        self.rules: dict[str, Rule] = {}
        self.blocks_by_rule: dict[Rule, list[str]] = {}
        for name in names:
            ranks = {key: rank for key in rules if (rank := _get_match_specificity(key, name))}
            self.rules[name] = rules[max(ranks, key=ranks.__getitem__)] if ranks else FULL
            self.blocks_by_rule.setdefault(self.rules[name], []).append(name)

    @property
    def truncations(self) -> list[Rule]:
        """The expected rules other than `full`."""
        return [rule for rule in self.blocks_by_rule if rule != FULL]

    @property
    def common_rule(self) -> Rule | None:
        """The rule of all the blocks, if they share one."""
        return next(iter(self.blocks_by_rule)) if len(self.blocks_by_rule) == 1 else None

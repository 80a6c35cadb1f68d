"""Every rule syntax parses to a class that defines its own description."""

import pytest

from tbp_verify.core.rules import RULE_SYNTAXES, Links, parse_rule

ARGUMENTS = {"": "", "N": ":2", "K": ":3", "K1,K2": ":2,4", "A+B": ":c", "P": ":0.5"}
RULE_NAMES = [
    keyword + ARGUMENTS[placeholder]
    for keyword, _, placeholder in (syntax.partition(":") for syntax in RULE_SYNTAXES)
]


@pytest.mark.parametrize("name", RULE_NAMES)
def test_parse_rule_normalizes_keyword_case(name):
    keyword, colon, arguments = name.partition(":")
    assert parse_rule(keyword.upper() + colon + arguments).name == name


def test_rule_descriptions_distinct():
    links = Links.from_state_names(["h", "c"])
    rules = [*RULE_NAMES, lambda case, rng: None]
    assert len({parse_rule(rule).describe(links) for rule in rules}) == len(rules)

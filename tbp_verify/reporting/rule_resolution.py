"""Resolution of `rule` arguments to rules with unique names.

A sweep over a rule's parameter produces functions with the same `__name__`. They are distinguished
by their file or their bound values, or else numbered.
"""

import dis
import inspect
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial, wraps
from numbers import Number
from typing import Any

import numpy as np

from tbp_verify.backends.user_errors import wrap_user_errors
from tbp_verify.core.errors import InputError
from tbp_verify.core.formatting import escape_unprintable
from tbp_verify.core.rules import RULE_SYNTAXES, Custom, Rule, RuleLike, parse_rule
from tbp_verify.gradients import AnyCase
from tbp_verify.reporting.arguments import is_file_reference, load_with_name

NUMBER_SEPARATOR = " #"  # as in "windowed #2"
_MAX_VALUES_LENGTH = 60  # characters; a longer name would widen the tables


def resolve_rules(arguments: Sequence[RuleLike]) -> list[Rule]:
    """Resolve each distinct argument to a rule with a unique name."""
    if not arguments:
        raise InputError("rule=[] is empty; pass at least one rule")
    unique = {item if isinstance(item, str) else id(item): item for item in arguments}.values()
    rules = [resolve_rule(argument) for argument in unique]
    short_names = [rule.name for rule in rules]
    names = [
        get_qualified_name(argument, rule) if short_names.count(rule.name) > 1 else rule.name
        for argument, rule in zip(unique, rules, strict=True)
    ]
    numbered_names = [
        f"{name}{NUMBER_SEPARATOR}{names[:end].count(name)}" if names.count(name) > 1 else name
        for end, name in enumerate(names, 1)
    ]
    return list(dict.fromkeys(map(wrap_custom_rule, rules, numbered_names, strict=True)))


def resolve_rule(argument: RuleLike) -> Rule:
    """Resolve one argument, importing its file if it is `FILE.py:NAME`."""
    value, name = load_with_name(argument)
    if not isinstance(rule := parse_rule(value), Custom):
        return rule
    if not (hasattr(value, "__name__") or is_file_reference(argument)):
        name = rule.name
    # Custom and built-in rules share tables, so a function named `tbp` becomes "tbp()".
    is_reserved = name.partition(":")[0] in {syntax.partition(":")[0] for syntax in RULE_SYNTAXES}
    return Custom(f"{name}()" if is_reserved else name, rule.function)


def wrap_custom_rule(rule: Rule, name: str) -> Rule:
    """Rename a custom rule and convert its exceptions to `InputError`; keep a built-in rule."""
    if not isinstance(rule, Custom):
        return rule
    function = rule.function

    @wraps(function)
    def call_rule(case: AnyCase, rng: np.random.Generator) -> Any:
        with wrap_user_errors(f"rule {name!r}, called with (case, rng),"):
            return function(case, rng)

    return Custom(name, call_rule)


def get_qualified_name(argument: RuleLike, rule: Rule) -> str:
    """Qualify a custom rule's name with its file, or with its bound values: "windowed(k=4)"."""
    if not isinstance(rule, Custom):
        return rule.name
    if is_file_reference(argument):
        return escape_unprintable(argument)
    values = ", ".join(
        f"{name}={value}" if name else str(value)
        for name, value in _iter_bound_values(rule.function)
        if isinstance(value, Number | str)
    )
    if not 0 < len(values) <= _MAX_VALUES_LENGTH:
        return rule.name
    return f"{rule.name.removesuffix('()')}({escape_unprintable(values)})"


def _iter_bound_values(function: Any) -> Iterator[tuple[str, Any]]:
    """Yield `(name, value)` for the values that parameterize a callable; `name` may be empty."""
    if isinstance(function, partial):
        yield from (("", value) for value in function.args)
        yield from function.keywords.items()
    elif inspect.isfunction(function):
        for name, parameter in inspect.signature(function).parameters.items():
            yield name, parameter.default
        with suppress(ValueError):  # a variable of the enclosing scope is not yet bound
            yield from inspect.getclosurevars(function).nonlocals.items()
        if function.__name__ == "<lambda>":
            for instruction in dis.get_instructions(function):
                if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
                    yield "", instruction.argval
    else:
        instance = getattr(function, "__self__", function)
        attributes = getattr(instance, "__dict__", {}).items()
        yield from ((name, value) for name, value in attributes if not name.startswith("_"))

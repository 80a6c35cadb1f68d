"""Hypothesis strategies for cases and rules.

Hypothesis draws a case's structure and a seed, and NumPy generates the values. Its examples favor
extremes, so they are not a representative sample: estimate medians and rates with `Recipe` instead.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from hypothesis import strategies as st

from tbp_verify.core.arrays import Array
from tbp_verify.core.rules import RULE_SYNTAXES, Rule, parse_rule
from tbp_verify.models.architecture import BIAS, Model
from tbp_verify.models.builtin import MODELS, resolve_model
from tbp_verify.models.case import Case
from tbp_verify.models.losses import LOSSES
from tbp_verify.models.recipes import MASKS, SEQUENCE_GENERATORS, Recipe

_MIN_COLLECTED_LITERAL = 100  # Hypothesis collects no integer literal of a smaller magnitude
_DIGIT_BASE = 64


def make_integers(minimum: int, maximum: int) -> st.SearchStrategy[int]:
    """Return a strategy like `st.integers` whose examples do not depend on the imported modules.

    Hypothesis mixes in the literals of the user's modules that fall within the bounds, so a range
    that could contain one is drawn as small digits.

    Args:
        minimum: The smallest value, at least 0.
        maximum: The largest value.

    Returns:
        A strategy for the integers from `minimum` to `maximum`, inclusive.
    """
    if maximum < _MIN_COLLECTED_LITERAL:
        return st.integers(minimum, maximum)
    count = maximum - minimum + 1
    high_digits = make_integers(0, (count - 1) // _DIGIT_BASE)
    digits = st.tuples(high_digits, st.integers(0, _DIGIT_BASE - 1))
    return digits.map(lambda pair: minimum + (pair[0] * _DIGIT_BASE + pair[1]) % count)


_SEEDS = make_integers(0, 2**32 - 1)
_FIELD_STRATEGIES: dict[str, st.SearchStrategy[Any]] = {
    "model": st.sampled_from(list(MODELS)),
    "steps": st.integers(1, 64),
    "hidden": st.integers(1, 16),
    "inputs": st.integers(1, 8),
    "outputs": st.integers(1, 4),
    "batch": st.integers(1, 3),
    "gain": st.sampled_from([1.0, 0.5, 2.0, 0.25, 1.5, 0.1, 3.0, 4.0, 8.0]),
    "forget_bias": st.sampled_from([0.0, 1.0, -1.0, 2.0, 3.0, -3.0, 5.0, 8.0]),
    "bias_scale": st.sampled_from([0.1, 0.0, 1.0, 3.0]),
    "input_scale": st.sampled_from([1.0, 0.1, 3.0, 20.0]),
    "sequence": st.sampled_from(list(SEQUENCE_GENERATORS)),
    "loss": st.sampled_from(list(LOSSES)),
    "mask": st.sampled_from(MASKS),
    "initial_state": st.booleans(),
    "seed": _SEEDS,
}


def _make_recipe(**fields: Any) -> Recipe:
    if fields["loss"] == "cross-entropy":  # a softmax needs two classes
        fields["outputs"] = max(2, fields["outputs"])
    return Recipe(**fields)


def recipes(**fields: Any) -> st.SearchStrategy[Recipe]:
    """Create a strategy for recipes.

    Args:
        **fields: For any field of `Recipe`, a fixed value or a strategy.

    Returns:
        A strategy for `Recipe`.
    """
    overrides = {
        name: value if isinstance(value, st.SearchStrategy) else st.just(value)
        for name, value in fields.items()
    }
    return st.builds(_make_recipe, **_FIELD_STRATEGIES | overrides)


def cases(**fields: Any) -> st.SearchStrategy[Case]:
    """Create a strategy for random cases.

    Args:
        **fields: For any field of `Recipe`, a fixed value or a strategy.

    Returns:
        A strategy for `Case`.

    Example:
        >>> short_gru_cases = cases(model="gru", steps=st.integers(1, 8))
    """
    return recipes(**fields).map(Recipe.case)


@st.composite
def sequences(
    draw: st.DrawFn, *, features: int, batch: int = 1, min_steps: int = 1, max_steps: int = 64
) -> Array:
    """Create a strategy for random, constant, sparse and periodic input sequences.

    Args:
        draw: Supplied by Hypothesis.
        features: The number of input features.
        batch: The batch size.
        min_steps: The minimum sequence length T.
        max_steps: The maximum sequence length T.

    Returns:
        A strategy for arrays of shape (T, batch, features).
    """
    shape = (draw(st.integers(min_steps, max_steps)), batch, features)
    return SEQUENCE_GENERATORS[draw(_FIELD_STRATEGIES["sequence"])](
        np.random.default_rng(draw(_SEEDS)), shape
    )


def rules(model: str | Model, *, longest: int = 8) -> st.SearchStrategy[Rule]:
    """Create a strategy for rules of every syntax that apply to a model.

    Every gradient implementation samples a random rule identically, given the same seed.

    Args:
        model: A `Model`, or the name of a built-in model.
        longest: The maximum length or order.

    Returns:
        A strategy for parsed rules.

    Raises:
        InputError: If `model` is unknown.
    """
    lengths, names = st.integers(1, longest), resolve_model(model).cuttable
    cuts = st.lists(st.sampled_from(names), min_size=1, unique=True) if names else st.nothing()
    # The arguments for each placeholder, or for a whole syntax that restricts them.
    arguments: dict[str, st.SearchStrategy[object]] = {
        "": st.just(""),
        "N": st.integers(0, longest),
        "K": lengths,
        "K1,K2": st.tuples(lengths, lengths).map(lambda pair: "{},{}".format(*sorted(pair))),
        "A+B": cuts.map("+".join),
        "P": st.sampled_from([0.5, 0.25, 0.75, 0, 1]),
        "artbp:K": st.integers(2, max(2, longest)),
    }
    prefixes = defaultdict(list)
    for syntax in RULE_SYNTAXES:
        keyword, colon, placeholder = syntax.partition(":")
        prefixes[syntax if syntax in arguments else placeholder].append(keyword + colon)
    strings = [
        st.builds("{}{}".format, st.sampled_from(prefixes[key]), arguments[key]) for key in prefixes
    ]
    return st.one_of(strings).map(parse_rule)


@st.composite
def tiny_cases(
    draw: st.DrawFn, model: str | Model = "tbp-lstm", *, max_steps: int = 6, max_hidden: int = 2
) -> Case:
    """Create a strategy for cases of small integers with sparse weights, to check by hand.

    Args:
        draw: Supplied by Hypothesis.
        model: A `Model` with a readout, or the name of a built-in model.
        max_steps: The maximum sequence length.
        max_hidden: The maximum number of hidden units.

    Returns:
        A strategy for `Case`, with one input feature and one output.
    """
    model = resolve_model(model)
    shapes = model.shapes(inputs=1, hidden=draw(st.integers(1, max_hidden)))
    params = {block: np.zeros(shape) for block, shape in shapes.items()}
    entries = [(block, index) for block in shapes for index in np.ndindex(shapes[block])]
    keys = make_integers(0, len(entries) - 1).map(entries.__getitem__)
    weights = st.dictionaries(
        keys, st.integers(-9, 9), min_size=1, max_size=3 + 4 * len(model.stages)
    )
    for (block, index), weight in draw(weights).items():
        params[block][index] = weight
    # Without a path from the input to the loss, nearly every gradient would be zero.
    for gate in model.gates:
        if gate is model.readout or gate.activation != "sigmoid":
            for source, block in gate.blocks.items():
                if source != BIAS and block not in model.edges and not params[block].any():
                    params[block][0, 0] = 1
    input_target_pairs = st.tuples(st.integers(-2, 2), st.integers(0, 1))
    steps = np.array(draw(st.lists(input_target_pairs, min_size=1, max_size=max_steps)))
    return Case(model, params, steps[:, :1], steps[:, 1:])

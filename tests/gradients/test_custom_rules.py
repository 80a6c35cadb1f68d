"""User-defined rules, `against`, and fixed blocks."""

from dataclasses import replace

import autograd.numpy as anp
import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.gradients.custom import NotFiniteError

CASE = tv.Recipe("lstm", steps=6, hidden=3).case()
TBP = tv.gradient(CASE, "tbp")


def make_constant_rule(value):
    def custom_rule(case, rng):
        return value

    return custom_rule


def test_function_is_accepted_as_rule_and_as_against():
    expected = tv.compare(CASE, "tbp")
    assert tv.compare(CASE, make_constant_rule(TBP)).error == expected.error > 0.01
    assert tv.compare(CASE, "tbp", against=make_constant_rule(TBP)).error == 0
    swapped = tv.compare(CASE, "full", against=make_constant_rule(TBP))
    assert swapped.norm_ratio == pytest.approx(1 / expected.norm_ratio)
    assert repr(swapped).startswith("full vs custom_rule")


def test_function_receives_case_and_seeded_rng():
    def sample_noise(case, rng):
        return {name: rng.normal(size=block.shape) for name, block in case.params.items()}

    first, repeated, other = (tv.compare(CASE, sample_noise, seed=seed).error for seed in (1, 1, 2))
    assert first == repeated != other


def test_returned_arrays_are_copied():
    buffers = {name: block.copy() for name, block in TBP.items()}
    actual = tv.gradient(CASE, make_constant_rule(buffers))
    buffers["cell.x"][:] = 0
    assert np.array_equal(actual["cell.x"], TBP["cell.x"])


def omit_block(name):
    return {key: block for key, block in TBP.items() if key != name}


@pytest.mark.parametrize(
    ("result", "pattern"),
    [
        (omit_block("forget.h"), "no gradient for forget.h"),
        (omit_block("readout.bias"), "no gradient for readout.bias"),
        (TBP | {"cell.x": None}, "no gradient for cell.x"),
        (omit_block("cell.x") | {"cell_x": TBP["cell.x"]}, "cell_x, .* no gradient for cell.x"),
        (TBP | {"cell.x": TBP["cell.x"].T}, r"'cell.x' .* shape \(4, 3\); .* \(3, 4\)"),
        (TBP | {"cell.bias": 0.0}, r"'cell.bias' .* shape \(\)"),
        (TBP | {"cell.x": TBP["cell.x"] + 0j}, "'cell.x' that is complex"),
        (TBP | {"cell.x": "text"}, "'cell.x' that is a str"),
        (TBP | {"cell.x": TBP["cell.x"] * np.nan}, "NaN in the gradient of cell.x"),
        (TBP | {"cell.x": TBP["cell.x"] * np.inf}, "an infinity in the gradient of cell.x"),
        ((0.5, TBP), "must return a dict .* a tuple of 2"),
        ({"W": TBP["cell.x"]}, "must return a dict .* with W"),
        (None, "must return a dict"),
    ],
)
def test_invalid_result_raises_with_rule_and_block_names(result, pattern):
    with pytest.raises(tv.InputError, match=f"rule 'custom_rule' .*{pattern}"):
        tv.compare(CASE, make_constant_rule(result))


def test_wrong_signature_raises_input_error_and_rule_exceptions_propagate():
    with pytest.raises(tv.InputError, match=r"must take \(case, rng\)"):
        tv.compare(CASE, lambda case: TBP)
    with pytest.raises(TypeError, match="has no len"):
        tv.compare(CASE, lambda case, rng: len(3))


def test_inf_result_raises_only_if_full_gradient_is_finite():
    def return_inf(case, rng):
        return {name: np.full(block.shape, np.inf) for name, block in case.params.items()}

    exploding = tv.Recipe("relu-rnn", steps=400, gain=50.0).case()
    assert tv.compare(exploding, return_inf).status == "overflow"
    with pytest.raises(NotFiniteError):
        tv.compare(CASE, return_inf)


def test_fixed_block_is_optional_and_excluded_from_metrics():
    fixed = CASE.replace(model=replace(CASE.model, fixed=["forget.h"]))
    others = [name for name in CASE.model.cell_blocks if name != "forget.h"]
    expected = tv.compare(CASE, "tbp").over(*others).error
    with_nan = TBP | {"forget.h": TBP["forget.h"] * np.nan}
    for rule in ("tbp", make_constant_rule(omit_block("forget.h")), make_constant_rule(with_nan)):
        actual = tv.compare(fixed, rule)
        assert actual.error == pytest.approx(expected, rel=1e-12)
        assert "forget.h" not in actual.blocks
        tv.assert_aligned(fixed, rule, against="tbp")
        assert tv.bias(fixed, rule, draws=3).size == pytest.approx(expected)


def test_unrolled_case_accepts_tree_with_complex_unused_and_integer_leaves():
    def step(p, h, x):
        h = p["cell"]["decay"] * h + x
        return h, anp.sum(anp.real(h * h))

    params = {
        "cell": {"decay": np.array([0.5 + 0j])},
        "unused": np.ones(2),
        "count": np.ones(1, int),
    }
    case = tv.unroll(step, params, np.zeros(1, complex), (np.ones((2, 1)),))
    # The loss is 1 + (decay + 1)², and a real gradient is accepted for a complex parameter.
    custom_rule = make_constant_rule(
        {"cell": {"decay": np.array([3.0])}, "unused": None, "count": np.zeros(1)}
    )
    assert tv.compare(case, custom_rule).error == 0


def test_in_place_updates_affect_neither_later_samples_nor_caller_arrays():
    def step(w, h, x):
        return w * h + x, anp.sum(w * h)

    def update_in_place(case, rng):
        gradient = (1 + 2 * case.params) * case.state + 1  # of w h + w (w h + 1)
        case.params -= gradient
        case.state += 1
        return gradient

    params, state = np.array([0.5]), np.array([1.0])
    case = tv.unroll(step, params, state, (np.ones((2, 1)),))
    assert tv.bias(case, update_in_place, draws=5).bound == 0
    assert (params, state) == (0.5, 1)
    params += 1
    assert tv.compare(case, update_in_place).error == 0

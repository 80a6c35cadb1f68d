"""All gradient implementations agree on a user-defined model, or its definition is rejected."""

import autograd.numpy as anp
import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify import Gate, Model, Stage
from tbp_verify.agreement import TOLERANCE, agreement, other_routes
from tbp_verify.gradients.reference import compute_complex_step_derivative
from tbp_verify.models import functions

READOUT = Gate("readout", "identity", ["h", "bias"])
GATE_A, GATE_B = Gate("a", "tanh", ["h", "x", "bias"]), Gate("b", "sigmoid", ["h", "x"])

SHARED_GATE = Gate("s", "sigmoid", ["h", "x", "bias"], shared_by=2)


def make_model(update, states=("h",), gates=(GATE_A, GATE_B)):
    return Model("custom", [Stage(gates, states, update, states)], READOUT)


def make_case(model, steps=5):
    return tv.Recipe(model, steps=steps, hidden=3, batch=2, initial_state=True).case()


def assert_implementations_agree(case, rule):
    gradient = tv.gradient(case, rule)
    others = other_routes(case, rule, gradient)
    assert "reference" in others
    for other in others.values():
        assert agreement(case, rule, gradient, other).difference < TOLERANCE


MODELS = {
    "other ufuncs": make_model(lambda a, b, h: (anp.sin(h) * b**2 + 2**a / (1 + h * h),)),
    "plain NumPy": make_model(lambda a, b, h: (np.tanh(a - h) * -b,)),
    "non-smooth functions": make_model(lambda a, b, h: (anp.maximum(a, h) * b - abs(h) / 2,)),
    "a comparison": make_model(lambda a, b, h: ((a > 0) * h + b,)),
    "added comparisons": make_model(lambda a, b, h: (((a > 0) + (h > 0)) * h + b,)),
    "twice masked": make_model(lambda a, b, h: (h * (a > 0) + h * (b > 0.3) + a,)),
    "logic": make_model(lambda a, b, h: (((a > 0) & ~(h > b)) * a + h * b,)),
    "a spike": make_model(lambda a, b, v, h: (b * v + a - h, (v > 0.2) * v), ("v", "h")),
    "per-unit constants": make_model(lambda a, b, h: (np.array([0.1, 0.5, 0.9]) * h + a * b,)),
    "an unused gate": make_model(lambda a, b, h: (a + h / 2,)),
    "an unused carry": make_model(lambda a, b, h: (a * b,)),
    "a square": make_model(lambda a, b, h: (a * a * b + h / 2,)),
    "a state returned twice": make_model(lambda a, b, c, h: (a * c + b * h,) * 2, ("c", "h")),
    "a delay line": make_model(lambda a, b, c, h: (a * b, c), ("c", "h")),
    "states out of order": make_model(lambda a, b, h, c: ((new := b * c + a) * h, new), ("h", "c")),
    "no input": make_model(lambda a, h: (a * h,), gates=[Gate("a", "tanh", ["h"])]),
    "a source named twice": make_model(
        lambda a, h: (a * h,), gates=[Gate("a", "tanh", ["h", "x", "h"])]
    ),
    "only a bias": make_model(lambda a, h: (a * h,), gates=[Gate("a", "tanh", ["bias"])]),
    "a stopped state": make_model(lambda a, b, c, h: (tv.stop(a * h), b * c + a), ("c", "h")),
    "a shared gate": make_model(lambda a, s, h: (s * h + a * s**2,), gates=[GATE_A, SHARED_GATE]),
    "shared gates of two sizes, one of them two states": Model(
        "custom",
        [
            Stage(
                [
                    Gate("a", "tanh", ["u", "v", "w", "x"]),
                    SHARED_GATE,
                    Gate("r", "relu", ["w", "x"], shared_by=3),
                ],
                ["u", "h", "v", "w"],
                lambda a, s, r, h: (s, a * s + r * h / 2, s, r),
                ["h"],
            )
        ],
        Gate("readout", "identity", ["h", "v"]),
    ),
    "current-step carries": Model(
        "custom",
        [
            Stage([GATE_A], ["c"], lambda a, c, h: (a + c * h / 2,), ["c", "h"]),
            Stage([GATE_B], ["h"], lambda b, c, h: (b * anp.tanh(c) + h / 2,), ["c", "h"]),
        ],
        READOUT,
    ),
    "a carry that returns through a block": Model(
        "custom",
        [
            Stage([GATE_B], ["b", "bh"], lambda b, h: (b, b * h), ["h"]),
            Stage(
                [Gate("n", "tanh", ["bh", "x"])], ["h"], lambda n, b, h: (b * h + n,), ["b", "h"]
            ),
        ],
        READOUT,
    ),
    "a carry read early and late": Model(
        "custom",
        [
            Stage([Gate("a", "relu", ["c", "h", "x"])], ["c"], lambda a, c: (a - c / 2,), ["c"]),
            Stage([Gate("b", "tanh", ["c"])], ["h"], width=2),
        ],
        Gate("readout", "tanh", ["c", "h", "x"]),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_custom_model_supports_all_rules_and_analyses(name):
    case = make_case(MODELS[name])
    cut = f"cut:{case.model.cuttable[-1]}"
    for rule in ("full", "tbp", "snap1", "order:1", "window:2", "chunk:2", "artbp:2", cut):
        assert_implementations_agree(case, rule)
    for rule in ("tbp", "chunk:2", "layerwise", cut):
        total = 1 if tv.compare(case, rule).error else 0
        assert sum(tv.attribute(case, rule).by_edge.values()) == pytest.approx(total, abs=1e-10)
    assert tv.horizon(case).error(2) == pytest.approx(tv.compare(case, "window:2").error)


@pytest.mark.parametrize(
    "name", sorted({*functions.PARTIAL_DERIVATIVES, *functions.PIECEWISE_CONSTANT})
)
def test_supported_ufunc_derivatives(name):
    function, ufunc = getattr(anp, name), getattr(np, name)

    def update(a, b, h):
        operands = [b + (name == "arccosh"), a + 2][: ufunc.nin]
        if "d" not in "".join(ufunc.types):  # the ufunc has no float64 loop
            operands = [b > 0.5, a > 0][: ufunc.nin]
        return (function(*operands) * a + h / 2,)

    assert_implementations_agree(make_case(make_model(update), steps=2), "full")


def test_complex_step_skipped_for_non_analytic_model():
    case = make_case(MODELS["non-smooth functions"])
    assert list(other_routes(case, "full", tv.gradient(case), reference=False)) == ["reference"]
    with pytest.raises(tv.InputError, match="complex step"):
        compute_complex_step_derivative(case, "full", {})


def add_in_place(a, b, h):
    h += a
    return (h,)


@pytest.mark.parametrize(
    ("pattern", "update"),
    [
        ("be elementwise", lambda a, b, h: (h @ np.eye(3),)),
        ("be elementwise", lambda a, b, h: (anp.dot(h, np.eye(3)),)),
        ("be elementwise", lambda a, b, h: (h - h.mean(),)),
        ("be elementwise", lambda a, b, h: (h / anp.sum(h),)),
        ("be elementwise", lambda a, b, h: (h[::-1],)),
        ("be elementwise", lambda a, b, h: (anp.roll(h, 1),)),
        ("be elementwise", lambda a, b, h: (np.add.accumulate(h),)),
        ("modifies its argument", add_in_place),
        ("branches on a value", lambda a, b, h: (a if a > 0 else h,)),
        ("not a ufunc", lambda a, b, h: (anp.where(a > 0, b, h),)),
        ("no derivative for cbrt", lambda a, b, h: (anp.cbrt(h),)),
        ("exp of a comparison is float16", lambda a, b, h: (anp.exp(a > 0) * h,)),
        ("returns a comparison", lambda a, b, h: (a > h,)),
        ("a constant has NaN", lambda a, b, h: (h * np.nan,)),
        ("must take its 3 gates and carries", lambda a, b: (a,)),
        ("must return a tuple of 1", lambda a, b, h: a * b),
        ("must return a tuple of 1", lambda a, b, h: (a, b)),
        ("must return a tuple of 1", lambda a, b, h: (0.0,)),
    ],
)
def test_untraceable_update_raises(pattern, update):
    with pytest.raises(tv.InputError, match=pattern):
        make_model(update)


@pytest.mark.parametrize(
    ("pattern", "make_stages"),
    [
        ("needs stages", list),
        ("gate name 'a' must be unique", lambda: [Stage([GATE_A, GATE_A], ["c", "h"])]),
        ("source name 'x' must be unique", lambda: [Stage([GATE_A, GATE_B], ["x", "h"])]),
        (
            "'a.b' must be unique and an identifier",
            lambda: [Stage([Gate("a.b", "tanh", ["x"])], ["h"])],
        ),
        ("unknown activation 'gelu'", lambda: [Stage([Gate("a", "gelu", ["x"])], ["h"])]),
        ("gate 'a' must read from", lambda: [Stage([Gate("a", "tanh", ["y"])], ["h"])]),
        ("are not all states", lambda: [Stage([GATE_A], ["h"], lambda a, x: (a * x,), ["x"])]),
        (
            r"constant of shape \(4,\)",
            lambda: [Stage([GATE_A], ["h"], lambda a: (a * np.ones(4),))],
        ),
        (
            r"constant of shape \(2, 3\)",
            lambda: [Stage([GATE_A], ["h"], lambda a: (a * np.ones((2, 3)),))],
        ),
        ("a gate with shared_by=1", lambda: [Stage([SHARED_GATE], ["h"])]),
        ("shared_by of gate 'a'", lambda: [Stage([Gate("a", "tanh", ["x"], shared_by=0)], ["h"])]),
        (
            "must have their stage's 3 units",
            lambda: [
                Stage([GATE_A], ["c"], width=2),
                Stage([GATE_B], ["h"], lambda b, c: (b * c,), ["c"]),
            ],
        ),
        (
            "must have their stage's 3 units",
            lambda: [
                Stage([GATE_A, SHARED_GATE], ["h", "s"], lambda a, s, last: (a * last, s), ["s"])
            ],
        ),
    ],
)
def test_inconsistent_model_raises(pattern, make_stages):
    with pytest.raises(tv.InputError, match=pattern):
        make_case(Model("custom", make_stages(), READOUT))


def test_models_with_different_captured_constants_do_not_share_cache():
    decay = [0.0]

    def update(a, b, h):
        return (decay[0] * h + a * b,)

    for decay[0] in (0.2, 0.9):
        assert_implementations_agree(make_case(make_model(update)), "full")


def test_model_name_case_insensitive():
    assert tv.Recipe("LSTM-1997").case().model is tv.MODELS["lstm-1997"]
    assert tv.stack("GRU", 2) == tv.MODELS["gru-x2"]

import re
from dataclasses import replace

import autograd.numpy as anp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.errors import FailedHealthCheck, Unsatisfiable

import tbp_verify as tv
from tbp_verify import strategies

CASE = tv.Recipe("lstm", steps=6, hidden=3).case()
CUSTOM_MODEL = tv.Model(
    "lstm",  # a built-in model's name
    [tv.Stage([tv.Gate("h", "tanh", ("h", "x"))], ("h",))],
    tv.Gate("readout", "identity", ("h",)),
)


def make_scaled_rule(block, factor):
    def custom_rule(case, rng):
        gradient = tv.gradient(case)
        return gradient | {block: factor * gradient[block]}

    return custom_rule


def get_failure_message(*arguments, **options):
    with pytest.raises(AssertionError) as exception_info:
        tv.assert_aligned(*arguments, **options)
    return str(exception_info.value)


def rebuild_case(message, **names):
    names["tv"] = tv
    exec(message.splitlines()[-1], names)
    return names["case"]


def test_pass_returns_comparison():
    assert tv.assert_aligned(CASE, "tbp", cosine=0.5).error == tv.compare(CASE, "tbp").error


@pytest.mark.parametrize("block", ["forget.h", "readout.bias"])
def test_failure_reports_block_and_metric(block):
    message = get_failure_message(CASE, make_scaled_rule(block, 1.001), error=1e-4)
    assert re.search(rf"^FAIL: custom_rule .* full.* {block} .*error 0.001\b", message)
    assert f"{block} has cosine -1," in get_failure_message(
        CASE, make_scaled_rule(block, -1), cosine=0.5
    )
    message = get_failure_message(CASE, make_scaled_rule(block, 0), cosine=0.5)
    assert f"{block} has only zeros under custom_rule" in message


def test_thresholds_are_exact_and_both_apply():
    custom_rule = make_scaled_rule("cell.x", 1.001)
    tv.assert_aligned(CASE, custom_rule, error=0.00101, cosine=0.999)
    assert "error" in get_failure_message(CASE, custom_rule, error=0.00099, cosine=0.999)
    assert "cell.x" in get_failure_message(CASE, make_scaled_rule("cell.x", 1 + 1e-8))
    assert "cosine" in get_failure_message(CASE, make_scaled_rule("cell.x", -1), error=3, cosine=0)


def test_each_block_detects_error_in_small_block():
    small_input_case = CASE.replace(inputs=1e-10 * CASE.inputs)
    assert tv.compare(small_input_case, make_scaled_rule("cell.x", -1)).error < 1e-8
    assert "cell.x has error 2," in get_failure_message(
        small_input_case, make_scaled_rule("cell.x", -1), error=1e-6
    )
    tv.assert_aligned(
        small_input_case, make_scaled_rule("cell.x", -1), error=1e-6, each_block=False
    )


def test_whole_gradient_fails_with_aligned_blocks():
    assert "whole gradient" in get_failure_message(
        CASE, make_scaled_rule("forget.h", 1e4), cosine=0.9
    )


def test_nonzero_block_with_zero_reference_fails():
    def custom_rule(case, rng):
        return tv.gradient(case) | {"cell.h": np.ones((8, 8))}

    message = get_failure_message(tv.Recipe("lstm", steps=1).case(), custom_rule, error=10)
    assert "cell.h has only zeros under full" in message


MASKED_CASE = CASE.replace(mask=np.zeros(6))
ZERO_READOUT_CASE = CASE.replace(params=CASE.params | {"readout.h": np.zeros((2, 3))})
OVERFLOW_CASE = tv.Recipe("relu-rnn", steps=400, gain=50.0).case()


@pytest.mark.parametrize("threshold", [{"error": 1.0}, {"cosine": -1}])
@pytest.mark.parametrize(
    ("case", "cause"),
    [(MASKED_CASE, "zero"), (ZERO_READOUT_CASE, "zero"), (OVERFLOW_CASE, "overflows")],
)
def test_degenerate_case_is_inconclusive(case, cause, threshold):
    assert cause in get_failure_message(case, "full", **threshold).partition("INCONCLUSIVE")[2]


def test_zero_gradient_fails_cosine_threshold():
    def make_constant_rule(value):
        return lambda case, rng: {name: np.full_like(x, value) for name, x in case.params.items()}

    assert "only zeros under full" in get_failure_message(
        MASKED_CASE, make_constant_rule(1.0), cosine=-1
    )
    assert "but not under full" in get_failure_message(CASE, make_constant_rule(0.0), cosine=0)
    tv.assert_aligned(CASE, make_scaled_rule("cell.x", 0), cosine=0)


def test_property_with_only_inconclusive_cases_fails():
    @given(st.sampled_from([MASKED_CASE, ZERO_READOUT_CASE]))
    def check_alignment(case):
        tv.assert_aligned(case, "tbp")

    with pytest.raises((Unsatisfiable, FailedHealthCheck)):
        check_alignment()


def test_chaotic_case_is_inconclusive():
    chaotic = tv.Recipe("rnn", steps=200, hidden=24, gain=4.0).case()

    def compute_perturbed_gradient(case, rng):
        return tv.gradient(case.replace(inputs=np.nextafter(case.inputs, 9)))

    assert re.match("INCONCLUSIVE.*chaos", get_failure_message(chaotic, compute_perturbed_gradient))


def create_case(model, **fields):
    return tv.Recipe(model, **{"steps": 4, "hidden": 2} | fields).case()


def create_signal_case(case):
    model = tv.stack("gru", 3, bias=False, readout=False)
    params = {name: case.params[name] for name in model.blocks}
    return tv.Case(model, params, case.inputs, signals={"h2": np.ones((4, 1, 2))})


@pytest.mark.parametrize(
    "case",
    [
        create_case("gru", gain=np.float64(0.3), seed=np.int64(7), initial_state=True),
        create_case(tv.MODELS["lstm-x2"], loss="cross-entropy", mask="last"),
        create_case(tv.stack("rnn", 3, bias=False)),
        create_case("relu-rnn").replace(inputs=np.full((4, 1, 4), 1e20), mask="last"),
        create_case("lstm", batch=2, loss="cross-entropy", initial_state=True).replace(),
        create_signal_case(create_case(tv.stack("gru", 3))),
        create_case(CUSTOM_MODEL),
        create_case(CUSTOM_MODEL).replace(mask=[0.5, 1, 0, 2]),
        create_case(replace(tv.MODELS["gru"], fixed=["new.x"])),
    ],
    ids=repr,
)
def test_reproduction_rebuilds_case_exactly(case):
    def compute_doubled_gradient(case, rng):
        return {name: 2 * block for name, block in tv.gradient(case).items()}

    message = get_failure_message(case, compute_doubled_gradient)
    is_custom = case.model is CUSTOM_MODEL or bool(case.model.fixed)
    assert ("`model`" in message) == is_custom
    rebuilt_case = rebuild_case(message, **{"model": case.model} if is_custom else {})
    assert rebuilt_case.model == case.model
    np.testing.assert_equal(tv.gradient(rebuilt_case), tv.gradient(case))


@pytest.mark.parametrize(
    "cases", [strategies.cases(model="rnn"), strategies.tiny_cases("rnn")], ids=["cases", "tiny"]
)
def test_reproduction_is_shrunk_under_hypothesis(cases):
    @settings(max_examples=200, phases=[Phase.generate, Phase.shrink])
    @given(cases)
    def check_alignment(case):
        tv.assert_aligned(case, "tbp")

    with pytest.raises(AssertionError, match="FAIL") as exception_info:
        check_alignment()
    smallest = rebuild_case(str(exception_info.value))
    assert (smallest.steps, smallest.units) == (2, {"h": 1})
    assert get_failure_message(smallest, "tbp") == str(exception_info.value)


def test_missing_reproduction_is_explained():
    def run_step(w, h, x):
        h = anp.tanh(w * h + x)
        return h, anp.sum(h)

    unrolled = tv.unroll(run_step, np.ones(2), np.zeros(2), (np.ones((4, 2)),))
    assert "unroll" in get_failure_message(unrolled, "window:1")
    assert "too many to print" in get_failure_message(
        create_case("lstm", hidden=40).replace(), "tbp"
    )


def test_rule_exception_includes_reproduction():
    with pytest.raises(tv.InputError, match="NaN") as exception_info:
        tv.assert_aligned(CASE, make_scaled_rule("cell.x", np.nan))
    assert rebuild_case(exception_info.value.__notes__[0]).recipe == CASE.recipe


@pytest.mark.parametrize(
    "threshold",
    [{"error": np.nan}, {"error": np.inf}, {"error": -1}, {"cosine": 50}, {"cosine": "0.5"}],
)
def test_invalid_threshold_raises(threshold):
    with pytest.raises(tv.InputError, match=next(iter(threshold))):
        tv.assert_aligned(CASE, "tbp", **threshold)

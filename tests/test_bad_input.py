"""Invalid input raises `InputError` with a one-line message that names the cause."""

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.core import limits
from tbp_verify.core.rules import parse_rule
from tbp_verify.gradients.reference import compute_complex_step_derivative

CASE = tv.Recipe(steps=5, hidden=3, batch=2).case()


def assert_input_error(pattern, function, *arguments, **options):
    with pytest.raises(tv.InputError, match=pattern) as raised:
        function(*arguments, **options)
    assert "\n" not in str(raised.value)


def replace_block(name, value):
    return {"params": CASE.params | {name: value}}


def use_labels(value):
    return {"loss": "cross-entropy", "targets": value}


@pytest.mark.parametrize(
    ("pattern", "changes"),
    [
        ("unknown model 'lstmm'.* tbp-lstm", {"model": "lstmm"}),
        ("unknown model", {"model": ["lstm"]}),
        ("lacks use.c, use.bias", {"model": "four-gate-lstm"}),
        ("params must map", {"params": list(CASE.params.values())}),
        ("'peephole.c'.* tbp-lstm", replace_block("peephole.c", [1])),
        (
            r"'input.h' has shape \(4, 3\); expected \(3, 3\)",
            replace_block("input.h", np.eye(4, 3)),
        ),
        (r"'cell.x' has shape \(4, 3\); expected \(3, 4\)", replace_block("cell.x", np.eye(4, 3))),
        (r"'cell.bias' has shape \(\)", replace_block("cell.bias", 0)),
        (r"'cell.bias' has NaN at index \(1,\)", replace_block("cell.bias", [0, np.nan, 0])),
        ("'cell.bias' has an infinity", replace_block("cell.bias", [0, 0, -np.inf])),
        ("real numbers, not complex", replace_block("cell.bias", [1j, 0, 0])),
        ("real numbers", replace_block("cell.bias", ["1", "2", "3"])),
        ("real numbers", replace_block("cell.bias", None)),
        ("has masked entries", replace_block("cell.bias", np.ma.masked_equal([1, 2, 3], 2))),
        ("inputs is not an array", {"inputs": [[1, 2], [3]]}),
        (r"inputs has shape \(5,\)", {"inputs": np.ones(5)}),
        (r"inputs has shape \(0, 2, 4\)", {"inputs": np.ones((0, 2, 4))}),
        ("inputs of 7 features", {"inputs": np.ones((5, 2, 7))}),
        ("inputs has NaN", {"inputs": CASE.inputs * np.nan}),
        (r"targets has shape \(5, 2\); expected \(5, 2, 2\)", {"targets": np.ones((5, 2))}),
        ("needs targets or signals", {"targets": None}),
        ("unknown loss 'mse'", {"loss": "mse"}),
        ("unknown loss", {"loss": ["squared"]}),
        ("integers from 0 to 1", use_labels(np.full((5, 2), 2))),
        ("integers from 0 to 1", use_labels(np.full((5, 2), 0.5))),
        ("sum to 1", use_labels(np.ones((5, 2, 2)))),
        ("mask must be 'last'", {"mask": "first"}),
        (r"mask has shape \(2, 5\)", {"mask": np.ones((2, 5))}),
        (
            "mask requires targets",
            {"targets": None, "mask": "last", "signals": {"h": np.ones((5, 2, 3))}},
        ),
        ("state must be a dict .* c, h", {"state": {"s": np.ones(3)}}),
        ("state must be a dict", {"state": (np.ones(3), np.ones(3))}),
        (r"state 'c' has shape \(2,\)", {"state": {"c": np.ones(2)}}),
        ("signals must be a dict", {"targets": None, "signals": np.ones((5, 2, 3))}),
        (r"signal 'h' has shape \(5, 3\)", {"signals": {"h": np.ones((5, 3))}}),
    ],
)
def test_invalid_case(pattern, changes):
    assert_input_error(pattern, CASE.replace, **changes)


MALFORMED_RULES = [
    *("", "t b p", "bptt", "full:1", "tbp:", "snap2", "snap1:1", "tbp+snap1", "tbp\nfull", None, 3),
    *(
        f"{keyword}{suffix}"
        for keyword in ("window", "chunk")
        for suffix in ("", ":", ":0", ":2,3")
    ),
    *(
        f"{keyword}:{k}"
        for keyword in ("window", "chunk", "order")
        for k in (-1, 1.5, "k", "1e3", "٣")
    ),
    *("order", "order:", "window:1 0", f"window:{10**30}"),
    *("tbptt:4", "tbptt:4,", "tbptt:,4", "tbptt:0,4", "tbptt:1,2,3"),
    *("cut", "cut:", "cut:c+", "cut:+c", "cut:c,h"),
]


@pytest.mark.parametrize("rule", MALFORMED_RULES)
def test_malformed_rule(rule):
    assert_input_error("malformed rule .* full, tbp", tv.gradient, CASE, rule)


@pytest.mark.parametrize(
    "function", [tv.gradient, tv.reference_gradient, tv.compare, tv.attribute, tv.split_by_lag]
)
@pytest.mark.parametrize(
    ("pattern", "rule"),
    [
        ("K1 <= K2", "tbptt:4,2"),
        ("'z' .* tbp-lstm.* h, c, input.h", "cut:z"),
        ("'forget.x' does not link steps", "cut:c+forget.x"),
        ("malformed", "window"),
    ],
)
def test_inapplicable_rule(function, pattern, rule):
    assert_input_error(pattern, function, CASE, rule)


def test_parse_rule_ignores_spaces():
    assert parse_rule(" tbptt: 2, 4 ") == parse_rule("tbptt:2,4")


@pytest.mark.parametrize("rule", ["window:3", "tbptt:2,4"])
def test_attribute_rejects_window_rules(rule):
    assert_input_error("use horizon", tv.attribute, CASE, rule)


@pytest.mark.parametrize("count", [0, -1, 2.0, True, "3", None, np.nan])
def test_invalid_count(count):
    horizon, pattern = tv.horizon(CASE), "must be an integer"
    assert_input_error(f"longest {pattern}", tv.horizon, CASE, count)
    assert_input_error(f"longest {pattern}", tv.split_by_lag, CASE, "tbp", count)
    assert_input_error(f"length {pattern}", horizon.error, count)
    assert_input_error(f"length {pattern}", horizon.chunk_error, count)
    assert_input_error(f"length {pattern}", horizon.chunk, 0.1, [2, count])
    assert_input_error(f"layers {pattern}", tv.stack, "gru", count)
    for size in ("steps", "hidden", "inputs", "outputs", "batch"):
        assert_input_error(f"{size} {pattern}", tv.Recipe, **{size: count})


@pytest.mark.parametrize("tolerance", [-0.1, np.nan, "5%", None])
def test_invalid_tolerance(tolerance):
    assert_input_error("tolerance must be", tv.horizon(CASE).window, tolerance)


def test_length_exceeds_longest():
    assert_input_error("length=3 exceeds longest=2", tv.horizon(CASE, 2).error, 3)


def test_comparison_over_unknown_block():
    assert_input_error("blocks among input.h, ", tv.compare(CASE).over, "forget")
    assert_input_error("blocks among input.h, ", tv.compare(CASE).over)


@pytest.mark.parametrize(
    ("pattern", "fields"),
    [
        ("seed must be", {"seed": -1}),
        ("gain must be a finite number", {"gain": np.nan}),
        ("forget_bias must be a finite number", {"forget_bias": "1"}),
        ("sequence must be one of", {"sequence": "ramp"}),
        ("mask must be one of", {"mask": "first"}),
        ("unknown loss", {"loss": "mse"}),
        ("unknown model", {"model": "transformer"}),
        ("needs at least 2", {"loss": "cross-entropy", "outputs": 1}),
        ("has no readout", {"model": tv.stack("gru", readout=False)}),
    ],
)
def test_invalid_recipe(pattern, fields):
    assert_input_error(pattern, lambda: tv.Recipe(**fields).case())


def test_invalid_traces_calls():
    traces = tv.Traces(CASE.params)
    assert_input_error("before their first step", lambda: traces.gradient)
    assert_input_error(r"expected \(D,\) or \(B, D\)", traces.step, CASE.inputs)
    traces.step(CASE.inputs[0], CASE.targets[0])
    before = traces.gradient
    assert_input_error("the first step had", traces.step, CASE.inputs[1, 0])
    assert_input_error("targets has shape", traces.step, CASE.inputs[1], [1])
    assert_input_error("weight has shape", traces.step, CASE.inputs[1], CASE.targets[1], [1, 2, 3])
    np.testing.assert_equal(traces.gradient, before)
    assert_input_error("need a tbp-lstm", tv.trace_gradient, tv.Recipe("lstm").case())


@pytest.fixture
def limit_memory(monkeypatch):
    monkeypatch.setattr(limits, "get_available_memory", lambda: 2e8)


@pytest.mark.usefixtures("limit_memory")
class TestLimits:
    """Without the limits, each of these calls would run for hours or exhaust the memory."""

    @pytest.mark.parametrize("size", ["steps", "hidden", "inputs", "outputs", "batch"])
    @pytest.mark.parametrize("value", [10**10, np.int64(10**15), 10**400], ids=["10", "15", "400"])
    def test_huge_recipe(self, size, value):
        assert_input_error("reduce", lambda: tv.Recipe(**{size: value}).case())

    def test_huge_broadcast_view(self):
        inputs = np.broadcast_to(0.0, (10**12, 2, 4))
        assert_input_error("inputs needs about 64,000.00 GB", CASE.replace, inputs=inputs)

    def test_too_many_layers(self):
        assert_input_error("layers=.* 1,000", tv.stack, "lstm", 10**12)

    @pytest.mark.parametrize("function", [tv.gradient, tv.compare, tv.attribute, tv.horizon])
    def test_tape_exceeds_memory(self, function):
        case = tv.Recipe(steps=10_000, batch=20, hidden=50, inputs=1).case()
        assert_input_error(r"[\d.]+ GB of memory.* 0.20 GB", function, case)

    def test_traces_exceed_memory(self):
        case = tv.Recipe(steps=1, batch=1000, hidden=200).case()
        assert_input_error("traces needs about", tv.trace_gradient, case)

    @pytest.mark.parametrize("rule", ["window:50000", "order:50000", "shifted:50000"])
    def test_operation_limit(self, rule):
        case = tv.Recipe(steps=100_000, hidden=100, inputs=1).case()
        assert_input_error("multiply-adds", tv.gradient, case, rule)
        assert_input_error("multiply-adds", tv.horizon, case, 10**30)
        assert_input_error("multiply-adds", tv.split_by_lag, case, rule, 10**30)
        assert_input_error(
            "the reference (would unroll|needs about)", tv.reference_gradient, case, rule
        )
        assert_input_error(
            "the reference (would unroll|needs about)",
            compute_complex_step_derivative,
            case,
            rule,
            {},
        )

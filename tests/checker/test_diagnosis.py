"""A cause is reported only if it is present. Otherwise the verdict gives observations."""

import re

import numpy as np
import pytest
from zoo import Network
from zoo.catalogue import OBSERVATIONS, grade_diagnosis, iter_fault_pairs, make_faulty_program
from zoo.kernels import Scan

import tbp_verify as tv

WITHOUT_STEP = {"step": None, "state": None}


def get_causes(verdict):
    return set(verdict.signatures) - OBSERVATIONS


def check_modified(program, modify, **options):
    def fn(params, *data):
        loss, grads = program.fn(params, *data)
        return loss, grads | modify(params, grads, *data)

    return program.check(fn=fn, **options)


def test_sampled_fault_pairs_get_no_incorrect_cause():
    for seed, (faults, cell) in list(enumerate(iter_fault_pairs()))[::23]:
        verdict = make_faulty_program(faults, cell, seed).check(seed=seed)
        assert grade_diagnosis(faults, verdict) != "incorrect", (faults, verdict)


def test_short_chunk_fault_reports_lengths_without_cause():
    verdict = Scan("short chunk halved").make_program(16).check()
    assert (verdict.right_at, verdict.wrong_at) == ((4, 8, 16), (1, 2, 3))
    assert (get_causes(verdict), "at T=1" in verdict.details[0]) == (set(), True)


def test_factor_is_identified_alongside_second_fault():
    verdict = Network("rnn", fault="mean for sum + carry halved").make_program(8).check()
    assert verdict.factor == 1 / 8
    assert any("Wy and by" in line and "0.125" in line for line in verdict.details)


def test_every_block_is_classified():
    program = Network("rnn", fault="first step skipped").make_program()
    params = program.params | {"unused": np.ones(4), "inactive": np.ones(2)}
    verdict = check_modified(
        program, lambda p, grads, *_: {"unused": 2 * grads["b"]}, params=params
    )
    assert ("unused" in verdict.wrong, verdict.undecided) == (True, ("inactive",))
    assert {*verdict.wrong, *verdict.right, *verdict.undecided} == set(params)
    assert get_causes(verdict) == {"unused", "skipped-step"}


def test_shared_rule_is_reported_once_for_its_blocks():
    windowed = Network("rnn", rule="window:2").fn
    verdict = check_modified(
        Network("rnn").make_program(),
        lambda p, _, *data: {name: windowed(p, *data)[1][name] for name in ("Wx", "Wh")},
    )
    assert (verdict.computes, list(verdict.right)) == (None, ["Wy", "b", "by"])
    assert verdict.by_block == {"Wx": "window:2", "Wh": "window:2"}
    assert str(verdict).count("window:2") == 1


@pytest.mark.parametrize(
    "spurious",
    [lambda p: 0.1 * p["Wh"], lambda p: 1.0],
    ids=["weight decay", "buffer of ones"],
)
def test_spurious_first_step_gradient_is_not_time_index(spurious):
    verdict = check_modified(
        Network("rnn").make_program(), lambda p, g, *_: {"Wh": g["Wh"] + spurious(p)}
    )
    assert (verdict.wrong, get_causes(verdict)) == (("Wh",), set())


def test_factor_from_other_weights_is_not_activation_derivative():
    verdict = check_modified(
        Network("rnn").make_program(), lambda p, g, *_: {"Wx": g["Wx"] * (2 + p["Wy"][0, :, None])}
    )
    assert (verdict.wrong, get_causes(verdict)) == (("Wx",), set())


def test_late_fault_gets_no_ablation_cause():
    verdict = Network("gru", fault="late + never written").make_program(15).check()
    assert get_causes(verdict) == {"zero"}


def test_halved_carry_reports_path_weight():
    verdict = Network("rnn", fault="carry halved").make_program().check()
    assert "path-weights" in verdict.signatures
    assert re.search(r"step 2 .* step 1 .* 0\.5 .* 1\b", str(verdict))


@pytest.mark.parametrize("fault", ["transposed", "derivative missing", "carry halved", "doubled"])
def test_errors_match_true_relative_errors(fault):
    program = Network("rnn", fault=fault, hidden=3).make_program(10, std=0.7)
    verdict = program.check(fresh=False, **WITHOUT_STEP)
    analytical, expected = (
        fn(program.params, *program.data)[1] for fn in (program.fn, Network("rnn", hidden=3).fn)
    )
    errors = {
        k: np.linalg.norm(analytical[k] - expected[k]) / np.linalg.norm(expected[k])
        for k in expected
    }
    # Every direction of a small block is measured.
    assert verdict.errors["b"] == pytest.approx(errors["b"], 1e-3)
    assert all(1 / 3 < verdict.errors[name] / errors[name] < 3 for name in verdict.wrong)


@pytest.mark.parametrize(
    "sample_factor",
    [lambda rng: rng.normal(1, 1), lambda rng: 2.0 * rng.integers(2)],
    ids=["normal", "bernoulli"],
)
def test_random_gradient_is_inconclusive(sample_factor):
    rng = np.random.default_rng(0)
    verdict = check_modified(
        Network("rnn").make_program(), lambda p, g, *_: {"Wh": g["Wh"] * sample_factor(rng)}
    )
    assert (verdict.status, verdict.signatures) == ("inconclusive", ("random",))
    assert "tv.bias" in str(verdict)


def test_progress_is_shown_only_on_terminal(monkeypatch, capsys):
    monkeypatch.setattr("tbp_verify.checker.stages._PROGRESS_DELAY_SECONDS", 0)
    program = Network("rnn").make_program(2)
    assert tv.check(program.fn, program.params, program.data)
    assert not capsys.readouterr().err
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert tv.check(program.fn, program.params, program.data)
    assert "check:" in capsys.readouterr().err


def test_constant_gradient_is_not_clipping():
    def fn(w, xs):
        return w.sum() * len(xs) ** 2, np.full(2, len(xs))

    assert "clipping" not in tv.check(fn, np.ones(2), (np.ones(3),)).signatures


def test_zero_gradient_lengths_are_excluded_from_right_at():
    program = Network("rnn").make_program(8)
    program.data[0][:4] = 0  # with no input and no bias, the state stays zero
    verdict = check_modified(program, lambda p, g, *_: {"Wx": g["Wx"][::-1]}, fresh=False)
    assert (verdict.right_at, verdict.first_failing) == ((), 5)
    assert "zero at T=1, 2, 3 and 4" in str(verdict)


def test_single_wrong_entry_is_not_path_weights():
    verdict = Network("gru", fault="one entry", inputs=4).make_program(seed=57).check(seed=57)
    assert (verdict.wrong, get_causes(verdict)) == (("Wh",), set())


@pytest.mark.parametrize(("rule", "is_only_fault"), [("full", True), ("chunk:4", False)])
def test_clipping_is_convention_only_without_other_faults(rule, is_only_fault):
    def clip_norm(params, grads, *data):
        norm = np.sqrt(sum(np.sum(block**2) for block in grads.values()))
        return {name: block * min(1, 1e-3 / norm) for name, block in grads.items()}

    verdict = check_modified(Network("rnn", rule).make_program(10, expect="full"), clip_norm)
    assert verdict.signatures == ("clipping",)
    assert ("convention" in str(verdict)) == is_only_fault
    assert ("does not account" in verdict.reason) != is_only_fault


def test_mean_loss_with_summed_gradient_is_rescaled():
    program = Network("gru", "chunk:3", inputs=4).make_program(9, expect="chunk:3")

    def fn(params, xs, ys):
        loss, grads = program.fn(params, xs, ys)
        return loss / np.ceil(len(xs) / 3), grads

    verdict = program.check(fn=fn)
    assert verdict.signatures == ("rescaled", "late")
    assert re.search(r"\b2 × .* T=4", str(verdict))


@pytest.mark.parametrize("position", ["first", "last"])
def test_skipped_step_is_identified_only_with_step(position):
    program = Network("rnn", fault="first step skipped" * (position == "first")).make_program()

    def skip_last_step(params, grads, xs, ys):
        if len(xs) == 1:
            return {name: 0 * block for name, block in grads.items()}
        return program.fn(params, xs[:-1], ys[:-1])[1]

    modify = skip_last_step if position == "last" else lambda *_: {}
    verdict = check_modified(program, modify)
    assert "skipped-step" in verdict.signatures
    assert f"{position} step" in str(verdict)
    assert check_modified(program, modify, **WITHOUT_STEP).signatures == (
        "zero-at-first-step",
        "within-step",
    )


def test_other_zero_first_step_fault_is_not_skipped_step():
    program = Network("rnn").make_program()
    verdict = check_modified(
        program, lambda p, grads, xs, _: {k: v * np.tanh(len(xs) - 1) for k, v in grads.items()}
    )
    assert ("zero-at-first-step" in verdict.signatures, get_causes(verdict)) == (True, set())

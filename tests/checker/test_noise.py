"""Noisy code and intentional approximations: the reported errors and bounds are valid."""

import numpy as np
import pytest
from scipy.stats import chi2
from zoo import Network
from zoo.half_precision import HalfScan

import tbp_verify as tv
from tbp_verify.checker.finite_differences.sampling import CONFIDENCE_FACTORS


def test_confidence_factors_match_chi_squared_quantiles():
    for count, factor in CONFIDENCE_FACTORS.items():
        assert 1e-4 < chi2.cdf(count / factor**2, count) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_correct_half_precision_code_passes(seed):
    assert HalfScan(seed=seed, chunk_length=16).check()


@pytest.mark.parametrize("seed", range(4))
def test_bound_covers_single_entry_error(seed):
    scan = HalfScan("one entry lost", seed, chunk_length=16)
    verdict = scan.check(multiple_of=32)
    assert verdict.right
    assert all(scan.true_errors[name] < bound for name, bound in verdict.right.items()), verdict


def test_half_precision_boundary_fault_is_located_and_measured():
    scan = HalfScan("state lost at chunk boundary", chunk_length=16)
    verdict = scan.check()
    assert (verdict.wrong, verdict.first_failing) == (("decays",), 17)
    assert verdict.errors["decays"] == pytest.approx(scan.true_errors["decays"], rel=0.5)
    assert min(verdict.right.values()) > 1e-3
    assert "exact" not in str(verdict)


def check_approximation(error, rule="full", expect=None, **options):
    """Check a network in which every entry of one block has the relative `error`."""
    program = Network("rnn", rule).make_program(6, std=0.5, expect=expect or rule)

    def fn(params, *data):
        loss, grads = program.fn(params, *data)
        signs = np.resize([1, -1, -1], grads["Wh"].shape)
        return loss, grads | {"Wh": grads["Wh"] * (1 + error * signs)}

    return program.check(fn=fn, **options)


def test_small_error_fails_and_suggests_rtol():
    verdict = check_approximation(1e-3)
    assert (verdict.status, "rtol=0.01" in str(verdict)) == ("fail", True)
    assert "rtol" not in str(check_approximation(0.5))


@pytest.mark.parametrize("rule", ["full", "window:2"])
@pytest.mark.parametrize("error", [1e-3, 9e-3])
def test_error_within_rtol_passes_with_valid_bound(error, rule):
    verdict = check_approximation(error, rule, rtol=0.01)
    assert (verdict.status, "rtol=0.01" in verdict.reason) == ("pass", True)
    assert error < verdict.right["Wh"] < 0.03


def test_error_above_rtol_fails():
    assert check_approximation(0.02, rtol=0.01).wrong == ("Wh",)
    assert check_approximation(0, "window:2", expect="full", rtol=0.01).status == "fail"
    assert check_approximation(0.5, rtol=100).status == "fail"


@pytest.mark.parametrize("rtol", [-1, np.nan, "0.1"])
def test_invalid_rtol_raises_input_error(rtol):
    with pytest.raises(tv.InputError, match="rtol"):
        check_approximation(0, rtol=rtol)

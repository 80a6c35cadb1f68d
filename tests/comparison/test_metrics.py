"""Metrics are scale-invariant, and undefined results have a status instead of NaN."""

import math

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.comparison.divergence import Divergence, compute_divergence
from tbp_verify.comparison.lags import make_length_grid
from tbp_verify.core.arrays import compute_norm

CASE = tv.Recipe(steps=6, hidden=3, batch=2).case()


def test_compared_gradients_share_no_memory():
    comparison = tv.compare(CASE)
    for name, block in comparison.full.items():
        assert not np.shares_memory(block, comparison.truncated[name])


@pytest.mark.parametrize("scale", [1e-290, 1, 1e300])
def test_divergence_metrics_scale_invariant(scale):
    divergence = compute_divergence(scale * np.array([0, 4, -3, 0]), scale * np.array([6, 8, 0, 0]))
    assert divergence.status == "ok"
    metrics = divergence.error, divergence.cosine, divergence.norm_ratio
    assert metrics == pytest.approx((61**0.5 / 10, 0.64, 0.5))
    assert divergence.sign_agreement == 1 / 3


def test_aggregate_error_excludes_readout():
    comparison = tv.compare(CASE)
    full, truncated = comparison.full, comparison.truncated
    cell_blocks = [name for name in full if not name.startswith("readout.")]
    difference_norms = [compute_norm(full[name] - truncated[name]) for name in cell_blocks]
    full_norms = [compute_norm(full[name]) for name in cell_blocks]
    assert comparison.error == pytest.approx(
        math.hypot(*difference_norms) / math.hypot(*full_norms)
    )
    block_errors = [comparison.blocks[name].error for name in cell_blocks]
    assert block_errors == pytest.approx(np.divide(difference_norms, full_norms))


def test_zero_gradient_status():
    case = CASE.replace(mask=np.zeros(6))
    comparison, horizon = tv.compare(case), tv.horizon(case)
    assert (comparison.status, comparison.error, comparison.cosine) == ("zero", 0, None)
    assert tv.attribute(case).status == horizon.status == tv.split_by_lag(case).status == "zero"
    assert tv.attribute(case).by_edge == {}
    assert all("zero" in repr(result) for result in (comparison, horizon, tv.attribute(case)))
    with pytest.raises(tv.InputError, match="is zero"):
        horizon.window(0.1)


def test_divergence_with_single_zero_vector():
    assert compute_divergence(np.zeros(2), np.ones(2)) == Divergence("zero", 1, None, 0, 0)
    assert compute_divergence(np.ones(2), np.zeros(2)) == Divergence("zero")


def test_underflow_has_zero_status():
    case = CASE.replace(mask=np.full(6, 1e-320))
    comparison = tv.compare(case)
    assert comparison.full["cell.bias"].any()
    assert (comparison.status, comparison.error) == ("zero", None)
    assert tv.attribute(case).status == "zero"


def test_attribution_of_rounding_error_has_zero_status():
    stage = tv.Stage([tv.Gate("g", "identity", ["x"])], ["s"], lambda g, s: (g + s,), ["s"])
    # The cut drops each loss's dependence on the first input, and those sum to 6e-17.
    inputs, signal = [[1], [0], [0], [0]], {"s": [[1], [0.1], [0.2], [-0.3]]}
    case = tv.Case(tv.Model("sum", [stage]), {"g.x": [[1]]}, inputs, signals=signal)
    assert tv.attribute(case, "cut:s").status == "zero"


def test_overflow_status():
    case = tv.Recipe("relu-rnn", steps=200, gain=1e3).case()
    comparison, horizon = tv.compare(case), tv.horizon(case, 4)
    for result in (comparison, horizon, tv.attribute(case)):
        assert result.status == "overflow"
        assert "overflow" in repr(result)
        assert "nan" not in repr(result)
    assert tv.split_by_lag(case).status == "overflow"
    assert comparison.error is comparison.cosine is None
    assert horizon.error(2) is horizon.chunk_error(2) is None
    with pytest.raises(tv.InputError, match="overflows"):
        horizon.chunk(0.1)
    with pytest.warns(RuntimeWarning, match="overflows"):
        tv.gradient(case)


def test_huge_length_clips_to_sequence_length():
    for keyword in ("window", "chunk", "order"):
        assert tv.compare(CASE, f"{keyword}:{10**17}").error == 0
    assert tv.horizon(CASE, 10**30).error(10**20) == 0


def test_horizon_progress_and_length_grid():
    calls = []
    horizon = tv.horizon(CASE, 5, progress=lambda: calls.append(1))
    assert len(calls) == 5
    assert [int(line.split()[0]) for line in repr(horizon).splitlines()[1:]] == [1, 2, 3, 4, 5]
    assert make_length_grid(20) == [1, 2, 3, 4, 6, 8, 12, 16, 20]

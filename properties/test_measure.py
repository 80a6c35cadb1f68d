"""`measure` agrees with `compare`, and its recommendations hold for every parameter."""

import autograd.numpy as anp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tbp_verify as tv

from .support import few_examples


def run_segment(params, hidden, inputs):
    weights, loss = params["model"], 0
    for x in inputs:
        hidden = anp.tanh(weights["recurrent"] @ hidden + x)
        loss = loss + anp.sum((hidden + weights["readout"] - 1) ** 2) + 100 * weights["readout"]
    return hidden, loss


def create_case(seed, steps, every):
    """Create a case whose untruncated readout dominates the norm and shares a parameter group."""
    rng = np.random.default_rng(seed)
    weights = {"recurrent": rng.normal(size=(2, 2)) / 3, "readout": np.array(0.5)}
    params = {"model": weights, "unused": np.ones(1)}
    inputs = rng.normal(size=(steps, 2)) / 2
    return tv.unroll(run_segment, params, np.zeros(2), (inputs,), every=every)


@few_examples
@given(seed=st.integers(0, 99), steps=st.integers(5, 20), every=st.integers(2, 4))
@example(seed=0, steps=13, every=3)
def test_measure_equals_compare_for_segments_of_several_steps(seed, steps, every):
    case = create_case(seed, steps, every)
    result = tv.measure(case, chunk=every)
    rows = [row | {"rule": f"{row['kind']}:{row['length']}"} for row in result.records()]
    assert {row["kind"] for row in rows} == {"chunk", "shifted", "window"}
    for row in rows + result.records("rules") + result.records("remedies"):
        comparison = tv.compare(case, row["rule"])
        worst_error = comparison.blocks["model.recurrent"].error
        assert row["error"] == pytest.approx(comparison.error, abs=1e-12)
        assert row["worst_error"] == pytest.approx(worst_error, abs=1e-12)
    assert (result.window, result.figures.unseen, result.figures.cuts) == (None, None, None)


@few_examples
@given(
    seed=st.integers(0, 99),
    every=st.integers(1, 3),
    longest=st.integers(1, 24),
    tolerance=st.floats(0.02, 0.5),
)
@example(seed=0, every=1, longest=8, tolerance=0.05)
def test_recommendations_meet_the_tolerance_in_every_parameter(seed, every, longest, tolerance):
    case = create_case(seed, 24, every)
    result = tv.measure(case, tolerance=tolerance, longest=longest)
    rules = [result.remedy, f"chunk:{result.chunk}"]
    rules += [f"shifted:{result.chunk}"] if result.chunk < case.steps else []
    rules += [f"window:{result.window}"] if result.window else []
    for rule in rules:
        assert tv.compare(case, rule).blocks["model.recurrent"].error <= tolerance + 1e-12
    assert result.figures.remedies[0].deciding_part == "model.recurrent"
    assert "model.recurrent" in result.headline

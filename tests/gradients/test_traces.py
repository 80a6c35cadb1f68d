"""Input validation, parameter access and the memory estimate of `Traces`."""

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.core import limits
from tbp_verify.core.resource_usage import measure_peak_bytes
from tbp_verify.models.builtin import MODELS

CASE = tv.Recipe(steps=3).case()


@pytest.mark.parametrize("rate", [-0.1, np.nan, np.inf, "0.1", None, [0.1, 0.2], 1j])
def test_invalid_rate_is_rejected(rate):
    with pytest.raises(tv.InputError, match="rate"):
        tv.Traces(CASE.params, rate=rate)


def test_params_property_returns_copy():
    traces, unmodified = (tv.Traces(CASE.params, rate=0.1) for _ in range(2))
    np.testing.assert_equal(traces.params, CASE.params)
    for x, target in zip(CASE.inputs, CASE.targets, strict=True):
        traces.params["cell.h"][:] = 0
        traces.step(x, target)
        unmodified.step(x, target)
    np.testing.assert_equal(traces.params, unmodified.params)
    assert (traces.params["cell.h"] != CASE.params["cell.h"]).all()


@pytest.mark.parametrize("rate", [0, 0.1])
@pytest.mark.parametrize(
    "sizes",
    [
        {"hidden": 200},
        {"hidden": 30, "batch": 100},
        {"hidden": 1, "inputs": 1, "batch": 20_000},
        {"hidden": 1, "inputs": 500, "batch": 100},
        {"hidden": 2, "outputs": 500, "batch": 100},
        {"hidden": 2, "outputs": 500, "batch": 100, "loss": "cross-entropy"},
        {"hidden": 50, "outputs": 5000},
    ],
    ids=str,
)
def test_peak_memory_is_within_estimate(sizes, rate, monkeypatch):
    case, estimates = tv.Recipe(steps=3, **sizes).case(), {}
    monkeypatch.setattr(
        limits,
        "check_resource_limits",
        lambda task, float_count, **_: estimates.update({task: float_count}),
    )

    def learn_online():
        traces = tv.Traces(case.params, loss=case.loss, rate=rate)
        for x, target in zip(case.inputs, case.targets, strict=True):
            traces.step(x, target)
        return traces.params

    peak = measure_peak_bytes(learn_online if rate else lambda: tv.trace_gradient(case))
    assert 0.5 < peak / (8 * estimates["keeping the traces"]) <= 1


@pytest.mark.parametrize("model", [name for name in MODELS if name != "tbp-lstm"])
def test_params_of_other_models_are_rejected(model):
    case = tv.Recipe(model, steps=3).case()
    gradient = tv.gradient(case)
    updated = {name: block - gradient[name] for name, block in case.params.items()}
    for params in (case.params, case.recipe.params(), updated):
        with pytest.raises(tv.InputError, match="tbp-lstm"):
            tv.Traces(params)
    with pytest.raises(tv.InputError, match=model):
        tv.Traces(case.params, model=model)
    with pytest.raises(tv.InputError, match="tbp-lstm"):
        tv.trace_gradient(case)


def test_model_is_inferred_after_updates_but_not_after_loading(tmp_path):
    traces = tv.Traces(CASE.recipe.params(), rate=0.1)
    traces.step(CASE.inputs[0], CASE.targets[0])
    gradient = tv.gradient(CASE)
    updated = {name: traces.params[name] - block for name, block in gradient.items()}
    for params in (traces.params, updated):
        np.testing.assert_equal(tv.Traces(params).params, params)
    np.savez(tmp_path / "params.npz", **updated)
    with np.load(tmp_path / "params.npz") as loaded:
        with pytest.raises(tv.InputError, match="model='tbp-lstm'"):
            tv.Traces(loaded)
        np.testing.assert_equal(tv.Traces(loaded, model="tbp-lstm").params, updated)

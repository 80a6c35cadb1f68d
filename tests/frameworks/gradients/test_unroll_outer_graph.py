"""Cases whose graph includes a tensor that was computed from the weights before `unroll`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import tbp_verify as tv


@pytest.fixture
def model():
    encoder = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    return nn.ModuleDict({"encoder": encoder, "cell": nn.GRUCell(3, 3)})


def run_step(model, h, x):
    h = model.cell(x, h)
    return h, h.square().sum()


def make_case(model, xs, argument):
    encoded = model.encoder(xs)
    if argument == "step":
        return tv.unroll(lambda model, h, x: run_step(model, h, x + encoded[0]), model, None, xs)
    if argument == "state":
        return tv.unroll(run_step, model, encoded[0], xs)
    return tv.unroll(run_step, model, None, encoded)


@torch.no_grad()
def update_weights(model, change=0.1, through_data=False):
    for weight in model.parameters():
        (weight.data if through_data else weight).add_(change)
    return model


def assert_equal_gradients(case, expected):
    np.testing.assert_equal(tv.gradient(case, "chunk:2"), expected)


@pytest.mark.parametrize("argument", ["step", "state", "data"])
@pytest.mark.parametrize("is_copy", [False, True])
def test_replace_params_rejects_tensor_from_old_weights(model, xs, argument, is_copy):
    case = make_case(model, xs, argument)
    params = update_weights(copy.deepcopy(model) if is_copy else model)
    with pytest.raises(tv.InputError, match=r"encoder\.0\.weight.*call unroll again"):
        case.replace(params=params)


def test_replace_params_rejects_copy_of_learned_state(model, xs):
    model.h0 = nn.Parameter(torch.randn(2, 3))
    case = tv.unroll(run_step, model, model.h0, xs)
    with pytest.raises(tv.InputError, match="old h0"):
        case.replace(params=update_weights(model))
    expected = tv.gradient(tv.unroll(run_step, model, model.h0, xs), "chunk:2")
    assert_equal_gradients(case.replace(params=model, state=model.h0), expected)


def test_replace_params_rejects_state_function_of_old_model(model, xs):
    model.h0 = nn.Parameter(torch.randn(2, 3))
    case = tv.unroll(run_step, model, lambda _: model.h0, xs)
    with pytest.raises(tv.InputError, match="old h0"):
        case.replace(params=copy.deepcopy(model))


def test_replace_params_rejects_submodule_of_old_model(model, xs):
    case = tv.unroll(lambda params, h, x: run_step(params, h, model.encoder(x)), model, None, xs)
    with pytest.raises(tv.InputError, match=r"old encoder\.0\.weight"):
        case.replace(params=copy.deepcopy(model))


def test_replace_params_accepts_tensor_from_another_model(model, xs):
    encoded = model.encoder(xs)
    del model.encoder
    case = tv.unroll(run_step, model, None, encoded)
    expected = tv.gradient(tv.unroll(run_step, update_weights(model), None, encoded), "chunk:2")
    assert_equal_gradients(case.replace(params=model), expected)


@pytest.mark.parametrize("argument", ["step", "state", "data"])
@pytest.mark.parametrize(("change", "through_data"), [(0.1, False), (0.1, True), (1e-6, True)])
def test_update_invalidates_outer_graph(model, xs, argument, change, through_data):
    case = make_case(model, xs, argument)
    update_weights(model, change, through_data)
    for analyze in (tv.gradient, lambda case: case.replace(step=run_step)):
        with pytest.raises(tv.InputError, match=r"before unroll from encoder\.0\.weight"):
            analyze(case)


def test_outer_graph_without_saved_weights_survives_update(model, xs):
    model.h0 = nn.Parameter(torch.randn(3))
    case = tv.unroll(run_step, model, model.h0.expand(2, 3), xs)
    expected = tv.gradient(case, "chunk:2")
    update_weights(model)
    assert_equal_gradients(case, expected)


def test_state_function_survives_update_and_replace(model, xs):
    def encode_state(model):
        return model.encoder(xs[0])

    case = tv.unroll(run_step, model, encode_state, xs)
    expected = tv.gradient(case, "chunk:2")
    update_weights(model)
    assert_equal_gradients(case, expected)
    expected = tv.gradient(tv.unroll(run_step, model, encode_state, xs), "chunk:2")
    assert_equal_gradients(case.replace(params=model), expected)

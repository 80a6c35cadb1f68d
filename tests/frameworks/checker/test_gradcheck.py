"""`gradcheck` as a replacement for PyTorch's and JAX's own checks."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tbp_verify as tv

REAL_DTYPES, COMPLEX_DTYPES = [torch.float64, torch.float32], [torch.complex128, torch.complex64]
# Each operator, with the shapes of its inputs.
GENERIC_OPERATORS = {
    **{
        name: (getattr(torch, name), (3, 4))
        for name in ["exp", "tanh", "abs", "sgn", "angle", "std", "prod"]
    },
    "log": (lambda x: torch.log(x.abs() * 1e-4), (3,)),
    "mm": (torch.mm, (3, 4), (4, 2)),
    "cumprod": (lambda x: x.cumprod(0), (5, 2)),
    "solve": (torch.linalg.solve, (3, 3), (3, 2)),
    "qr": (torch.linalg.qr, (4, 3)),
    "fft": (torch.fft.fft, (6,)),
    "conv1d": (functional.conv1d, (2, 3, 6), (2, 3, 2), (2,)),
    "unused input": (lambda a, b: 2 * a, (3,), (2,)),
    "empty input": (lambda a, b: torch.cat([a, b]), (0,), (2,)),
    "constant": (torch.zeros_like, (3,)),
}
REAL_OPERATORS = {
    **{name: (getattr(torch, name), (3, 4)) for name in ["relu", "floor", "sort", "median"]},
    "constant sum": (lambda x: x.softmax(0).sum(), (5,)),
    "mask": (lambda x: x.masked_fill(torch.eye(3, dtype=bool), -torch.inf), (3, 3)),
    "layer_norm": (lambda x, *p: functional.layer_norm(x, (4,), *p), (3, 4), (4,), (4,)),
    "attention": (functional.scaled_dot_product_attention, *[(1, 2, 5, 4)] * 3),
    "padding": (lambda w: functional.embedding(torch.tensor([0, 2]), w, padding_idx=0), (4, 3)),
    "polar": (lambda r, angle: torch.polar(r.exp(), angle), (3,), (3,)),
}


def make_leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", REAL_DTYPES + COMPLEX_DTYPES, ids=str)
def test_builtin_operators_pass(dtype):
    for name, (f, *shapes) in (
        GENERIC_OPERATORS | (REAL_OPERATORS if dtype in REAL_DTYPES else {})
    ).items():
        verdict = tv.gradcheck(f, [make_leaf(*shape, dtype=dtype) for shape in shapes])
        assert verdict, (name, verdict)


@pytest.mark.parametrize("dtype", REAL_DTYPES + COMPLEX_DTYPES, ids=str)
@pytest.mark.parametrize("module_class", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_modules_pass_without_side_effects(module_class, dtype):
    module, x = module_class(3, 4, num_layers=2, dtype=dtype), make_leaf(5, 2, 3, dtype=dtype)
    before = [tensor.clone() for tensor in (x, *module.parameters())]
    assert tv.gradcheck(module, x, time_axis=0)
    assert tv.gradcheck(lambda x: module(x), x)
    verdict = tv.gradcheck(lambda x, *_: module(x), (x, *module.parameters()))
    assert len(verdict.right) == len(before)
    for tensor, value in zip((x, *module.parameters()), before, strict=True):
        assert (torch.equal(tensor, value), tensor.dtype, tensor.grad) == (True, dtype, None)


def test_inputs_on_kink_pass():
    assert tv.gradcheck(torch.relu, torch.zeros(4, requires_grad=True))


def make_custom_function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs = inputs
            return forward(*inputs)

        @staticmethod
        def backward(ctx, *upstream):
            return backward(*ctx.inputs, *upstream)

    return Custom.apply


def test_fault_in_second_output_is_attributed_to_its_input():
    f = make_custom_function(
        lambda a, b, n: (a.sin(), b * n), lambda a, b, n, u, v: (u * a.cos(), v, None)
    )
    verdict = tv.gradcheck(f, (make_leaf(3), make_leaf(4), 4), eps=1e-6, atol=1e-4)
    assert (verdict.wrong, list(verdict.right), verdict.factor) == (("1",), ["0"], 0.25)
    assert "inputs[1]" in str(verdict)


@pytest.mark.parametrize(
    ("forward", "backward", "dtype", "signature"),
    [
        (torch.sin, lambda x, u: None, torch.float64, "none"),
        (torch.sum, lambda x, u: torch.ones_like(x), torch.float64, "upstream"),
        (torch.clone, lambda x, u: u.T, torch.float32, "gradient-transposed"),
        (torch.sin, lambda x, u: u.conj() * x.cos(), torch.complex64, "conjugated"),
        (torch.round, lambda x, u: u, torch.float64, "surrogate"),
    ],
)
def test_fault_has_expected_signature(forward, backward, dtype, signature):
    verdict = tv.gradcheck(make_custom_function(forward, backward), make_leaf(3, 3, dtype=dtype))
    assert (bool(verdict), verdict.signatures) == (False, (signature,))


def chunked_scan(decay, xs, detach_step=64):
    assert xs.shape[1] % 4 == 0
    h, outputs = 0 * decay, []
    for t, x in enumerate(xs.unbind(1)):
        h = decay.sigmoid() * (h.detach() if t == detach_step else h) + x
        outputs.append(h)
    return torch.stack(outputs, 1)


def test_first_failing_length_respects_multiple_of():
    options = {"time_axis": (None, 1, None), "multiple_of": 4}
    assert (
        tv.gradcheck(chunked_scan, (make_leaf(3), make_leaf(2, 40, 3), 64), **options).steps == 40
    )
    verdict = tv.gradcheck(chunked_scan, (make_leaf(3), make_leaf(2, 40, 3), 24), **options)
    assert (verdict.wrong, verdict.first_failing) == (("0", "1"), 28)


def test_failure_raises_or_warns_if_unread():
    f, x = make_custom_function(torch.sin, lambda x, u: u), make_leaf(3)
    with pytest.raises(AssertionError, match="FAIL"):
        tv.gradcheck(f, x, raise_exception=True)
    with pytest.warns(UserWarning, match="assert tv.gradcheck.*FAIL"):
        gc.collect(tv.gradcheck(f, x) is None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"check_forward_ad": True}, "check_forward_ad=True"),
        ({"modes": ["fwd"]}, "modes=.*fwd"),
        ({"tolerance": 1}, "no option tolerance"),
        ({"multiple_of": 2}, "needs time_axis"),
        ({"multiple_of": 2, "time_axis": 0}, "T=3 is not a multiple of 2"),
        ({"time_axis": (0, 0)}, "one for each"),
    ],
)
def test_unsupported_option_raises_input_error(options, message):
    with pytest.raises(tv.InputError, match=message):
        tv.gradcheck(torch.sin, make_leaf(3), **options)


def test_jax_trees_multiple_outputs_and_complex_inputs_pass():
    def f(tree, index, z):
        return {"rows": jnp.tanh(tree["w"])[index], "best": tree["w"].argmax()}, jnp.exp(z * 2j)

    rng = np.random.default_rng(0)
    inputs = {"w": rng.normal(size=(3, 2))}, jnp.array([0, 2]), jnp.array([0.3 + 0.2j, -0.1j])
    assert list(tv.gradcheck(f, inputs).right) == ["0.w", "2"]
    assert tv.gradcheck(jnp.sin, (0.3,), order=2, modes=("fwd", "rev"))


def test_jax_order_raises_at_first_wrong_order():
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, u: (u * jnp.cos(jax.lax.stop_gradient(x)),))
    assert tv.gradcheck(f, (jnp.arange(3.0),), 1)
    with pytest.raises(AssertionError, match="at order 2"):
        tv.gradcheck(f, (jnp.arange(3.0),), 2)


def test_bfloat16_accumulator_fails():
    def forward(decay, xs):
        compute_dtype = torch.promote_types(xs.dtype, torch.float32)
        return (decay.to(compute_dtype) ** torch.arange(len(xs)).flip(0) @ xs.to(compute_dtype)).to(
            xs.dtype
        )

    def backward(decay, xs, upstream):
        total, lags = torch.zeros_like(decay), torch.arange(len(xs)).flip(0)
        for lag, x in zip(lags, xs, strict=True):
            total += (upstream * lag * decay.double() ** (lag - 1) * x).to(decay.dtype)
        return total, None

    decay = torch.tensor(1.0, dtype=torch.bfloat16, requires_grad=True)
    verdict = tv.gradcheck(
        make_custom_function(forward, backward), (decay, torch.ones(1500).bfloat16())
    )
    assert (verdict.status, verdict.signatures) == ("fail", ("precision",))


@pytest.mark.parametrize(
    "get_first_dropped_step", [lambda steps: steps // 8 * 8, lambda steps: steps - 1]
)
def test_bfloat16_only_fault_is_detected_on_prefix(get_first_dropped_step):
    def backward(xs, upstream):
        if upstream.dtype == torch.bfloat16:
            upstream = upstream * (torch.arange(len(xs)) < get_first_dropped_step(len(xs)))[:, None]
        return upstream.flip(0).cumsum(0).flip(0)

    f, xs = (
        make_custom_function(lambda xs: xs.cumsum(0), backward),
        make_leaf(2048, 2, dtype=torch.bfloat16),
    )
    verdict = tv.gradcheck(f, xs, time_axis=0)
    assert (verdict.status, verdict.signatures, verdict.first_failing) == (
        "fail",
        ("precision",),
        1,
    )


@pytest.mark.parametrize("seed", range(4))
def test_bfloat16_cancellation_on_prefix_does_not_fail(seed):
    def compute_attention(q, k, v):
        scores = (q.exp() @ k.exp().T).tril()
        return (scores @ v / (scores.sum(1, keepdim=True) + 1e-6)).relu()

    torch.manual_seed(seed)
    verdict = tv.gradcheck(compute_attention, [*torch.randn(3, 12, 4).bfloat16()], time_axis=0)
    assert verdict.status != "fail", verdict


def test_pass_reports_resolution_of_each_dtype():
    message = str(tv.gradcheck(torch.sin, make_leaf(5, dtype=torch.bfloat16)))
    assert re.search(r"float64.* bfloat16.* 0\.04\b", message)


def test_quantized_result_is_not_surrogate():
    def compute_moving_average(rate, xs):
        lags = torch.arange(len(xs))[:, None]
        return ((-rate.float().exp() * lags).exp() * xs.float()).cumsum(0).bfloat16()

    inputs = make_leaf(4, dtype=torch.bfloat16), make_leaf(8, 4, dtype=torch.bfloat16)
    assert tv.gradcheck(compute_moving_average, inputs).signatures in [(), ("noise",)]
    straight_through = make_custom_function(torch.round, lambda x, u: u)
    assert tv.gradcheck(straight_through, inputs[0]).signatures == ("surrogate",)


def test_scalars_flags_and_none_have_no_time_axis():
    def f(xs, scale, gain, is_causal, mask):
        return xs.cumsum(1) * scale * gain

    verdict = tv.gradcheck(f, (make_leaf(2, 8), 0.5, torch.tensor(2.0), True, None), time_axis=1)
    assert (verdict.status, verdict.steps) == ("pass", 8)


def test_large_error_after_skipped_lengths_is_late():
    verdict = tv.gradcheck(
        chunked_scan, (make_leaf(3), make_leaf(2, 16, 3), 4), time_axis=(None, 1, None)
    )
    assert verdict.signatures == ("late",)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_half_precision_cancellation_does_not_fail(seed, dtype):
    def normalize_cumsum(xs):
        return functional.layer_norm(xs.cumsum(0), (2,))  # nearly ±1, whatever the inputs

    torch.manual_seed(seed)
    verdict = tv.gradcheck(normalize_cumsum, torch.randn(14, 2).to(dtype), time_axis=0, seed=seed)
    assert verdict.status != "fail", verdict


@pytest.mark.parametrize("write", [torch.Tensor.mul_, lambda u, factor: u.data.mul_(factor)])
def test_cotangent_mutation_fails(write):
    verdict = tv.gradcheck(
        make_custom_function(torch.sin, lambda x, u: write(u, x.cos())), make_leaf(3)
    )
    assert (verdict.status, verdict.signatures) == ("fail", ("mutation",))
    assert "output 0" in verdict.reason


def test_input_mutation_is_allowed_only_in_forward_pass():
    f = make_custom_function(torch.mul, lambda x, gain, u: (gain.mul_(u), None))
    assert "inputs[1]" in tv.gradcheck(f, (make_leaf(3), make_leaf(3).detach())).reason
    running_stats = torch.zeros(2).double(), torch.ones(2).double()
    assert tv.gradcheck(functional.batch_norm, (make_leaf(5, 2), *running_stats, None, None, True))


def test_mutation_of_promoted_cotangent_copy_passes():
    def backward(x, upstream):
        return upstream.to(torch.promote_types(x.dtype, torch.float32)).mul_(x.cos())

    assert tv.gradcheck(
        make_custom_function(torch.sin, backward), make_leaf(3, dtype=torch.bfloat16)
    )


def test_dtype_dependent_epsilon_passes():
    def normalize_cumsum(x):
        return functional.rms_norm(x.cumsum(0) * 3e-3, (8,))

    verdict = tv.gradcheck(normalize_cumsum, make_leaf(16, 8, dtype=torch.float32), time_axis=0)
    assert (verdict.status, "float32 alone" in str(verdict)) == ("pass", True)


def test_rtol_and_atol_allow_approximation():
    f, x = make_custom_function(torch.sin, lambda x, u: u * x.cos().bfloat16()), make_leaf(20)
    assert not tv.gradcheck(f, x)
    assert not tv.gradcheck(f, x, atol=1e-5, rtol=1e-5)
    assert tv.gradcheck(f, x, rtol=1e-2)
    assert tv.gradcheck(f, x, atol=1e-2)
    tiny = make_custom_function(lambda x: 1e-9 * x.sin(), lambda x, u: -1e-9 * u * x.cos())
    assert tv.gradcheck(tiny, x, atol=1e-4).factor == -1


def test_bfloat16_overflow_is_not_finite():
    rates = torch.tensor([1e-3, 0.5], dtype=torch.bfloat16)
    verdict = tv.gradcheck(lambda rate: (1 - (-rate).exp()).sqrt(), rates)
    assert (verdict.status, verdict.signatures) == ("fail", ("not-finite",))

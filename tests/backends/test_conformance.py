"""The contract of `Backend`, run on every backend whose framework is installed."""

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.backends import arrays
from tbp_verify.backends.autodiff import create_autodiff
from tbp_verify.backends.parameters import Parameters
from tbp_verify.backends.randomness import RandomState, seed_global_generators
from tbp_verify.backends.registry import BACKEND_CLASSES, get_backend, load_backend, select_backend
from tbp_verify.backends.sequences import Sequences

MATRIX = np.arange(1.0, 7).reshape(2, 3) / 8


@pytest.fixture(params=BACKEND_CLASSES)
def backend(request):
    pytest.importorskip(request.param)
    backend = load_backend(request.param)
    with backend.default_to_float64():
        yield backend


def make_array(backend, values, dtype=None):
    return backend.xp.asarray(np.array(values, dtype))


def make_inputs(backend, **values):
    inputs = {name: make_array(backend, value) for name, value in values.items()}
    return inputs | backend.make_differentiable(inputs)


def make_ones(_, output):
    return arrays.convert_like(arrays.detach_array(output), np.ones(np.shape(output)))


def assert_values(actual, expected):
    np.testing.assert_allclose(arrays.to_numpy(actual), expected, rtol=1e-13, strict=True)


def test_array_selects_its_backend(backend):
    array = make_array(backend, MATRIX)
    assert get_backend(array) is select_backend([MATRIX, array]) is backend
    assert (select_backend([MATRIX], [array]) is backend) == (
        backend.accepts_numpy or backend is get_backend(MATRIX)
    )
    assert not any(map(backend.is_array, (1.0, [1.0], None)))


@pytest.mark.parametrize(
    ("dtype", "epsilon"),
    [
        ("float16", 2**-10),
        ("float32", 2**-23),
        ("float64", 2**-52),
        ("complex64", 2**-23),
        ("int32", None),
        ("bool", None),
    ],
)
def test_dtype_queries(backend, dtype, epsilon):
    array = make_array(backend, [1], dtype)
    assert (arrays.get_epsilon(array), arrays.get_dtype_name(array)) == (epsilon, dtype)
    assert arrays.is_complex(array) == (dtype == "complex64")


@pytest.mark.parametrize(("dtype", "values"), [("float32", MATRIX), ("complex64", MATRIX * 1j)])
def test_to_numpy_returns_double_precision_copy(backend, dtype, values):
    array = make_array(backend, values, dtype)
    backend.to_numpy(array).fill(0)
    assert_values(array, values)


@pytest.mark.parametrize(("use_float64", "dtype"), [(False, "float32"), (True, "float64")])
def test_convert_like_copies_to_device_of_template(backend, use_float64, dtype):
    template, values = make_array(backend, 0 * MATRIX, "float32"), MATRIX.copy()
    result = backend.convert_like(template, values, use_float64)
    values.fill(0)
    assert (type(result), result.device) == (type(template), template.device)
    assert arrays.get_dtype_name(result) == dtype
    assert_values(result, MATRIX)


@pytest.mark.parametrize("method", ["copy_array", "copy_detached", "make_accumulator"])
def test_copy_is_independent_and_on_same_device(backend, method):
    array = make_array(backend, MATRIX)
    copy = getattr(backend, method)(array)
    assert (type(copy), copy.device, copy.dtype) == (type(array), array.device, array.dtype)
    copy += 1
    assert_values(copy, MATRIX + 1)
    assert_values(array, MATRIX)


def test_has_mutable_arrays_matches_in_place_addition(backend):
    array = alias = make_array(backend, MATRIX)
    alias += 1
    assert (alias is array) == backend.has_mutable_arrays


def test_accumulator_has_at_least_float32(backend):
    accumulator = backend.make_accumulator(make_array(backend, [2048], "float16"))
    accumulator += make_array(backend, [1], "float16")
    assert_values(accumulator, np.array([2049.0]))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_are_equal_compares_shapes_and_entries(backend, dtype):
    first, *others = (make_array(backend, row, dtype) for row in ([1, 1], [1, 1], [1, 2], [1]))
    assert [backend.are_equal(first, other) for other in others] == [True, False, False]


def test_are_equal_is_exact_and_accepts_nan(backend):
    first, *others = (make_array(backend, [np.nan, value]) for value in (1, 1, 1 + 2**-52))
    assert [backend.are_equal(first, other) for other in others] == [True, False]
    assert arrays.are_values_equal(first, np.array([np.nan, 1]))


@pytest.mark.parametrize("index", [1, slice(2)])
def test_sequences_slice_time_axis(backend, index):
    data = Sequences(({"x": make_array(backend, MATRIX)}, range(3), 0.5), time_axis=(-1, 0, 0))
    sliced, steps, scalar = data.build_arguments(data.select_steps(data.items, index))
    assert (data.steps, steps, scalar) == (3, range(3)[index], 0.5)
    assert backend.is_array(sliced["x"])
    assert_values(backend.make_contiguous(sliced["x"]), MATRIX[:, index])


def test_vjp_passes_through_indexing_but_not_detach(backend):
    def compute_outputs(inputs):
        row = backend.index_array(inputs["x"], 1)
        return {"y": row * backend.detach_array(row)}

    inputs = make_inputs(backend, x=MATRIX, unused=MATRIX)
    with backend.enable_gradients():
        outputs, gradients = backend.compute_vjp(compute_outputs, inputs, make_ones)
    assert_values(outputs["y"], MATRIX[1] ** 2)
    assert_values(gradients["x"], MATRIX * [[0], [1]])
    assert gradients["unused"] is None or not gradients["unused"].any()


def test_vjp_is_differentiable(backend):
    def compute_gradients(inputs):
        return backend.compute_vjp(lambda x: {"y": x["x"] ** 3}, inputs, make_ones, True)[1]

    _, gradients = backend.compute_vjp(compute_gradients, make_inputs(backend, x=MATRIX), make_ones)
    assert_values(gradients["x"], 6 * MATRIX)


def test_complex_vjp_follows_declared_convention(backend):
    _, gradients = backend.compute_vjp(
        lambda inputs: {"y": (2 + 3j) * inputs["z"]},
        make_inputs(backend, z=[1j]),
        lambda *_: make_array(backend, [1j]),
    )
    expected = np.array([(2 - 3j) * 1j])
    assert_values(gradients["z"], expected.conj() if backend.conjugates_gradient else expected)


def test_compiled_function_may_branch_on_values(backend):
    compiled = backend.compile_function(lambda x: x if x.sum() > 0 else -x)
    for sign in (1, -1):
        assert_values(compiled(make_array(backend, sign * MATRIX)), MATRIX)


def test_compiled_function_propagates_exceptions(backend):
    with pytest.raises(KeyError, match="missing"):
        backend.compile_function(lambda x: {}["missing"])(make_array(backend, MATRIX))


def test_disable_jit_exposes_values_of_every_call(backend):
    values = []
    compiled = backend.compile_function(lambda x: backend.apply_untraced(values.append, x))
    with backend.disable_jit():
        for scale in (1, 2):
            compiled(make_array(backend, scale * MATRIX))
    assert [arrays.to_numpy(value)[0, 0] for value in values] == [1 / 8, 2 / 8]


def test_default_dtype_is_float64_in_context(backend):
    assert arrays.get_dtype_name(backend.xp.zeros(1)) == "float64"


def test_seed_sets_and_restores_global_generators(backend):
    before, fingerprints = RandomState(), []
    for seed in (1, 1, 2):
        with seed_global_generators(seed):
            assert len(before.find_draws()) > len(backend.get_global_generators())
            fingerprints.append(RandomState().fingerprint)
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    assert not before.has_advanced()


def run_step(weight, h, x):
    h = weight * h + x
    return h, (h * h).sum()


@pytest.mark.parametrize("may_compile", [False, True])
def test_step_record_derivatives(backend, may_compile):
    weight, h, x = (make_array(backend, [value]) for value in (2.0, 3.0, 1.0))
    autodiff = create_autodiff(Parameters(weight))
    with autodiff.forward_context():
        record = autodiff.record_step(run_step, h, (x,), may_compile=may_compile)
        results = [
            record.output_state,
            *(*entry.values() for entry in record.compute_loss_vjp()),
            *(*entry.values() for entry in record.compute_vjp({"h": x})),
            record.compute_jvp({"params": x}, {"h": 10 * x})["h"],
        ]
    assert all(get_backend(result) is backend for result in results)
    assert [result.item() for result in results] == [7, 42, 28, 3, 2, 23]
    assert record.loss.item() == 49


def test_override_weights_is_temporary(backend):
    weight, h = make_array(backend, [2.0]), make_array(backend, [3.0])
    autodiff = create_autodiff(Parameters(weight))
    with autodiff.forward_context():
        with autodiff.override_weights({"params": 10 * weight}):
            assert autodiff.record_step(run_step, h, (0,)).output_state.item() == 60
        assert autodiff.record_step(run_step, h, (0,)).output_state.item() == 6


def test_unroll_and_checker_use_backend(backend):
    weight, h, xs = (make_array(backend, values) for values in ([2.0], [3.0], [[1.0], [1.0]]))
    case = tv.unroll(run_step, weight, h, (xs,))
    assert [tv.gradient(case, rule)["params"].item() for rule in ("full", "chunk:1")] == [432, 252]
    assert tv.gradcheck(lambda x: x * x, (xs,))
    assert not tv.gradcheck(lambda x: x * backend.detach_array(x), (xs,))

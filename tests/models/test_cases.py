"""`Case` accepts any real array, copies it, and survives `replace` and pickling."""

import copy
import pickle

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.models.names import BUILTIN_MODEL_NAMES

CASE = tv.Recipe(steps=6, hidden=3, batch=2).case()


def make_arguments(convert):
    """Return the arguments of a case in small integers, which every dtype represents exactly."""
    rng = np.random.default_rng(0)

    def draw_array(*shape):
        return convert(rng.integers(-1, 2, shape))

    return {
        "model": "tbp-lstm",
        "params": {name: draw_array(*block.shape) for name, block in CASE.params.items()},
        "inputs": draw_array(6, 2, 4),
        "targets": draw_array(6, 2, 2),
        "mask": draw_array(6, 2),
        "state": {"c": draw_array(2, 3)},
        "signals": {"h": draw_array(6, 2, 3)},
    }


def to_float64(array):
    return array.astype(np.float64)


@pytest.mark.parametrize(
    "convert",
    [
        lambda a: a.astype(np.int8),
        lambda a: a.astype(np.float32),
        lambda a: a.astype(">f8"),
        lambda a: np.asfortranarray(a, np.float64),
        lambda a: np.repeat(to_float64(a), 2, axis=-1)[..., ::2],
        np.ndarray.tolist,
    ],
    ids=["integer", "float32", "big-endian", "Fortran", "strided", "lists"],
)
def test_gradient_independent_of_dtype_and_layout(convert):
    expected = tv.gradient(tv.Case(**make_arguments(to_float64)))
    for name, block in tv.gradient(tv.Case(**make_arguments(convert))).items():
        np.testing.assert_array_equal(block, expected[name], strict=True)


def test_case_neither_modifies_nor_aliases_arguments():
    arguments = make_arguments(to_float64)
    before, case = copy.deepcopy(arguments), tv.Case(**arguments)
    first = tv.gradient(case)
    for function in (tv.reference_gradient, tv.compare, tv.attribute, tv.horizon, tv.split_by_lag):
        function(case)
    tv.Traces(arguments["params"], state=arguments["state"]).step(
        arguments["inputs"][0], arguments["targets"][0]
    )
    np.testing.assert_equal(arguments, before)

    for value in arguments.values():
        for array in value.values() if isinstance(value, dict) else [value]:
            if isinstance(array, np.ndarray):
                array += 1
    np.testing.assert_equal(tv.gradient(case), first)
    np.testing.assert_equal(tv.gradient(case.replace()), first)


def test_missing_batch_axis_equals_batch_size_one():
    unbatched = tv.Case("tbp-lstm", CASE.params, CASE.inputs[:, 0], CASE.targets[:, 0])
    batched = tv.Case("tbp-lstm", CASE.params, CASE.inputs[:, :1], CASE.targets[:, :1])
    np.testing.assert_equal(tv.gradient(unbatched), tv.gradient(batched))


def test_builtin_model_names_match_models():
    assert sorted(BUILTIN_MODEL_NAMES) == sorted(tv.MODELS)


def test_class_labels_convert_to_one_hot():
    labels = np.arange(12).reshape(6, 2) % 2
    by_label = CASE.replace(loss="cross-entropy", targets=labels)
    np.testing.assert_array_equal(by_label.targets, np.eye(2)[labels])


def test_replace_inputs_preserves_default_state_and_last_mask():
    shorter = CASE.replace(mask="last").replace(
        inputs=CASE.inputs[:3, 0], targets=CASE.targets[:3, 0]
    )
    assert shorter.mask.tolist() == [[0], [0], [1]]
    assert shorter.state["c"].tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("model", tv.MODELS)
def test_case_and_comparison_pickle_roundtrip(model):
    case = tv.Recipe(model, steps=3).case()
    comparison = tv.compare(case)
    assert (
        tv.compare(pickle.loads(pickle.dumps(case)))
        == comparison
        == pickle.loads(pickle.dumps(comparison))
    )


def test_gradient_over_100_000_steps():
    case = tv.Recipe("lstm", steps=100_000, hidden=4, mask="last").case()
    # The state decays, so the last loss depends only on the last few hundred steps.
    suffix = case.replace(inputs=case.inputs[-300:], targets=case.targets[-300:])
    expected = tv.reference_gradient(suffix)
    for name, block in tv.gradient(case).items():
        np.testing.assert_allclose(block, expected[name], rtol=1e-10)

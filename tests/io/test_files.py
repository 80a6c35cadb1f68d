"""A weight file and its arrays load as a case, or raise an error that names the cause."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import expit
from weight_files import HEAD, LABELS, SIGNAL, X, Y, compute_gradient, load_files

import tbp_verify as tv
from tbp_verify.gradients.engine.tape import Tape
from tbp_verify.io.checkpoints import read_tensors


@pytest.mark.parametrize("prefix", ["", "module.encoder.rnn.", "<b>\x1b[2J\n."])
@pytest.mark.parametrize("suffix", ["", "_l0"])
def test_layer_or_cell_is_found_under_any_prefix(state_dict, prefix, suffix):
    weights = state_dict(3, prefix, suffix) | {"options": np.array({"pickled": True})}
    layers, _, source = load_files(weights)
    assert (layers.cell, source.layer) == ("gru", prefix[:-1])
    np.testing.assert_array_equal(layers.weights["weight_hh_l0"], state_dict(3)["weight_hh_l0"])


def test_options_select_layer_and_nonlinearity(state_dict):
    weights = state_dict(4, "a.") | state_dict(1, "b.")
    assert load_files(weights, "--time-first --layer a")[0].cell == "lstm"
    assert load_files(weights, "--time-first --layer b --nonlinearity relu")[0].cell == "relu-rnn"


@pytest.mark.parametrize(
    "convert", [np.float16, np.float32, np.asfortranarray, lambda a: a.astype(">f8")]
)
def test_dtype_and_memory_layout_do_not_change_gradient(state_dict, convert):
    rounded = {name: value.round() for name, value in state_dict(scale=2).items()}
    converted = {name: convert(value) for name, value in rounded.items()}
    expected = compute_gradient(rounded, data=X.round())
    np.testing.assert_array_equal(compute_gradient(converted, data=convert(X.round())), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, np.int8, np.uint32])
def test_safetensors_dtypes_are_read(dtype):
    weights = np.arange(6, dtype=dtype).reshape(2, 3)
    save_file({"a.weight": weights, "mask": np.ones(2, bool)}, "w.safetensors")
    actual = read_tensors(Path("w.safetensors"))
    np.testing.assert_equal(actual, {"a.weight": weights, "mask": [True, True]})


@pytest.mark.parametrize(
    ("options", "arrays"),
    [
        ("", {}),
        ("", {"signal": SIGNAL}),
        ("", {"targets": Y}),
        ("--loss cross-entropy", {"targets": LABELS}),
    ],
)
def test_axis_order_and_batch_size_do_not_change_gradient(state_dict, options, arrays):
    weights = state_dict(prefix="rnn.") | HEAD
    swapped = {name: array.swapaxes(0, 1) for name, array in ({"data": X} | arrays).items()}
    np.testing.assert_allclose(
        compute_gradient(weights, f"{options} --batch-first --batch-size 1", **swapped),
        compute_gradient(weights, f"{options} --time-first", **arrays),
        atol=1e-12,
    )


@pytest.mark.parametrize(
    ("shape", "options", "steps", "batch"),
    [
        ((7,), "", 7, 1),
        ((7, 1), "", 7, 1),
        ((1, 7, 1), "", 7, 1),
        ((7, 1, 1), "", 7, 1),
        ((2, 7), "--batch-first", 7, 2),
    ],
)
def test_single_feature_shapes(shape, options, steps, batch):
    weights = {"weight_ih": np.ones((3, 1)), "weight_hh": np.ones((3, 1))}
    _, (case,), _ = load_files(weights, options, data=np.ones(shape))
    assert case.inputs.shape == (steps, batch, 1)


@pytest.mark.parametrize("batch_index", [slice(None), 0])
def test_last_step_targets_set_mask(state_dict, batch_index):
    weights, options = state_dict() | HEAD, "--time-first --last --loss cross-entropy"
    _, (case,), _ = load_files(
        weights, options, data=X[:, batch_index], targets=LABELS[-1, batch_index]
    )
    assert case.mask[:, 0].tolist() == [0, 0, 0, 0, 0, 1]
    np.testing.assert_array_equal(case.targets[-1].argmax(-1), LABELS[-1, batch_index])
    np.testing.assert_array_equal(case.params["readout.bias"], HEAD["head.bias"])


def test_cross_entropy_with_one_output_uses_sigmoid(state_dict):
    weight, bias = HEAD["head.weight"][:1], HEAD["head.bias"][:1]
    weights = state_dict() | {"head.weight": weight, "head.bias": bias}
    labels = np.where(np.arange(6)[:, None] == 2, -100, LABELS)
    _, (case,), _ = load_files(
        weights, "--time-first --batch-size 5 --loss cross-entropy", targets=labels
    )
    logits = Tape(case).states["h"][1:] @ weight.T + bias
    signal = (labels >= 0)[..., None] * (expit(logits) - labels[..., None]) @ weight
    expected = compute_gradient(weights, signal=signal)
    actual = np.concatenate([*tv.gradient(case).values()], None)
    np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-12)


def test_partial_last_batch_is_dropped(state_dict):
    _, batches, source = load_files(state_dict(), "--time-first --batch-size 2")
    assert ([case.batch for case in batches], source.left_out) == ([2, 2], 1)
    np.testing.assert_array_equal(batches[1].inputs, X[:, 2:4])


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"b.weight_ih": np.ones((3, 3))}, "'a' and 'b'.*--layer"),
        ({"a.weight_ih_l0_reverse": np.ones((16, 3))}, "bidirectional"),
        ({"a.weight_hh_l0": None, "a.weight_hh_l0_v": np.ones(2)}, "no matrix weight_hh_l0"),
        ({"a.weight_hh_l0_mask": np.ones(2)}, "has an extra weight_hh_l0_mask"),
        ({"a.norm.weight": np.ones(4)}, "normalisation"),
        ({"a.bias_hh_l0": None}, "lacks bias_hh_l0"),
        ({"a.bias_hh_l0": np.ones(1)}, r"shape \(1,\); expected \(16,\)"),
        ({"a.bias_hh_l0": np.full(16, np.nan)}, "NaN"),
        ({"a.bias_hh_l0": np.array(["text"])}, "real numbers"),
        ({"a.bias_hh_l0": np.array([{}])}, "lacks bias_hh_l0"),
        ({"a.weight_ih_l0": np.ones((8, 3))}, "2 rows for each"),
        ({"a.weight_ih_l0": np.ones((4, 3))}, "--nonlinearity"),
    ],
)
def test_invalid_weights_raise(state_dict, changes, pattern):
    weights = {name: w for name, w in (state_dict(prefix="a.") | changes).items() if w is not None}
    with pytest.raises(tv.InputError, match=pattern):
        load_files(weights)


def test_missing_layer_error_lists_tensors():
    with pytest.raises(tv.InputError, match=r"no PyTorch recurrent layer.*'head\.weight'"):
        load_files(HEAD)


@pytest.mark.parametrize(
    ("extra", "options", "arrays", "pattern"),
    [
        ({}, "", {}, r"\(6, 5, 3\).*--batch-first"),
        ({}, "--time-first", {"data": X[..., :2]}, r"\(6, 5, 2\).*\(T, 3\)"),
        ({}, "--time-first --layer b", {}, "--layer 'b'"),
        ({}, "--time-first --batch-size 6", {}, "--batch-size 6.* 5 "),
        ({}, "--time-first --last", {}, "need --targets"),
        ({}, "--time-first", {"signal": SIGNAL.swapaxes(0, 1)}, r"expected \(6, 5, 4\)"),
        ({}, "--time-first", {"signal": SIGNAL, "targets": Y}, "not both"),
        ({}, "--time-first", {"targets": Y}, "needs a linear readout"),
        (HEAD, "--time-first", {"targets": LABELS}, "--loss cross-entropy"),
        (HEAD, "--time-first", {"targets": Y[1:]}, r"expected \(6, 5, 2\)"),
        (HEAD | {"b.weight": np.ones((9, 4))}, "--time-first", {"targets": Y}, "with --readout"),
        (HEAD | {"b.weight": np.ones((9, 2))}, "--time-first", {"targets": Y}, "may feed 'b'"),
        (HEAD | {"head.bias": np.ones(1)}, "--time-first", {"targets": Y}, "head.bias has shape"),
    ],
)
def test_ambiguous_or_invalid_options_raise(state_dict, extra, options, arrays, pattern):
    with pytest.raises(tv.InputError, match=pattern):
        load_files(state_dict(prefix="a.") | extra, options, **arrays)


@pytest.mark.parametrize("name", ["w.npz", "w.safetensors"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-40], lambda b: b[::-1]])
def test_damaged_file_raises(state_dict, name, damage):
    np.savez("w.npz", **state_dict())
    save_file(state_dict(), "w.safetensors")
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    with pytest.raises(tv.InputError, match="not a valid"):
        read_tensors(Path(name))


def test_header_with_huge_shape_raises():
    shape, header = (10**7, 10**7), io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile("w.npz", "w") as archive:
        archive.writestr("weight_ih.npy", header.getvalue())
    text = json.dumps({"weight_ih": {"dtype": "F64", "shape": shape, "data_offsets": [0, 8e14]}})
    Path("w.safetensors").write_bytes(len(text).to_bytes(8, "little") + text.encode())
    for name in ("w.npz", "w.safetensors"):
        with pytest.raises(tv.InputError, match="not a valid"):
            read_tensors(Path(name))


def test_missing_or_unsupported_file_raises():
    Path("w.onnx").touch()
    Path("dir.npz").mkdir()
    for name, pattern in {"w.pt": "No such", "w.onnx": "expected", "dir.npz": "directory"}.items():
        with pytest.raises(tv.InputError, match=pattern):
            read_tensors(Path(name))

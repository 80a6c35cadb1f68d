"""Padded sequences give the gradient of the unpadded ones, or raise an error."""

import numpy as np
import pytest
from weight_files import HEAD, LABELS, SIGNAL, X, Y, compute_gradient, load_files

import tbp_verify as tv

LENGTHS = np.array([6, 2, 4, 5, 3])
PADDING = np.arange(6)[:, None] >= LENGTHS
LOSSES = {
    "every step": ("", "targets", Y),
    "labels": ("--loss cross-entropy", "targets", LABELS),
    "probabilities": ("--loss cross-entropy", "targets", np.eye(2)[LABELS]),
    "last step": ("--last", "targets", Y[0]),
    "last label": ("--last --loss cross-entropy", "targets", LABELS[0]),
    "signal": ("", "signal", SIGNAL),
}


@pytest.fixture
def weights(state_dict):
    return state_dict(prefix="rnn.") | HEAD


def fill_padding(array, value):
    array = array.astype(float)
    array[PADDING] = value
    return array


@pytest.mark.parametrize("value", [0, np.nan])
@pytest.mark.parametrize("loss", LOSSES)
def test_lengths_give_sum_over_unpadded_sequences(weights, loss, value):
    options, name, array = LOSSES[loss]
    is_last = "--last" in options
    expected = sum(
        compute_gradient(
            weights, options, data=X[:n, b], **{name: array[b] if is_last else array[:n, b]}
        )
        for b, n in enumerate(LENGTHS)
    )
    arrays = {
        "data": fill_padding(X, value),
        name: array if is_last else fill_padding(array, value),
    }
    actual = compute_gradient(
        weights, f"{options} --time-first --batch-size 1", lengths=LENGTHS, **arrays
    )
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_ignore_index_and_zero_signal_need_no_lengths(weights):
    for options, name, array, no_loss_value in [(*LOSSES["labels"], -100), (*LOSSES["signal"], 0)]:
        options += " --time-first"
        np.testing.assert_allclose(
            compute_gradient(
                weights,
                options,
                data=fill_padding(X, 0),
                **{name: fill_padding(array, no_loss_value)},
            ),
            compute_gradient(weights, options, lengths=LENGTHS, **{name: array}),
            atol=1e-12,
        )


def test_random_signal_is_zero_on_padding(weights):
    _, (case,), _ = load_files(weights, data=fill_padding(X, 0), lengths=LENGTHS)
    np.testing.assert_array_equal(case.signals["h"].any(axis=-1), ~PADDING)


@pytest.mark.parametrize("value", [0, -1, [0.3, -0.2, 1.1]])
@pytest.mark.parametrize("loss", [*LOSSES, None])
def test_loss_on_apparent_padding_raises(weights, loss, value):
    options, *loss_array = LOSSES.get(loss, ("",))
    arrays = {"data": fill_padding(X, value)} | dict([loss_array] if loss_array else [])
    with pytest.raises(tv.InputError, match=r"padded: in 4 sequences.* up to 4 steps.*--lengths"):
        load_files(weights, f"{options} --time-first", **arrays)
    assert load_files(weights, f"{options} --time-first --unpadded", **arrays)[1][0].mask[-1].all()


def test_padding_is_detected_in_sparse_data(weights):
    spikes = np.random.default_rng(0).random((200, 16, 3)) < 0.1
    assert load_files(weights, data=spikes)[1][0].steps == 200
    spikes[100:, 3] = 0
    with pytest.raises(tv.InputError, match="looks padded"):
        load_files(weights, data=spikes)


def test_data_resembling_padding_or_fill_value_is_accepted(weights):
    shifted = np.concatenate([0 * X[:1], X[:-1]])
    last_row_twice = X.copy()
    last_row_twice[-1, 0] = X[-2, 0]
    for data in (shifted, last_row_twice, replace_value(X, 2000)):
        np.testing.assert_array_equal(load_files(weights, data=data)[1][0].inputs, data)
    _, (case,), _ = load_files(
        weights, "--time-first --last", data=fill_padding(X, 0)[::-1], targets=Y[0]
    )
    assert case.mask[-1].all()


def replace_value(array, value):
    array = array.copy()
    array[3, 1, 0] = value
    return array


@pytest.mark.parametrize(
    ("options", "arrays", "pattern"),
    [
        ("", {"lengths": LENGTHS[1:]}, r"expected \(5,\)"),
        ("", {"lengths": LENGTHS + 1}, "contains 7.* 1 to 6"),
        ("", {"lengths": LENGTHS - 2}, "contains 0"),
        ("", {"lengths": LENGTHS / 6}, "contains 0.33"),
        ("--unpadded", {"lengths": LENGTHS}, "not both"),
        ("", {"data": fill_padding(X, np.nan)}, "nan at step 2 of sequence 1.*--lengths"),
        ("", {"data": fill_padding(X, 0)[::-1], "targets": Y}, "front.*loss"),
        ("", {"data": fill_padding(X, 0)[::-1], "lengths": LENGTHS}, "--lengths.*front"),
        ("", {"data": replace_value(X, -9999)}, "-9999 at step 3 of sequence 1"),
        ("", {"data": replace_value(X, 4e7)}, "4e.07 at step 3 of sequence 1"),
        ("", {"targets": fill_padding(Y, -100)}, "-100 at step 2 of sequence 1"),
        ("", {"signal": replace_value(SIGNAL, np.inf)}, "inf at step 3"),
        ("", {"targets": np.eye(2)[LABELS]}, "all 0 or 1"),
        ("--loss cross-entropy", {"targets": np.full((6, 5), -100)}, "every label"),
        ("--loss cross-entropy", {"targets": fill_padding(LABELS, -1)}, "from 0 to 1"),
    ],
)
def test_invalid_arrays_raise(weights, options, arrays, pattern):
    with pytest.raises(tv.InputError, match=pattern):
        load_files(weights, f"--time-first {options}", **arrays)

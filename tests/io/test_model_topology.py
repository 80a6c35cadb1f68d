"""Each tensor in a file is used, is ruled out by its shape, or causes an error."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from weight_files import HEAD, RNG, SIGNAL, Y, compute_gradient, load_files

import tbp_verify as tv
from tbp_verify.io.checkpoints import read_tensors


def make_tensors(**shapes):
    return {name.replace("__", "."): RNG.normal(size=shape) for name, shape in shapes.items()}


@pytest.fixture
def layer(state_dict):
    return state_dict(prefix="rnn.")


@pytest.mark.parametrize(
    "extra",
    [
        make_tensors(x__weight=4, x__bias=4),  # a norm
        make_tensors(x__running_mean=4, x__running_var=4),
        make_tensors(x__weight=1),  # a PReLU
        make_tensors(x=()),  # a temperature
        make_tensors(x=(1, 1, 4)),
        make_tensors(x__weight=2),  # a norm after the readout
        make_tensors(x__weight=(4, 4)),
        make_tensors(x__weight=(4, 4, 3)),
        make_tensors(x__weight=(4, 8)),
        make_tensors(x__weight=(1, 4)),  # scores for attention
        make_tensors(x__in_proj_weight=(12, 4)),
        make_tensors(x__kernel=(4, 9)),
        make_tensors(x__up__weight=(9, 4), x__down__weight=(4, 9)),
        make_tensors(x__up__weight=(18, 4), x__down__weight=(4, 9)),
        make_tensors(x__weight_ih=(12, 4), x__weight_hh=(12, 4)),
        {"x.weight": np.ones((4, 4), np.int8)},
    ],
)
def test_possible_intermediate_module_requires_ignore(layer, extra):
    options = "--time-first --layer rnn --readout head"
    with pytest.raises(tv.InputError, match=r"'x.* between 'rnn' and the loss.*--ignore"):
        load_files(layer | HEAD | extra, options, targets=Y)
    np.testing.assert_array_equal(
        compute_gradient(layer | HEAD | extra, f"{options} --ignore x", targets=Y),
        compute_gradient(layer | HEAD, targets=Y),
    )


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        (make_tensors(embedding__weight=(9, 3), norm__weight=3, norm__bias=3), ""),
        (make_tensors(convolution__weight=(3, 7, 5), convolution__bias=3), ""),
        (make_tensors(best_loss=(), optimizer__state__0__exp_avg=(16, 4)), ""),
        ({"epoch": 3, "name": "run", "rng": np.ones(4, np.uint8)}, ""),
        (make_tensors(other_head__weight=(9, 4), other_head__bias=9), "--readout head"),
        (make_tensors(lower__weight_ih=(9, 7), lower__weight_hh=(9, 3)), "--layer rnn"),
    ],
)
def test_unrelated_module_does_not_change_gradient(layer, extra, options):
    np.testing.assert_array_equal(
        compute_gradient(layer | HEAD | extra, f"--time-first {options}", targets=Y),
        compute_gradient(layer | HEAD, targets=Y),
    )


@pytest.mark.parametrize(
    "upper",
    [
        make_tensors(x__weight_ih_l0=(5, 4), x__weight_hh_l0=(5, 5)),
        make_tensors(x__weight_ih=(5, 7), x__weight_hh=(5, 5), bridge__weight=(7, 4)),
    ],
)
def test_signal_with_downstream_recurrent_layer_raises(layer, upper):
    with pytest.raises(tv.InputError, match=r"'x' could be another recurrent layer.*unroll"):
        load_files(layer | upper, "--time-first --layer rnn", signal=SIGNAL)


SQUARE = make_tensors(rnn__weight_ih=(9, 3), rnn__weight_hh=(9, 3))
TIED = make_tensors(embed__weight=(2, 3), head__bias=2)


def test_possible_embedding_requires_readout_option():
    weights = SQUARE | make_tensors(matrix__weight=(2, 3))
    with pytest.raises(tv.InputError, match="'matrix' may be an embedding"):
        load_files(weights, targets=Y)
    assert load_files(weights, "--time-first --readout matrix", targets=Y)[2].readout == "matrix"


@pytest.mark.parametrize("options", ["", "--readout embed"])
def test_tied_readout_keeps_bias(options):
    with pytest.raises(tv.InputError, match=r"--map embed\.weight=head\.weight"):
        load_files(SQUARE | TIED, f"--time-first {options}", targets=Y)
    for weights, mapping in [
        (TIED, "--map embed.weight=head.weight"),
        (TIED | {"head.weight": TIED["embed.weight"]}, ""),
    ]:
        _, (case,), _ = load_files(SQUARE | weights, f"--time-first {mapping}", targets=Y)
        np.testing.assert_array_equal(case.params["readout.bias"], TIED["head.bias"])


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"rnn.weight_hh_l0": np.ones((16, 4), np.int8)}, "weight_hh_l0 has dtype int8"),
        ({"head.weight": np.ones((2, 4), np.uint8)}, "head.weight has dtype uint8"),
        (make_tensors(head__weight_scale=()), "quantised"),
        (make_tensors(rnn__weight_hh_l0_scale=()), "extra weight_hh_l0_scale"),
        (make_tensors(rnn__weight_hh_l0__scale=()), "quantised"),
        (make_tensors(rnn__scale=()), "'rnn.scale'"),
        (make_tensors(rnn__peephole=(3, 4)), "'rnn.peephole'"),
        ({"head.bias": np.ones(2, ml_dtypes.bfloat16)}, "convert it to float32"),
    ],
)
def test_quantized_or_nonstandard_weights_raise(layer, changes, pattern):
    with pytest.raises(tv.InputError, match=pattern):
        load_files(layer | HEAD | changes, targets=Y)


@pytest.mark.parametrize(
    "mapping",
    [
        "--map W=weight_ih --map U=weight_hh --map out.kernel=out.weight",
        "--map weight_ih=W,weight_hh=U,out.weight=out.kernel",
        "--map cell.W_l0=rnn.weight_ih_l0,rnn.weight_hh_l0=cell.U_l0,kernel=weight",
    ],
)
def test_map_renames_tensors(layer, mapping):
    custom_names = {"cell.W_l0": layer["rnn.weight_ih_l0"], "cell.U_l0": layer["rnn.weight_hh_l0"]}
    custom_names["out.kernel"] = HEAD["head.weight"]
    with pytest.raises(tv.InputError, match=r"'cell\.W_l0' \(16, 3\).*'out\.kernel'.*--map"):
        load_files(custom_names)
    torch_names = {name: value for name, value in (layer | HEAD).items() if "weight" in name}
    np.testing.assert_array_equal(
        compute_gradient(custom_names, f"--time-first {mapping}", targets=Y),
        compute_gradient(torch_names, targets=Y),
    )


def test_map_joins_two_cells_into_stack():
    upper = make_tensors(upper__weight_ih=(9, 3), upper__weight_hh=(9, 3))
    mapping = "upper.weight_ih=rnn.weight_ih_l1,upper.weight_hh=rnn.weight_hh_l1"
    assert load_files(SQUARE | upper, f"--time-first --map {mapping}")[0].layer_count == 2


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ("--map rnn", "OLD=NEW"),
        ("--map a=b", "a=b matches none"),
        ("--map rnn.bias_ih_l0=rnn.bias_hh_l0", "same name"),
        ("--ignore rn", "'rn' matches none"),
    ],
)
def test_invalid_map_or_ignore_raises(layer, options, pattern):
    with pytest.raises(tv.InputError, match=pattern):
        load_files(layer, f"--time-first {options}")


def write_shards(weights, name, index):
    files = {key: name.format(1 + n % 2) for n, key in enumerate(weights)}
    for file in set(files.values()):
        save_file({key: weights[key] for key in weights if files[key] == file}, file)
    if index:
        Path("m.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("name", "index", "path"),
    [
        ("m-0000{}-of-00002.safetensors", True, "m-00002-of-00002.safetensors"),
        ("m-0000{}-of-00002.safetensors", False, "m-00002-of-00002.safetensors"),
        ("part{}.safetensors", True, "part2.safetensors"),
        ("part{}.safetensors", True, "m.safetensors.index.json"),
    ],
)
def test_any_shard_loads_whole_model(layer, name, index, path):
    write_shards(layer, name, index)
    np.testing.assert_equal(read_tensors(Path(path)), layer)
    Path(name.format(1)).unlink()
    with pytest.raises(tv.InputError, match=f"sharded model; put '{name.format(1)}'"):
        read_tensors(Path(path))


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ({"absent": "part1.safetensors"}, "'absent'.*no shard"),
        ({"a": "../part1.safetensors"}, "valid shard index"),
        ([], "valid shard index"),
    ],
)
def test_invalid_shard_index_raises(layer, files, pattern):
    write_shards(layer, "part{}.safetensors", index=False)
    Path("m.index.json").write_text(json.dumps({"weight_map": files}))
    with pytest.raises(tv.InputError, match=pattern):
        read_tensors(Path("m.index.json"))

"""`read_tensors` on files that PyTorch wrote."""

import argparse
import collections
import datetime
import enum
import functools
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import assert_input_error_exit, run_command
from safetensors.torch import save_file
from torch import nn

from tbp_verify import InputError
from tbp_verify.io.checkpoints import read_tensors


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
)
@pytest.mark.parametrize(("name", "save"), [("w.pt", torch.save), ("w.safetensors", save_file)])
def test_low_precision_dtypes_are_read_exactly(tmp_path, dtype, name, save):
    weights = nn.GRUCell(3, 4).to(dtype).state_dict()
    save(weights, tmp_path / name)
    actual = {key: value.tolist() for key, value in read_tensors(tmp_path / name).items()}
    assert actual == {key: value.tolist() for key, value in weights.items()}


class UserSettings:
    """A user-defined class, which the reader must never instantiate."""

    def __reduce__(self):
        return UserSettings, ("an argument that it does not take",)


class Mode(enum.Enum):
    FAST = 1


@pytest.mark.parametrize(
    "extra",
    [
        [np.float64(0.3), np.int64(2), np.bool_(True), np.arange(3.0), np.random.default_rng(0)],
        argparse.Namespace(
            output_directory=Path("runs"), device=torch.device("cpu"), weights=torch.ones(2)
        ),
        collections.defaultdict(list, losses=[np.float32(1)]),
        [datetime.datetime(2020, 1, 1), Mode.FAST, range(3), nn.CrossEntropyLoss()],
        UserSettings(),
        frozendict(lr=0.1),
        collections.deque([0.5, 0.4], maxlen=100),
        [
            {1, 2},
            frozenset("a"),
            b"bytes",
            bytearray(2),
            1j,
            10**1000,
            re.compile("a"),
            UserSettings,
        ],
        [functools.partial(max, 1), os.getcwd, np.tanh, torch.relu, collections.Counter("ab")],
        [torch.optim.Adam(nn.Linear(2, 2).parameters()), torch.Generator(), torch.float16],
    ],
)
@pytest.mark.parametrize("protocol", [2, 5])
def test_checkpoint_metadata_is_skipped(tmp_path, extra, protocol):
    weights = nn.GRU(2, 3).state_dict(prefix="model.")
    torch.save(weights | {"extra": extra}, tmp_path / "w.ckpt", pickle_protocol=protocol)
    np.testing.assert_equal(
        read_tensors(tmp_path / "w.ckpt"), {name: w.numpy() for name, w in weights.items()}
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_views_and_containers_match_pytorch(tmp_path, is_zip):
    base = torch.randn(4, 6)
    base.note = "an attribute"
    tensors = {
        "base": base,
        "view": base[1:, ::2].T,
        "scalar": base[2, 3],
        "empty": base[:0],
        "parameter": nn.Parameter(base.double()),
        "mask": base > 0,
        "negated": torch.complex(base, base).conj().imag,
    }
    checkpoint = frozendict(model=collections.defaultdict(list, tensors))
    torch.save(checkpoint, tmp_path / "w.pt", _use_new_zipfile_serialization=is_zip)
    actual = {name: array.tolist() for name, array in read_tensors(tmp_path / "w.pt").items()}
    assert actual == {f"model.{name}": tensor.tolist() for name, tensor in tensors.items()}


def test_module_is_skipped_if_state_dict_has_its_weights(tmp_path):
    module = nn.Linear(2, 3)
    torch.save(module.state_dict() | {"settings": {"module": module}}, tmp_path / "w.pt")
    assert list(read_tensors(tmp_path / "w.pt")) == ["weight", "bias"]


def test_checkpoint_without_checksums_is_read(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save({"w": torch.ones(2)}, tmp_path / "w.pt")
    np.testing.assert_equal(read_tensors(tmp_path / "w.pt"), {"w": [1, 1]})


def test_legacy_format_is_read(tmp_path):
    checkpoint = {"w": torch.ones(2), "args": argparse.Namespace(out=Path("a"), best=np.float64(1))}
    torch.save(checkpoint, tmp_path / "w.pt", _use_new_zipfile_serialization=False)
    np.testing.assert_equal(read_tensors(tmp_path / "w.pt"), {"w": [1, 1]})


@pytest.mark.filterwarnings("ignore:.*quantiz", "ignore:Sparse")
def test_quantized_and_sparse_tensors_are_read_as_dense(tmp_path):
    values = torch.tensor([[0.5, 0], [-1, 2]])
    quantized = torch.quantize_per_tensor(values, 0.25, 3, torch.qint8)
    scales, zero_points = torch.tensor([0.5, 0.25]), torch.tensor([1, 3])
    by_channel = torch.quantize_per_channel(values, scales, zero_points, 1, torch.qint8)
    sparse = {"c": values.to_sparse(), "d": values.to_sparse_csr(), "e": values.to_sparse_csc()}
    torch.save({"a": quantized, "b": by_channel, **sparse}, tmp_path / "w.pt")
    np.testing.assert_equal(read_tensors(tmp_path / "w.pt"), dict.fromkeys("abcde", values.numpy()))


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_never_run(tmp_path):
    torch.save({"weight_ih": FileCreator(tmp_path / "touched")}, tmp_path / "w.pt")
    assert_input_error_exit(
        run_command("measure", "w.pt", "--data", "x.npy", cwd=tmp_path), "state_dict()"
    )
    torch.save({"w": torch.ones(2), "extra": FileCreator(tmp_path / "touched")}, tmp_path / "w.pt")
    assert list(read_tensors(tmp_path / "w.pt")) == ["w"]
    assert [path.name for path in tmp_path.iterdir()] == ["w.pt"]


@pytest.mark.parametrize(
    ("checkpoint", "byte_count", "cause"),
    [
        (nn.GRU(2, 3), None, "pickled objects"),
        ({"head": nn.ModuleDict({"a": nn.Linear(2, 3)})}, None, "whole model"),
        (nn.GRU(2, 3).state_dict(), 900, "cut off"),
        (nn.GRU(2, 3).state_dict(), 0, "empty"),
        ({"weight_ih": torch.zeros(1).expand(10**6, 10**6)}, None, "GB of memory"),
    ],
)
def test_invalid_checkpoint_raises(tmp_path, checkpoint, byte_count, cause):
    path = tmp_path / "w.pt"
    torch.save(checkpoint, path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=cause):
        read_tensors(path)

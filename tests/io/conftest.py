import numpy as np
import pytest


@pytest.fixture
def state_dict():
    """Return a factory of random weights with PyTorch's names, for 3 inputs and 4 units."""

    def make_state_dict(gates=4, prefix="", suffix="_l0", scale=0.5):
        rng, rows = np.random.default_rng(0), 4 * gates
        shapes = {"weight_ih": (rows, 3), "weight_hh": (rows, 4), "bias_ih": rows, "bias_hh": rows}
        return {f"{prefix}{n}{suffix}": rng.normal(0, scale, s) for n, s in shapes.items()}

    return make_state_dict


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

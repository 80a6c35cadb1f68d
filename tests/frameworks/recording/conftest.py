import pytest
import torch


@pytest.fixture(autouse=True)
def _use_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)

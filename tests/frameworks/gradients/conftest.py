import pytest
import torch


@pytest.fixture
def torch_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def words():
    return torch.randint(11, (2, 10, 3)).unbind()


@pytest.fixture
def xs():
    return torch.randn(10, 2, 3)

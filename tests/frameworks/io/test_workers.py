import os

import jax
import torch

from tbp_verify.io.workers import start_workers


def test_workers_inherit_default_dtypes():
    def get_dtypes(_):
        return str(torch.ones(1).dtype), str(jax.numpy.ones(1).dtype), os.getpid()

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with jax.enable_x64(True), start_workers(2) as mapper:
            ((*dtypes, pid),) = mapper(get_dtypes, [0], "")
    finally:
        torch.set_default_dtype(before)
    assert dtypes == ["torch.float64", "float64"]
    assert pid != os.getpid()

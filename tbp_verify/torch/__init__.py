"""Measure the truncation error of one recurrent layer inside your own PyTorch model.

Example:
    with watch(model.lstm) as seen:
        loss_fn(model(x), y).backward()
    print(measure(seen, chunk=32))
"""

from tbp_verify.measurement.api import Measurement, measure
from tbp_verify.torch.recording import Seen, watch

__all__ = ["Measurement", "Seen", "measure", "watch"]

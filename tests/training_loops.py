"""Training loops for `record_training`, and their errors by plain autograd.

`forward(model, state, index, cut)` returns `(state, loss)`, and stops the state's gradient only if
`cut` is true.
"""

import copy

import pytest
import torch

import tbp_verify as tv

ITERATION_COUNT = 4


def make_adam_update(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

    def apply_update(loss, index):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return apply_update


def train_model(model, forward, make_update=make_adam_update, count=ITERATION_COUNT, copies=None):
    """Append the weights of each iteration to `copies`, if that is given."""
    torch.manual_seed(1)
    apply_update, state = make_update(model), None
    for index in range(count):
        if copies is not None:
            copies.append(copy.deepcopy(model))
        state, loss = forward(model, state, index, True)
        apply_update(loss, index)


def compute_gradient(copies, forward, is_cut, start=0):
    """Sum the gradients with respect to each iteration's own copy of the weights."""
    torch.manual_seed(1)
    state, losses = None, []
    for index, model in enumerate(copies):
        state, loss = forward(model, state, index, index <= start > 0 or is_cut(index))
        losses.append(loss)
    total = 0
    for model in copies[start:]:
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        blocks = torch.autograd.grad(
            sum(losses[start:]), parameters, retain_graph=True, materialize_grads=True
        )
        total = total + torch.cat([block.to_dense().flatten() for block in blocks])
    return total


def compute_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def compute_truncation_error(copies, forward, start=0):
    truncated = compute_gradient(copies, forward, lambda index: True, start)
    return compute_error(truncated, compute_gradient(copies, forward, lambda index: False, start))


def assert_recording_matches(model, forward, make_update=make_adam_update, tolerance=1e-9):
    """Assert the error, and that recording leaves the training unchanged. Return the result."""
    unrecorded, copies = copy.deepcopy(model), []
    train_model(unrecorded, forward, make_update, copies=copies)
    expected = compute_truncation_error(copies, forward)
    assert expected > 1e-3
    with tv.record_training() as recording:
        train_model(model, forward, make_update)
    assert recording.result.error == pytest.approx(expected, rel=tolerance)
    torch.testing.assert_close(model.state_dict(), unrecorded.state_dict())
    return recording.result


def get_cut_sources(result, is_truncation):
    """Return the source lines of each cut of one kind."""
    cuts = [cut for cut in result.cuts if cut.is_truncation == is_truncation]
    return [[location.source for location in cut.locations] for cut in cuts]

"""Functions of a layer's output `h`, shaped (step, sequence, unit), for the tests of `watch`."""

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

UNIT_COUNT = 8


def make_linear(input_count=UNIT_COUNT, output_count=UNIT_COUNT):
    return nn.Linear(input_count, output_count)


def run_loop(update, inputs):
    state, states = torch.zeros(()), []
    for x in inputs:
        states.append(state := update(x, state))
    return torch.stack(states)


def run_elman_loop(h, requires_grad=True):
    linear = make_linear(2 * UNIT_COUNT).requires_grad_(requires_grad)
    return run_loop(lambda x, s: linear(torch.cat([x, s.expand_as(x)], -1)).tanh(), h)


def run_cell_loop(h):
    cell = nn.GRUCell(UNIT_COUNT, UNIT_COUNT)
    return run_loop(lambda x, s: cell(x, s.expand_as(x)), h)


def run_gated_loop(h):
    candidate, keep = make_linear(output_count=2 * UNIT_COUNT)(h).sigmoid().chunk(2, -1)
    return run_loop(lambda t, s: keep[t] * s + candidate[t], range(len(h)))


def run_in_place_loop(h):
    states = torch.zeros_like(h)
    for t in range(1, len(h)):
        states[t] = 0.9 * states[t - 1].clone() + h[t]
    return states


def run_decoder_loop(h):
    linear, state = make_linear(), h[-1]
    for _ in h:
        state = linear(state).tanh()
    return state


def run_doubling_scan(shift, h):
    for k in (2**n for n in range((len(h) - 1).bit_length())):
        h = h + 0.9**k * shift(h, k)
    return h


def run_pairwise_scan(h):
    if len(h) < 2:
        return h
    odd = run_pairwise_scan(0.9 * h[:-1:2] + h[1::2])
    scanned = h.clone()
    scanned[1::2], scanned[2::2] = odd, h[2::2] + 0.9 * odd[: len(h[2::2])]
    return scanned


def shift_by_padding(h, k):
    return functional.pad(h[:-k], (0, 0, 0, 0, k, 0))


def get_steps(h):
    return torch.arange(len(h))[:, None, None]


def convolve_by_fft(h):
    signal, kernel = (torch.fft.rfft(x, 2 * len(h), dim=0) for x in (h, 0.9 ** get_steps(h)))
    return torch.fft.irfft(signal * kernel, dim=0)[: len(h)]


def convolve_causally(h):
    padded = functional.pad(h.permute(1, 2, 0), (2, 0))
    return nn.Conv1d(UNIT_COUNT, UNIT_COUNT, 3)(padded).permute(2, 0, 1)


def attend_linearly(h):
    h = h.transpose(0, 1)
    return (h @ h.mT).tril() @ h


def attend_causally(h):
    h, bias = h.transpose(0, 1), torch.full((len(h), len(h)), -torch.inf).triu(1)
    return functional.dropout((h @ h.mT + bias).softmax(-1), 0.1) @ h


def attend_fused(h, memory):
    query, key = (x.transpose(0, 1)[:, None] for x in (h, memory))
    return functional.scaled_dot_product_attention(query, key, key)


def add_step(h, source, target):
    result = h.clone()
    result[target] += h[source]
    return result


def apply_matrix(h, matrix, decorate=lambda backward: backward):
    """Multiply over time in NumPy, in a custom function with a silently zero double backward."""

    def multiply_in_numpy(matrix, x):
        return torch.from_numpy((x.detach().numpy().T @ matrix.numpy().T).T.copy())

    class Product(torch.autograd.Function):
        forward = staticmethod(lambda _, x: multiply_in_numpy(matrix, x))
        backward = staticmethod(decorate(lambda _, gradient: multiply_in_numpy(matrix.T, gradient)))

    return Product.apply(h)


def make_triangle(h):
    return torch.ones(len(h), len(h)).tril()


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scale, first, second):
        ctx.save_for_backward(first, second)
        ctx.scale = scale
        return scale * first * second

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        first, second = ctx.saved_tensors
        return None, ctx.scale * gradient * second, ctx.scale * gradient * first


def sum_step_losses(h):
    head, total = nn.Sequential(make_linear(), nn.LayerNorm(UNIT_COUNT), make_linear()), 0
    for x in h:
        total += head(x).square().mean() + x.abs().mean()
        total = total - x.sum()
    return total / len(h)


def collect_steps(h):
    head, filled, joined = make_linear(), torch.zeros_like(h), h[:0]
    for t in range(len(h)):
        filled[t] += head(h[t])
        joined = torch.cat([joined, head(h[t : t + 1])])
    return filled * joined


def make_mask(h):
    return get_steps(h) < torch.tensor([[len(h)], [3]])


def sample_labels(h):
    return torch.randint(UNIT_COUNT, h.shape[:2])


COUPLED = {
    "lstm": lambda h: nn.LSTM(UNIT_COUNT, 4)(h)[0],
    "fused lstm": lambda h: nn.LSTM(UNIT_COUNT, 4).float()(h.float())[0].double(),
    "gru after a norm": lambda h: nn.GRU(UNIT_COUNT, 4)(nn.LayerNorm(UNIT_COUNT)(h))[0],
    "final state of a frozen rnn": lambda h: nn.RNN(UNIT_COUNT, 4).requires_grad_(False)(h)[1],
    "packed": lambda h: nn.GRU(UNIT_COUNT, 4)(pack_padded_sequence(h[:, :2], [len(h), 2]))[0].data,
    "lstm.forward": lambda h: nn.LSTM(UNIT_COUNT, 4).forward(h)[0],
    "reentrant checkpoint": lambda h: checkpoint(nn.GRU(UNIT_COUNT, 4), h, use_reentrant=True)[0],
    "checkpoint": lambda h: checkpoint(convolve_causally, h, use_reentrant=False),
    "cell loop": run_cell_loop,
    "elman loop": run_elman_loop,
    "frozen elman loop": lambda h: run_elman_loop(h, requires_grad=False),
    "moving average": lambda h: run_loop(lambda x, s: 0.9 * s + x, h),
    "lerp loop": lambda h: run_loop(lambda x, s: s.lerp(x, 0.1), h),
    "residual loop": lambda h: run_loop(lambda x, s: s + (x - s).tanh(), h),
    "maximum loop": lambda h: run_loop(torch.maximum, h),
    "gated loop": run_gated_loop,
    "in-place loop": run_in_place_loop,
    "cumsum": lambda h: h.cumsum(0),
    "weighted cumsum": lambda h: 0.9 ** get_steps(h) * (h / 0.9 ** get_steps(h)).cumsum(0),
    "logcumsumexp": lambda h: h.logcumsumexp(0),
    "cumprod": lambda h: h.sigmoid().permute(1, 2, 0).cumprod(-1),
    "cummax": lambda h: h.cummax(0).values,
    "sort": lambda h: h.sort(0).values,
    "max pooling": lambda h: functional.max_pool1d(h.permute(1, 2, 0), 2),
    "scan by padding": lambda h: run_doubling_scan(shift_by_padding, h),
    "scan by roll": lambda h: run_doubling_scan(lambda x, k: x.roll(k, 0) * (get_steps(x) >= k), h),
    "pairwise scan": run_pairwise_scan,
    "fft convolution": convolve_by_fft,
    "spectrum": lambda h: torch.fft.rfft(h, dim=0).abs(),
    "causal convolution": convolve_causally,
    "unfold": lambda h: h.unfold(0, 2, 1).sum(-1),
    "delay": lambda h: shift_by_padding(h, 1),
    "difference": lambda h: h[1:] - h[:-1],
    "difference in a loop": lambda h: torch.stack([h[t] - h[t - 1] for t in range(1, len(h))]),
    "one pair of steps": lambda h: add_step(h, 3, 4),
    "long range": lambda h: add_step(h, 0, -1),
    "weak coupling": lambda h: h + 1e-9 * shift_by_padding(h, 1),
    "centering": lambda h: h - h.mean(0),
    "pooling": lambda h: make_linear(2 * UNIT_COUNT)(torch.cat([h.mean(0), h[-1]], -1)),
    "batch norm": lambda h: nn.BatchNorm1d(UNIT_COUNT)(h.flatten(0, 1)),
    "dense matrix": lambda h: make_linear(len(h), len(h))(h.permute(1, 2, 0)),
    "triangular matrix": lambda h: torch.einsum("ts,sbu->tbu", make_triangle(h), h),
    "linear attention": attend_linearly,
    "causal attention": attend_causally,
    "fused attention": lambda h: attend_fused(h, h),
    "transformer": lambda h: nn.TransformerDecoderLayer(UNIT_COUNT, 2, 8, dropout=0)(h, h),
    "numpy": lambda h: apply_matrix(h, make_triangle(h)),
    "numpy, one pair of steps": lambda h: apply_matrix(h, add_step(torch.eye(len(h)), 0, -1)),
    "once_differentiable": lambda h: apply_matrix(h, make_triangle(h), once_differentiable),
    "custom function of two steps": lambda h: Multiply.apply(2, h[1:], h[:-1]),
}

COUPLED_LOSSES = {
    "mean of a cumsum": lambda h: h.cumsum(0).mean(),
    "root mean square": lambda h: h.square().mean().sqrt(),
    "square of summed losses": lambda h: sum_step_losses(h).square(),
    "norm": lambda h: h.norm(),
    "variance": lambda h: h.var(),
    "logsumexp": lambda h: h.logsumexp(0).sum(),
    "max": lambda h: h.max(0).values.sum(),
    "amax": lambda h: h.amax(0).sum(),
    "l1 of a mean": lambda h: h.mean(0).abs().sum(),
    "active hinge of a mean": lambda h: (5 - h.mean()).clamp(min=0),
    "relu of a mean": lambda h: (5 - h.mean(0)).relu().sum(),
    "smoothness": lambda h: functional.mse_loss(h[1:], h[:-1]),
    "checkpointed variance": lambda h: checkpoint(torch.var, h.tanh(), use_reentrant=False),
    "policy gradient": lambda h: (h.log_softmax(-1)[..., 0].cumsum(0) * torch.randn(2)).sum(),
    "ctc": lambda h: functional.ctc_loss(
        h.log_softmax(-1), torch.ones(2, 1).long(), [9, 9], [1, 1]
    ),
}

PER_STEP = {
    "deep head": lambda h: nn.Sequential(*(make_linear() for _ in range(10)))(h),
    "mlp": lambda h: nn.Sequential(
        make_linear(), nn.ReLU(inplace=True), nn.Dropout(), nn.LayerNorm(UNIT_COUNT), make_linear()
    )(h),
    "batch norm in eval mode": lambda h: nn.BatchNorm1d(UNIT_COUNT).eval()(h.flatten(0, 1)),
    "pointwise convolution": lambda h: nn.Conv1d(UNIT_COUNT, 2, 1)(h.permute(1, 2, 0)),
    "maxout": lambda h: functional.max_pool1d(h, 2).max(-1).values + h.amax(-1),
    "top k": lambda h: h.topk(2).values,
    "cumprod over units": lambda h: h.sigmoid().cumprod(-1),
    "fft over units": lambda h: torch.fft.irfft(h, 64),
    "after a burn-in": lambda h: h[2:-1].flatten(0, 1),
    "last step": lambda h: make_linear()(h[-1]),
    "last valid step": lambda h: make_linear()(h[[-1, 2], [0, 1]]),
    "last step by mask": lambda h: (h * (get_steps(h) == torch.tensor([[4], [2]]))).sum(0),
    "decoder of the last step": lambda h: nn.GRU(1, UNIT_COUNT)(torch.ones(3, 2, 1), h[-1:])[0],
    "decoder loop": run_decoder_loop,
    "attention to a memory": lambda h: attend_fused(h, torch.randn(7, 2, UNIT_COUNT)),
    "collected steps": collect_steps,
    "checkpoint": lambda h: checkpoint(lambda x: make_linear()(x).relu(), h, use_reentrant=False),
    "numpy": lambda h: apply_matrix(h.relu(), 2 * torch.eye(len(h))),
    "custom function with weights": lambda h: Multiply.apply(2, make_linear().bias, h),
    "custom function of two tensors": lambda h: Multiply.apply(2, h, h.sigmoid()),
    "custom function, time last": lambda h: Multiply.apply(2, *[h.permute(1, 2, 0)] * 2),
    "parallel layer": lambda h: h * nn.GRU(1, UNIT_COUNT)(torch.ones(*h.shape[:2], 1))[0],
    "unused layer": lambda h: (nn.GRU(UNIT_COUNT, 2)(h), h)[1],
}

PER_STEP_LOSSES = {
    "cross entropy": lambda h: functional.cross_entropy(
        h.permute(1, 2, 0), sample_labels(h).T, ignore_index=0, label_smoothing=0.1
    ),
    "weighted cross entropy": lambda h: functional.cross_entropy(
        h.flatten(0, 1), sample_labels(h).flatten(), torch.rand(UNIT_COUNT), ignore_index=0
    ),
    "binary cross entropy": lambda h: functional.binary_cross_entropy(h.sigmoid(), h.detach() ** 2),
    "logits": lambda h: functional.binary_cross_entropy_with_logits(h, torch.rand_like(h)),
    "huber": lambda h: functional.huber_loss(h, torch.randn_like(h)),
    "multi margin": lambda h: functional.multi_margin_loss(h[:, 0], sample_labels(h)[:, 0]),
    "hinge": lambda h: (0.1 - h).relu().sum(0).mean(),
    "mask": lambda h: (h.square() * make_mask(h)).sum() / make_mask(h).sum(),
    "boolean index": lambda h: h[make_mask(h)[..., 0]].square().mean(),
    "mean per sequence": lambda h: ((h.sin() * make_mask(h)).sum(0) / make_mask(h).sum(0)).mean(),
    "policy gradient": lambda h: (
        torch.distributions.Categorical(logits=h).log_prob(sample_labels(h))
        * torch.randn(len(h), 2)
    ).sum(),
    "regularizer": lambda h: h.sin().mean() + 0.1 * h.square().sum() + h[-1].norm(),
    "summed in a loop": sum_step_losses,
    "summed per sequence": lambda h: sum(x.square().sum(-1) for x in h).mean(),
    "stacked": lambda h: torch.stack([x.square().mean() for x in h]).mean(),
    "stacked chunks": lambda h: torch.stack([x.square().mean() for x in h.split(4)]).mean(),
    "checkpoint": lambda h: checkpoint(functional.mse_loss, h, h.detach() * 2, use_reentrant=False),
}

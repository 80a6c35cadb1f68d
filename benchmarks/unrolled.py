"""The cost of analyzing a user-defined step. Each row runs in a separate process."""

import resource
import subprocess
import sys
import time

import torch
from torch import nn

import tbp_verify as tv


class LayerNormLSTM(nn.Module):
    def __init__(self, inputs, units, dropout):
        super().__init__()
        self.from_x, self.from_h = nn.Linear(inputs, 4 * units), nn.Linear(units, 4 * units)
        self.norm_x, self.norm_h = nn.LayerNorm(4 * units), nn.LayerNorm(4 * units)
        self.norm_c, self.drop = nn.LayerNorm(units), nn.Dropout(dropout)
        self.head = nn.Linear(units, inputs)

    def forward(self, state, x, y):
        h, c = state
        i, f, g, o = (self.norm_x(self.from_x(x)) + self.norm_h(self.from_h(h))).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * self.drop(g.tanh())
        h = o.sigmoid() * self.norm_c(c).tanh()
        return (h, c), (self.head(h) - y).square().mean()


def benchmark_horizon(dropout, units=64, steps=200, batch=8):
    """Time `unroll` and 32 windows relative to one BPTT pass. Dropout prevents time batching."""
    torch.set_num_threads(1)
    model, data = LayerNormLSTM(16, units, dropout), torch.randn(2, steps, batch, 16).unbind()
    start = torch.zeros(2, batch, units).unbind()

    def run_plain_pass():
        state, total = start, 0
        for x, y in zip(*data, strict=True):
            state, loss = model(state, x, y)
            total = total + loss
        total.backward()

    def run_horizon():
        tv.horizon(tv.unroll(LayerNormLSTM.__call__, model, start, data), 32)

    times = {run_plain_pass: [], run_horizon: []}
    for function in [run_plain_pass, run_plain_pass, run_plain_pass, run_horizon] * 5:
        start_time = time.perf_counter()
        function()
        times[function].append(time.perf_counter() - start_time)
    return f"{min(times[run_horizon]) / min(times[run_plain_pass]):.1f} plain passes"


class WordModel(nn.Module):
    def __init__(self, vocabulary_size=10_000, units=200):
        super().__init__()
        self.embed = nn.Embedding(vocabulary_size, units)
        self.lstm = nn.LSTM(units, units, 2, dropout=0.2)
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(units, vocabulary_size)
        nn.init.uniform_(self.embed.weight, -0.1, 0.1)
        self.head.weight = self.embed.weight

    def forward(self, hidden, x, y):
        out, hidden = self.lstm(self.drop(self.embed(x))[None], hidden)
        return hidden, nn.functional.cross_entropy(self.head(self.drop(out[0])), y)


def benchmark_word_model(batches, longest=64):
    model, start_time = WordModel(), time.perf_counter()
    texts = torch.randint(10_000, (batches, 281, 20))
    cases = [tv.unroll(WordModel.__call__, model, None, (text[:-1], text[1:])) for text in texts]
    tv.measure(*cases, chunk=35, longest=longest)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB
    return f"{time.perf_counter() - start_time:.0f} s, {peak:.2f} GB"


ROWS = {
    "32 windows of a LayerNorm LSTM (H 64, T 200, B 8)": lambda: benchmark_horizon(0),
    "the same with dropout, which cannot be batched over time": lambda: benchmark_horizon(0.1),
    "32 windows at H 16, T 500, B 2": lambda: benchmark_horizon(0, 16, 500, 2),
    "32 windows at H 256, T 100, B 32": lambda: benchmark_horizon(0, 256, 100, 32),
    "`measure` of a word model (2 × 200 units, 10,000 words, T 280, B 20)": lambda: (
        benchmark_word_model(1)
    ),
    "the same with `longest=8`": lambda: benchmark_word_model(1, 8),
    "2 batches, `longest=8`": lambda: benchmark_word_model(2, 8),
    "4 batches, `longest=8`": lambda: benchmark_word_model(4, 8),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    if len(sys.argv) > 1:
        name = list(ROWS)[int(sys.argv[1])]
        print(f"| {name} | {ROWS[name]()} |", flush=True)
    else:
        print("| Work | Cost |\n|---|---|", flush=True)
        for index in range(len(ROWS)):
            subprocess.run([sys.executable, __file__, str(index)], check=True)

"""The cost of recording a training loop, in multiples of the same iterations without it."""

import time

import torch
from torch import nn

import tbp_verify as tv

MODELS = {  # vocabulary size, hidden size, steps per iteration, batch size
    "word model": (4000, 160, 35, 12),
    "small model": (50, 32, 8, 4),
}


def make_training_loop(vocabulary_size, hidden_size, step_count, batch_size):
    torch.manual_seed(0)
    embedding, readout = (
        nn.Embedding(vocabulary_size, hidden_size),
        nn.Linear(hidden_size, vocabulary_size),
    )
    lstm = nn.LSTM(hidden_size, hidden_size, 2, dropout=0.2)
    model = nn.ModuleDict({"embedding": embedding, "lstm": lstm, "readout": readout})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train_model(iteration_count):
        state = None
        for tokens in torch.randint(vocabulary_size, (iteration_count, step_count + 1, batch_size)):
            outputs, state = model.lstm(model.embedding(tokens[:-1]), state)
            loss = nn.functional.cross_entropy(
                model.readout(outputs).flatten(0, 1), tokens[1:].flatten()
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            state = tuple(tensor.detach() for tensor in state)

    return train_model


def time_training(train_model, iteration_count):
    start = time.perf_counter()
    train_model(iteration_count)
    return time.perf_counter() - start


def time_recording(train_model, iteration_count):
    start = time.perf_counter()
    with tv.record_training(iterations=iteration_count):
        train_model(iteration_count)
    return time.perf_counter() - start


def time_after_recording(train_model, iteration_count):
    with tv.record_training(iterations=3):
        train_model(3)
        return time_training(train_model, iteration_count)


def main():
    torch.set_num_threads(1)
    rows = [
        ("recording", time_recording, 8),
        ("recording", time_recording, 80),
        ("outside", time_after_recording, 80),
    ]
    for name, sizes in MODELS.items():
        train_model = make_training_loop(*sizes)
        time_recording(train_model, 3)  # imports
        for label, time_work, count in rows:
            pairs = [
                (time_work(train_model, count), time_training(train_model, count)) for _ in range(3)
            ]
            seconds, plain_seconds = map(min, zip(*pairs, strict=True))
            ratio = seconds / plain_seconds
            print(f"{name}, {label}, {count} iterations: {seconds:.2f} s, {ratio:.2f}x")


if __name__ == "__main__":
    main()

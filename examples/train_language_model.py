"""An ordinary training script, which does not import tbp_verify. Measure it with

    tbp-verify run examples/train_language_model.py --chunk 8

It trains a word-level LSTM on generated text, in which each sentence counts up by a random stride.
"""

import argparse

import torch
from torch import nn

SENTENCE_LENGTH = 12


class LanguageModel(nn.Module):
    def __init__(self, vocabulary_size, hidden_size):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, hidden_size)
        self.lstm = nn.LSTM(hidden_size, hidden_size, num_layers=2, dropout=0.1)
        self.readout = nn.Linear(hidden_size, vocabulary_size)

    def forward(self, tokens, state):
        outputs, state = self.lstm(self.embedding(tokens), state)
        return self.readout(outputs), state


def generate_text(vocabulary_size, token_count, batch_size):
    sentence_count = token_count // SENTENCE_LENGTH + 1
    first_words = torch.randint(vocabulary_size, (sentence_count, 1, batch_size))
    strides = torch.randint(1, 5, (sentence_count, 1, batch_size))
    sentences = (first_words + strides * torch.arange(SENTENCE_LENGTH)[:, None]) % vocabulary_size
    return sentences.flatten(0, 1)[:token_count]


def train_model(model, text, chunk_length):
    optimizer, state = torch.optim.Adam(model.parameters(), lr=0.01), None
    for start in range(0, len(text) - 1, chunk_length):
        tokens = text[start : start + chunk_length + 1]
        logits, state = model(tokens[:-1], state)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        state = tuple(tensor.detach() for tensor in state)
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunk", type=int, default=8, help="steps per backward call")
    parser.add_argument("--updates", type=int, default=300)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = LanguageModel(vocabulary_size=20, hidden_size=32)
    text = generate_text(20, arguments.updates * arguments.chunk + 1, batch_size=16)
    print(f"final loss: {train_model(model, text, arguments.chunk):.3f}")


if __name__ == "__main__":
    main()

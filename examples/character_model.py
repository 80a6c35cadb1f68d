"""Train a small character model, measure the chunk length it needs, and verify it in PyTorch."""

from pydoc_data.topics import topics  # the text of Python's own help

import torch
from torch import nn

from tbp_verify.torch import measure, watch

TOLERANCE = 0.05
TEXT = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, 16)
        self.lstm = nn.LSTM(16, 64, batch_first=True)
        self.head = nn.Linear(64, 128)

    def forward(self, text, chunk=None):
        """Return the next-character prediction loss, with the state detached between chunks."""
        outputs, state = [], None
        for chunk_input in self.embed(text[:, :-1]).split(chunk or text.shape[1], dim=1):
            output, state = self.lstm(chunk_input, state)
            outputs.append(output)
            state = tuple(part.detach() for part in state)
        logits = self.head(torch.cat(outputs, dim=1))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def sample_batch(batch_size, step_count):
    starts = torch.randint(len(TEXT) - step_count, (batch_size, 1))
    return TEXT[starts + torch.arange(step_count + 1)]


torch.manual_seed(0)
model = CharacterModel()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(100):
    optimizer.zero_grad()
    model(sample_batch(16, 64)).backward()
    optimizer.step()

# Watch whole sequences, much longer than any chunk that you would train with.
batches, recordings = [sample_batch(4, 512) for _ in range(4)], []
for batch in batches:
    with watch(model.lstm) as seen:
        model(batch).backward()
    recordings.append(seen)
result = measure(*recordings, chunk=16, tolerance=TOLERANCE, longest=32)
print(result)


def compute_gradient(chunk):
    model.zero_grad()
    for batch in batches:
        model(batch, chunk).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.lstm.parameters()])


full_gradient = compute_gradient(None)
difference = compute_gradient(result.chunk) - full_gradient
error = (difference.norm() / full_gradient.norm()).item()
print(f"\nPyTorch's own gradient with chunks of {result.chunk} is off by {error:.2%}.")
assert error <= TOLERANCE

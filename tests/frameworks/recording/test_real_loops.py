"""The kinds of loop that published code has, with truncations told apart from other cuts."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import snntorch
import torch
from torch import nn
from training_loops import (
    assert_recording_matches,
    compute_error,
    compute_gradient,
    get_cut_sources,
    train_model,
)

import tbp_verify as tv

INPUTS = torch.randn(8, 4, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def disable_grad_if(condition):
    return torch.no_grad() if condition else nullcontext()


def make_constant(tensor):
    return torch.tensor(tensor.tolist())


def test_word_language_model():
    def repackage(state):
        return (
            state.detach() if torch.is_tensor(state) else tuple(repackage(each) for each in state)
        )

    def forward(model, state, index, cut):
        chunk = tokens[4 * index : 4 * index + 5]
        outputs, state = model.lstm(
            model.embed(chunk[:-1]), repackage(state) if cut and state else state
        )
        return state, nn.functional.cross_entropy(
            model.head(outputs).flatten(0, 1), chunk[1:].flatten()
        )

    tokens = torch.randint(11, (17, 3))
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(11, 6),
            "lstm": nn.LSTM(6, 6, 2, dropout=0.3),
            "head": nn.Linear(6, 11),
        }
    )
    model.head.weight = model.embed.weight
    assert len(assert_recording_matches(model, forward).cuts) == 1


@pytest.mark.parametrize("memory_length", [4, 7])
def test_transformer_xl_memory(memory_length):
    def forward(model, memories, index, cut):
        hidden, layer_inputs = model.embed(INPUTS[index]), []
        memories = memories or [torch.zeros(0, 2, 4)] * 3
        for layer, memory in zip(model.layers, memories, strict=True):
            layer_inputs.append(hidden)
            context = torch.cat([memory, hidden])
            hidden = hidden + layer(hidden, context, context)[0]
        with torch.no_grad() if cut else nullcontext():
            joined = [
                torch.cat(pair)[-memory_length:]
                for pair in zip(memories, layer_inputs, strict=True)
            ]
            memories = [memory.detach() if cut else memory for memory in joined]
        return memories, (hidden - 1).square().mean()

    layers = nn.ModuleList(nn.MultiheadAttention(4, 2) for _ in range(3))
    result = assert_recording_matches(
        nn.ModuleDict({"embed": nn.Linear(3, 4), "layers": layers}), forward
    )
    (cut,) = result.cuts
    assert [location.operation for location in cut.locations] == ["no_grad", "detach"]
    assert cut.locations[0].source.startswith("with torch.no_grad()")


def test_tiny_recursive_model():
    def forward(model, carry, index, cut):
        embedded = model.embed(INPUTS[index // 2])
        latent = torch.zeros(4, 2, 5) if carry is None else carry
        with disable_grad_if(cut):
            for _ in range(2):
                latent = model.block(latent + embedded).tanh()
        latent = model.block(latent + embedded).tanh()
        return latent.detach() if cut else latent, (latent - 1).square().mean()

    result = assert_recording_matches(
        nn.ModuleDict({"embed": nn.Linear(3, 5), "block": nn.Linear(5, 5)}), forward
    )
    assert [cut.is_truncation for cut in result.cuts] == [True, True]


def test_recurrent_ppo_with_stored_values_and_minibatches():
    stored_values, dones = torch.zeros(4, 2), torch.rand(8, 4, 2, 1) < 0.1

    def run_policy(model, hidden, rollout, step):
        hidden = model.cell(INPUTS[rollout, step], hidden * ~dones[rollout, step])
        return hidden, model.value(hidden)[:, 0]

    def forward(model, state, index, cut):
        rollout, environment = divmod(index, 2)
        start, hidden = state or (None, torch.zeros(2, 5))
        if environment == 0:
            start = hidden.clone()
            for step in range(4):
                with disable_grad_if(cut):
                    hidden, value = run_policy(model, hidden, rollout, step)
                    stored_values[step] = value if cut else make_constant(value)
        replayed, loss = start, 0
        for step in range(4):
            replayed, value = run_policy(model, replayed, rollout, step)
            loss = loss + (value - 1 - 0.5 * stored_values[step])[environment] ** 2
        return (start, hidden), loss

    result = assert_recording_matches(
        nn.ModuleDict({"cell": nn.GRUCell(3, 5), "value": nn.Linear(5, 1)}), forward
    )
    assert [cut.is_truncation for cut in result.cuts] == [True, False]


def test_shared_helper_for_state_and_target():
    def stop_gradient(tensor):
        return tensor.detach()

    def forward(model, hidden, index, cut, stop_target=stop_gradient):
        outputs, hidden = model.gru(INPUTS[index], hidden)
        values = model.value(outputs)
        targets = 1 + 0.9 * stop_target(values[1:])
        return stop_gradient(hidden) if cut else hidden, (values[:-1] - targets).square().mean()

    model, copies = nn.ModuleDict({"gru": nn.GRU(3, 5), "value": nn.Linear(5, 1)}), []
    train_model(copy.deepcopy(model), forward, copies=copies)
    truncation, target = assert_recording_matches(model, forward).cuts
    assert (truncation.is_truncation, target.is_truncation) == (True, False)
    closed = compute_gradient(copies, forward, lambda _: True)
    opened = compute_gradient(copies, partial(forward, stop_target=torch.clone), lambda _: True)
    assert target.error == pytest.approx(compute_error(closed, opened))


@pytest.mark.parametrize("step_count", [1, 2, 4])
@pytest.mark.parametrize("surrogate", ["reset", "straight-through"])
def test_recurring_surrogate_is_not_truncation(step_count, surrogate):
    def forward(model, voltage, index, cut):
        voltage = torch.zeros(2, 5) if voltage is None else voltage.detach() if cut else voltage
        loss = 0
        for x in INPUTS[index, :step_count]:
            if surrogate == "reset":
                voltage = (
                    0.9 * voltage + model.input(x) - model.threshold(voltage).sigmoid().detach()
                )
            else:
                voltage = 0.9 * voltage + model.input(x)
                voltage = voltage + (voltage.tanh() - voltage).detach()
            loss = loss + (voltage - 1).square().mean()
        return voltage, loss

    model = nn.ModuleDict({"input": nn.Linear(3, 5), "threshold": nn.Identity()})
    result = assert_recording_matches(model, forward)
    assert [cut.is_truncation for cut in result.cuts] == [True, False]


def test_truncation_within_one_iteration():
    def forward(model, _, index, cut):
        hidden, loss = None, 0
        for x in INPUTS[index]:
            hidden = model(x, hidden)
            hidden, loss = hidden.detach() if cut else hidden, loss + hidden.sum()
        return None, loss

    assert_recording_matches(nn.GRUCell(3, 5), forward)


def test_running_baseline_and_target_network_are_not_truncations():
    online = nn.Linear(3, 1)
    target, baseline = copy.deepcopy(online), torch.zeros(())
    optimizer = torch.optim.SGD(online.parameters(), 0.1)
    with tv.record_training() as recording:
        for inputs in INPUTS:
            values = online(inputs)
            baseline = 0.9 * baseline + 0.1 * values.mean().detach()
            with torch.no_grad():
                bootstrap = target(inputs.flip(0))
            (values - baseline - bootstrap - 1).square().mean().backward()
            optimizer.step()
            for averaged, current in zip(target.parameters(), online.parameters(), strict=True):
                averaged.data.copy_(0.9 * averaged.data + 0.1 * current.data)
    assert recording.result.error is None
    assert [cut.is_truncation for cut in recording.result.cuts] == [False]


def test_snntorch_with_hidden_state():
    torch.set_default_dtype(torch.float32)  # the type of its spikes

    def forward(model, voltage, index, cut):
        neurons = model[1]
        neurons.mem = torch.zeros(2, 6) if voltage is None else voltage
        if cut:
            neurons.mem = neurons.mem.clone()
            snntorch.Leaky.detach(neurons.mem)
        loss = sum((model(2 * x) - 1).square().mean() for x in INPUTS[index].float())
        voltage, neurons.mem, neurons.reset = neurons.mem, torch.zeros(2, 6), None
        return voltage, loss

    model = nn.Sequential(nn.Linear(3, 6), snntorch.Leaky(0.9, init_hidden=True), nn.Linear(6, 2))
    result = assert_recording_matches(model, forward, tolerance=1e-5)
    assert [cut.is_truncation for cut in result.cuts] == [True, False]
    assert "snntorch" in result.cuts[1].locations[0].path


@pytest.mark.filterwarnings("ignore:type .* has multiple Py_")  # on import
def test_hugging_face_cache():
    import transformers

    def forward(model, cache, index, cut):
        for layer in cache.layers if cache is not None and cut else ():
            layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        output = model(tokens[index], labels=tokens[index], cache=cache, use_cache=True)
        return output.cache, output.loss

    tokens = torch.randint(20, (4, 2, 5))
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.LlamaConfig(vocab_size=20, initializer_range=0.3, **sizes)
    result = assert_recording_matches(
        transformers.LlamaForCausalLM(config), forward, tolerance=1e-5
    )
    assert len(get_cut_sources(result, True)) == 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_automatic", [False, True])
def test_lightning_trainer(is_automatic):
    import lightning

    def forward(model, hidden, index, cut):
        outputs, hidden = model.gru(INPUTS[index], hidden)
        with disable_grad_if(cut):
            hidden = hidden.clone()
        return hidden, (outputs - 1).square().mean()

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.gru, self.hidden, self.automatic_optimization = model.gru, None, is_automatic

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.02)

        def training_step(self, index, _):
            self.hidden, loss = forward(self, self.hidden, int(index), True)
            self.log("loss", loss)
            if not is_automatic:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

    model = nn.ModuleDict({"gru": nn.GRU(3, 5)})
    expected = assert_recording_matches(copy.deepcopy(model), forward)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    with tv.record_training() as recording:
        trainer.fit(Module(model), torch.utils.data.DataLoader(range(4)))
    assert recording.result.error == pytest.approx(expected.error)
    assert list(recording.result.modules) == ["gru"]


@pytest.mark.parametrize("is_burn_in", [False, True])
def test_cut_that_each_state_passes_once_is_truncation(is_burn_in):
    def forward(model, hidden, index, cut):
        if is_burn_in:
            with disable_grad_if(cut):
                hidden = model(INPUTS[index + 4])[1]
        elif index % 2 == 0:
            hidden = None
        outputs, hidden = model(INPUTS[index], hidden)
        return hidden.detach() if cut else hidden, (outputs - 1).square().mean()

    result = assert_recording_matches(nn.GRU(3, 5), forward)
    assert result.metrics.has_inner_truncation == is_burn_in


def normalize_by_running_mean(model, features):
    with torch.no_grad():
        model.mean = 0.5 * model.mean + 0.5 * features.mean((0, 1))
    return model.head(features - model.mean)


def apply_quantized_weight(model, features):
    weight = model.head.weight
    return features @ (weight + (weight.tanh() - weight).detach()).T


def train_layers_greedily(model, features):
    total = features
    for layer in model.layers:
        features = layer(features.detach())
        total = total + features
    return total


@pytest.mark.parametrize(
    "readout",
    [
        lambda model, features: model.normalized(features),
        normalize_by_running_mean,
        apply_quantized_weight,
        train_layers_greedily,
    ],
)
def test_cut_without_recurrence_stays_closed(readout):
    model = nn.ModuleDict({"embed": nn.Linear(3, 5), "head": nn.Linear(5, 2)})
    model.normalized = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 2))
    model.layers, model.mean = nn.ModuleList(nn.Linear(5, 5) for _ in range(3)), 0
    with tv.record_training() as recording:
        for inputs in INPUTS:
            readout(model, model.embed(inputs)).square().sum().backward()
    assert recording.result.error is None
    assert {cut.is_truncation for cut in recording.result.cuts} == {False}


def test_declared_kind_overrides_classification():
    def record_loop(**options):
        torch.manual_seed(0)
        model, hidden = nn.GRU(3, 5), None
        with tv.record_training(**options) as recording:
            for inputs in INPUTS:
                outputs, hidden = model(inputs, hidden)
                (outputs[:-1] - outputs[1:].detach()).square().sum().backward()
                hidden = hidden.detach()
        return recording.result

    state_cut, target_cut = record_loop().cuts
    state, target = (
        f"test_real_loops.py:{cut.locations[0].line}" for cut in (state_cut, target_cut)
    )
    swapped = record_loop(truncations=[target], other_cuts=[state])
    assert swapped.error == pytest.approx(target_cut.error)
    assert swapped.cuts[1].error == pytest.approx(state_cut.error)
    with pytest.raises(tv.InputError, match=f"no recorded cut is at loops.py:1.*{state}"):
        record_loop(truncations=["loops.py:1"])

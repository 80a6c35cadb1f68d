"""A rule-independent model evaluator that takes a separate value for each link."""

from tbp_verify.models.activations import ACTIVATIONS
from tbp_verify.models.losses import LOSSES


def read_links(model, state):
    """Return the input of each link. An edge has two: for its diagonal and for the rest."""
    return {
        (link, part): state[name]
        for link, name in model.links.states.items()
        for part in (("diagonal", "rest") if link in model.edges else ("carry",))
    }


def _compute_affine(model, gate, params, current, links):
    z = 0
    for source, block in gate.blocks.items():
        weights = params[block]
        if source == "bias":
            z = z + weights
        elif source in current:
            z = z + current[source] @ weights.T
        else:
            diagonal = weights * model.make_diagonal_mask(block, weights.shape)
            z = z + links[block, "diagonal"] @ diagonal.T
            z = z + links[block, "rest"] @ (weights - diagonal).T
    return z


def run_stage(model, stage, params, links, current):
    """Return `current`, extended by the states that `stage` computes."""
    preactivations = [_compute_affine(model, gate, params, current, links) for gate in stage.gates]
    carries = [current[name] if name in current else links[name, "carry"] for name in stage.carries]
    return current | dict(
        zip(stage.states, stage.compute_states([*preactivations, *carries]), strict=True)
    )


def run_step(model, params, links, x):
    current = {"x": x}
    for stage in model.stages:
        current = run_stage(model, stage, params, links, current)
    return {name: current[name] for name in model.stage_index_by_state}


def compute_step_loss(case, t, params, state):
    readout = case.model.readout
    z = _compute_affine(case.model, readout, params, state, {})
    losses = LOSSES[case.loss].function(z, ACTIVATIONS[readout.activation], case.targets[t])
    return (case.mask[t] * losses).sum()


def compute_states(case, params_by_step=None):
    """Return the state before each step and after the last, optionally with untied weights."""
    states = [case.state]
    for params, x in zip(params_by_step or [case.params] * case.steps, case.inputs, strict=True):
        states.append(run_step(case.model, params, read_links(case.model, states[-1]), x))
    return states

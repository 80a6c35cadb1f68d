"""The description of the model that a report stores."""

from tbp_verify.gradients import linearize_case
from tbp_verify.reporting.analysis.equations import format_equations
from tbp_verify.reporting.analysis.plan import Plan
from tbp_verify.reporting.results.description import ModelDescription


def describe_model(plan: Plan) -> ModelDescription:
    """Describe the model from its case for the base recipe."""
    with plan.model.open_case(plan.base_recipe) as case:
        linearization = linearize_case(case)
    architecture, links = plan.model.architecture, linearization.links
    return ModelDescription(
        kind=plan.model.kind,
        equations=format_equations(architecture) if architecture else [],
        states=dict(links.states),
        edges=None if links.edges is None else sorted(links.edges),
        fixed=sorted(linearization.fixed_blocks),
        steps=linearization.steps,
        rounding_floor=linearization.rounding_floor,
        settings=dict(plan.settings),
        ignored=list(plan.ignored_fields),
        mixing={link: list(blocks) for link, blocks in links.mixing.items()},
    )

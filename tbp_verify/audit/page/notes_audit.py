"""The page of the audit of the two notes."""

from collections import Counter
from collections.abc import Sequence

from tbp_verify.audit.notes_audit import NotesAudit
from tbp_verify.audit.page import (
    closed_gates,
    cotangent_decay,
    degradation,
    errata,
    long_lags,
    online_learning,
    resource_usage,
    training,
    upper_layer,
)
from tbp_verify.audit.page.claim import OUTCOME_VERBS, Claim
from tbp_verify.audit.page.text import SMOKE_RUN_WARNING, describe_rule, make_paragraph
from tbp_verify.audit.plan import WINDOW_RULE
from tbp_verify.audit.resource_usage import ResourceUsage
from tbp_verify.audit.verdicts import TOLERANCE
from tbp_verify.core.formatting import format_list, format_percent
from tbp_verify.rendering.document import Block, Bullets, Document, Lines, Section

_INTRODUCTION: list[Block] = [
    make_paragraph(
        "This page tests two tutorial notes. The first derives the truncated gradient with which "
        "the LSTM was first trained, called `tbp` here. The second explains backpropagation "
        "through two stacked recurrent layers. We compare three rules for computing a gradient. A "
        "rule's gradient error is its distance from the full gradient, as a share of the full "
        "gradient's length."
    ),
    Bullets(*(make_paragraph(describe_rule(rule)) for rule in ("tbp", "full", WINDOW_RULE))),
]
_DEFINITIONS: list[Block] = [
    make_paragraph(
        "Claims 1 to 5 are tested on its cell, whose memory is the cell state c. The input, forget "
        "and output gates i, f and o are sigmoids, and g is a tanh. Each reads the input `x(t)`, "
        "the cell's previous output `h(t−1)` and a bias. `tbp` lets no error signal pass from them "
        "back to `h(t−1)`. The readout y is a softmax in the tasks that ask for a class.",
        "The first note.",
    ),
    Lines("c(t) = f·c(t−1) + i·g", "h(t) = o·c(t)", "y(t) = σ(W·h(t) + b)"),
    make_paragraph(
        "Claim 6 is tested on the second note's stacked network, below. That note also describes "
        "an LSTM with a fourth gate, the use gate, whose output is `h = o·tanh(W·c + b)`.",
        "The second note.",
    ),
    Lines("s(t) = σ(U·x(t) + W1·s(t−1))", "z(t) = σ(V1·s(t) + W2·z(t−1))", "y(t) = V2·z(t)"),
    make_paragraph(
        "A gradient error is `‖truncated − full‖ / ‖full‖` over the cell's weights. It leaves out "
        "the readout, whose gradient is always exact. Those in the text and the tables are "
        "medians. A random case has weights drawn from N(0, 1 / fan-in), biases near zero, inputs "
        "from N(0, 1) and targets uniform on (0, 1). A gain multiplies its recurrent weights. "
        "An error signal is the loss's gradient with respect to a state, on its way back in time.",
        "Measures.",
    ),
    make_paragraph(
        "Each claim is tried in several settings, which are the rows of its first table. It holds "
        "if some confirm it and none refutes it, fails in the reverse case, and holds only in part "
        "if there are settings of both kinds. "
        f"In every claim, losing “a little” means losing at most {format_percent(TOLERANCE)}.",
        "Verdicts.",
    ),
]


def format_headline(claims: Sequence[Claim]) -> str:
    """Return a sentence that counts the claims with each outcome."""
    counts = Counter(claim.verdict.outcome for claim in claims)
    if len(counts) == 1:
        return f"Each of the notes' {len(claims)} claims {claims[0].outcome_verb}."
    clauses = [
        f"{count} {plural if count > 1 else singular}"
        for outcome, (singular, plural) in OUTCOME_VERBS.items()
        if (count := counts[outcome])
    ]
    return f"Of the notes' {len(claims)} claims, {format_list(clauses)}."


def build_notes_page(audit: NotesAudit, usage: ResourceUsage) -> Document:
    """Assemble the summary, the six claims, online learning, the errata and the method."""
    plan = audit.plan
    claims = [
        degradation.build_claim(audit.harm),
        long_lags.build_claim(audit.long_lags, plan.lags),
        closed_gates.build_claim(audit.closed_gates, plan.draws),
        cotangent_decay.build_claim(audit.carry, plan.draws),
        resource_usage.build_claim(usage),
        upper_layer.build_claim(audit.upper_layer, plan.draws),
    ]
    return Document(
        f"An audit of two notes on recurrent gradients (seed {plan.seed})",
        SMOKE_RUN_WARNING if plan.quick else format_headline(claims),
        [
            *(claim.build_summary(number) for number, claim in enumerate(claims, 1)),
            online_learning.build_summary(audit.online),
            errata.build_summary(audit.slips),
        ],
        [
            Section("The networks and the terms", _DEFINITIONS),
            *(claim.build_section(number) for number, claim in enumerate(claims, 1)),
            online_learning.build_section(audit.online, plan.draws),
            *errata.build_sections(audit.slips),
            Section("Method", training.describe_method(audit)),
        ],
        opening=_INTRODUCTION,
    )

"""The layout of a claim's section, and the wording of its verdict."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tbp_verify.audit.page.text import join_sentences, make_paragraph
from tbp_verify.audit.verdicts import CONDITIONAL, FAILS, HOLDS, INCONCLUSIVE, Verdict
from tbp_verify.rendering.document import Block, Paragraph, Section

OUTCOME_VERBS = {  # (singular, plural)
    HOLDS: ("holds", "hold"),
    CONDITIONAL: ("holds only in part", "hold only in part"),
    FAILS: ("fails", "fail"),
    INCONCLUSIVE: ("is not decided", "are not decided"),
}


def format_finding(verdict: Verdict, setting: str) -> str:
    """Return the table cell for the claim's truth value in `setting`."""
    return {True: "holds", False: "fails", None: "not decided"}[verdict.get_finding(setting)]


def describe_verdict(verdict: Verdict, describe_settings: Callable[[Sequence[str]], str]) -> str:
    """Return a sentence on the settings in which a claim holds, and one on where it fails."""
    return join_sentences(
        f"It holds {describe_settings(verdict.held)}." if verdict.held else "",
        f"It fails {describe_settings(verdict.failed)}." if verdict.failed else "",
    )


class Claim(NamedTuple):
    """The content of one claim's section."""

    title: str
    verdict: Verdict
    summary: str  # a few sentences, repeated at the top of the page
    statement: str  # what the note claims
    criterion: str
    evidence: Sequence[Block]

    @property
    def outcome_verb(self) -> str:
        return OUTCOME_VERBS[self.verdict.outcome][0]

    def build_summary(self, number: int) -> Paragraph:
        return make_paragraph(self.summary, f"Claim {number}, “{self.title}”, {self.outcome_verb}.")

    def build_section(self, number: int) -> Section:
        blocks = [
            make_paragraph(self.statement, "What the note says."),
            make_paragraph(self.criterion, "The test."),
            make_paragraph(self.summary, f"The claim {self.outcome_verb}."),
        ]
        return Section(f"Claim {number}: {self.title}", [*blocks, *self.evidence])

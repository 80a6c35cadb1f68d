"""The report's page. Every sentence is computed from the results."""

from tbp_verify.rendering.document import Document, Section
from tbp_verify.reporting.page import summary
from tbp_verify.reporting.page.baseline_rules import build_baseline_section
from tbp_verify.reporting.page.bias import build_bias_section
from tbp_verify.reporting.page.causes import build_causes_section
from tbp_verify.reporting.page.context import PageContext
from tbp_verify.reporting.page.cross_checks import build_cross_check_section
from tbp_verify.reporting.page.generated_cases import build_generated_section
from tbp_verify.reporting.page.methodology import build_method_section
from tbp_verify.reporting.page.regimes import build_block_section, build_overview_section
from tbp_verify.reporting.page.series import build_secondary_input_section
from tbp_verify.reporting.page.sweeps import build_sweep_section
from tbp_verify.reporting.page.worst_cases import build_worst_section
from tbp_verify.reporting.results import Results
from tbp_verify.reporting.results.run_info import RunInfo


def build_page(results: Results, run: RunInfo) -> Document:
    """Build the page. A section's builder returns no blocks if it does not apply."""
    context = PageContext(results, run)
    secondary_input = "random sequences" if context.has_user_series else "a real series"
    builders = {
        "How much": build_overview_section,
        "In which weights": build_block_section,
        "When": build_sweep_section,
        "Where the missing gradient went": build_causes_section,
        "Bias and noise": build_bias_section,
        "Against other rules": build_baseline_section,
        f"On {secondary_input}": build_secondary_input_section,
        "The generated cases": build_generated_section,
        "The worst cases": build_worst_section,
        "What was cross-checked": build_cross_check_section,
        "Method": build_method_section,
    }
    sections = [Section(title, build_blocks(context)) for title, build_blocks in builders.items()]
    return Document(
        f"{results.rule} against full backpropagation through time (BPTT), on {results.model}",
        headline=summary.format_headline(context),
        lead=summary.build_summary(context),
        sections=[section for section in sections if section.blocks],
        opening=summary.build_opening(context),
    )

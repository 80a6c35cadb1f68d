"""The `tbp-verify audit` command."""

import time
from pathlib import Path

import click

from tbp_verify.audit import FIGURE_NAMES
from tbp_verify.cli import options
from tbp_verify.core.formatting import escape_unprintable
lazy from tbp_verify.audit.notes_audit import NotesAudit, run_notes_audit
lazy from tbp_verify.audit.page.notes_audit import build_notes_page
lazy from tbp_verify.audit.page.paper_audit import build_paper_page
lazy from tbp_verify.audit.paper_audit import (
    PaperAudit,
    PaperPlan,
    make_quick_paper_plan,
    run_paper_audit,
)
lazy from tbp_verify.audit.plan import NotesPlan, make_quick_plan
lazy from tbp_verify.audit.resource_usage import measure_resource_usage
lazy from tbp_verify.io.arrays import load_sunspots
lazy from tbp_verify.io.workers import start_workers


@click.command()
@click.option(
    "--paper",
    is_flag=True,
    help="Repeat two experiments of the 1997 LSTM paper instead. Takes up to 20 minutes.",
)
@click.option(
    "--quick", is_flag=True, help="A smoke run of a few seconds. Its verdicts mean nothing."
)
@options.seed_option
@options.jobs_option
@options.scheduler_option
@click.option(
    "--out",
    type=options.PATH_TYPE,
    metavar="DIR",
    help="Where to write.  [default: tbp-audit, or tbp-paper with --paper]",
)
def audit(
    paper: bool, quick: bool, seed: int, jobs: int | None, scheduler: str | None, out: Path | None
) -> None:
    """Test what is claimed for the LSTM's truncated gradient. Takes a few minutes."""
    start_time = time.perf_counter()
    output_directory = out or Path("tbp-paper" if paper else "tbp-audit")
    results: NotesAudit | PaperAudit
    measurements = {}  # these vary between runs, so they are stored outside `results`
    with options.prepare_output_directory(
        output_directory, "audit", FIGURE_NAMES, "audit"
    ) as output:
        with start_workers(jobs, scheduler) as mapper:
            if paper:
                paper_plan = make_quick_paper_plan(seed) if quick else PaperPlan(seed)
                results = run_paper_audit(paper_plan, mapper)
                document = build_paper_page(results)
            else:
                plan = make_quick_plan(seed) if quick else NotesPlan(seed)
                results = run_notes_audit(plan, load_sunspots(), mapper)
                # Measured last and in this process, so that no worker competes for the CPU.
                measurements["expense"] = measure_resource_usage(plan)
                document = build_notes_page(results, measurements["expense"])
        run_metadata = {
            "options": {"paper": paper, "quick": quick, "seed": seed, "jobs": jobs},
            "seconds": time.perf_counter() - start_time,
        }
        path = escape_unprintable(output.write_page(document, results, run_metadata | measurements))
    click.echo(f"{document.format_summary()}\n\nWrote {path}, audit.md and audit.json")

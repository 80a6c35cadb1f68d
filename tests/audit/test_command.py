"""End-to-end tests of `tbp-verify audit`."""

import json
import re
from dataclasses import asdict

import commands
import pytest

from tbp_verify.audit.notes_audit import run_notes_audit
from tbp_verify.audit.plan import make_quick_plan
from tbp_verify.io.arrays import load_sunspots


@pytest.fixture(scope="module")
def quick_audit(tmp_path_factory):
    """The output directory and the standard output of a quick audit with seed 3."""
    working_directory = tmp_path_factory.mktemp("audit")
    process = commands.run_command(
        "audit", "--quick", "--seed", 3, "--jobs", 2, cwd=working_directory
    )
    assert process.returncode == 0, process.stderr
    assert [path.name for path in working_directory.iterdir()] == ["tbp-audit"]
    return working_directory / "tbp-audit", process.stdout


def test_quick_audit_writes_all_figures_and_smoke_run_warning(quick_audit):
    output_directory, stdout = quick_audit
    markdown = (output_directory / "audit.md").read_text("utf-8")
    html = (output_directory / "audit.html").read_text("utf-8")
    assert all("smoke run" in text for text in (stdout, markdown, html))
    assert "audit.html" in stdout
    links = re.findall(r"\]\((figures/.*?\.svg)\)", markdown)
    figure_paths = {output_directory / link for link in links}
    assert figure_paths == set((output_directory / "figures").glob("*.svg"))
    assert len(figure_paths) == 10
    assert not re.search(r"\b(nan|None|inf)\b", markdown)


def test_results_depend_on_seed_but_not_execution_order(quick_audit):
    def map_in_reverse(function, items, label):
        return commands.map_serially(function, items[::-1], label)[::-1]

    def compute_results(seed):
        audit = run_notes_audit(make_quick_plan(seed), load_sunspots(), map_in_reverse)
        return json.loads(json.dumps(asdict(audit)))

    same_seed, other_seed = compute_results(3), compute_results(4)
    assert same_seed == commands.read_results(quick_audit[0], "audit")
    assert all(other_seed[key] != same_seed[key] for key in same_seed)


def test_existing_user_file_is_not_overwritten(tmp_path):
    (tmp_path / "audit.md").write_text("user content")
    commands.assert_input_error_exit(commands.run_command("audit", "--out", tmp_path), "audit.md")
    assert (tmp_path / "audit.md").read_text() == "user content"

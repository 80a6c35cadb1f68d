"""A reduced `audit --paper`: the faster experiment on three seeds, trained to completion."""

import json

import cattrs.preconf.json
import commands

from tbp_verify.audit.paper_audit import PaperAudit, PaperPlan, run_paper_audit
from tbp_verify.audit.paper_protocol import EXPERIMENTS, TEST_SET_SIZE
from tbp_verify.audit.plan import WINDOW_RULE


def test_temporal_order_is_learned_by_tbp_and_full_but_not_window():
    audit = run_paper_audit(PaperPlan(runs=3, patience=3), commands.map_serially, EXPERIMENTS[1:])
    rules = audit.tasks["temporal order"].rules
    for rule in ("tbp", "full"):
        stopped_runs = [run for run in rules[rule].outcomes if run.stopped_after]
        assert len(stopped_runs) >= 2
        assert all(run.wrong < 0.01 * TEST_SET_SIZE for run in stopped_runs)
    assert rules[WINDOW_RULE].stopped.reached == 0
    assert rules[WINDOW_RULE].wrong > 0.5 * TEST_SET_SIZE


def test_quick_paper_audit_leaves_verdicts_undecided(tmp_path):
    process = commands.run_command("audit", "--paper", "--quick", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "smoke run" in process.stdout
    results = json.loads((tmp_path / "tbp-paper" / "audit.json").read_text())["results"]
    tasks = cattrs.preconf.json.make_converter().structure(results, PaperAudit).tasks.values()
    assert [task.reproduced for task in tasks] == [None, None]
    assert [task.price_of_stopping.slower for task in tasks] == [None, None]

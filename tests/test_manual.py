import re
from itertools import takewhile

import pytest
from manual import PAGES, ROOT, extract_examples, needs_framework, run_examples

import tbp_verify as tv

PLAIN = {
    page: list(takewhile(lambda e: not needs_framework(e), extract_examples(page)))
    for page in PAGES
}


@pytest.mark.parametrize("page", [page for page in PAGES if PLAIN[page]], ids=lambda p: p.name)
def test_examples_without_framework_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, PLAIN[page])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_lists_every_page_and_api_page_every_name():
    readme, api = ((ROOT / p).read_text(encoding="utf-8") for p in ("README.md", "docs/api.md"))
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in tv.__all__ if f"`{name}" not in api or not getattr(tv, name)] == []

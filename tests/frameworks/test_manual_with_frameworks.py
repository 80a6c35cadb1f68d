import pytest
from manual import PAGES, extract_examples, needs_framework, run_examples


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(map(needs_framework, extract_examples(page)))],
    ids=lambda p: p.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page, extract_examples(page))

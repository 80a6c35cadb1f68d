"""A command replaces or removes only what it wrote, unchanged."""

import json
import os
import shutil
from pathlib import Path

import pytest
from commands import read_files

from tbp_verify import InputError
from tbp_verify.rendering.document import Document, Figure
from tbp_verify.rendering.output import open_output_directory

MANIFEST = ".tbp-verify-measure.json"
PAGE = ["report.html", "report.json", "report.md"]
LENGTHS = ["figures/report-lengths.csv", "figures/report-lengths.svg"]


def make_document(*figures, headline="new"):
    blocks = [Figure(name, "", [], 1, f"<svg>{headline}</svg>", [{"x": 1}]) for name in figures]
    return Document("title", headline, blocks, [])


def write_page(directory, *figures, headline="new", command="measure"):
    with open_output_directory(directory, command, ["lengths"]) as output:
        output.write_page(make_document(*figures, headline=headline), {}, {})


def list_files(directory):
    return sorted(path.as_posix() for path in read_files(directory))


def assert_open_raises(directory, name):
    before = read_files(directory)
    with (
        pytest.raises(InputError, match=name),
        open_output_directory(directory, "measure", ["lengths"]),
    ):
        pytest.fail("the directory was opened")
    assert read_files(directory) == before


@pytest.fixture
def directory(tmp_path):
    """Return a directory with a previous page that has the figures `lengths` and `retired`."""
    write_page(tmp_path / "out", "lengths", "retired", headline="old")
    return tmp_path / "out"


def test_rerun_replaces_page_and_removes_stale_figures(directory):
    write_page(directory, "lengths")
    assert list_files(directory) == [MANIFEST, *LENGTHS, *PAGE]
    assert (directory / LENGTHS[1]).read_text() == "<svg>new</svg>"


def test_copies_and_edited_stale_figures_are_kept(directory):
    shutil.copy(directory / LENGTHS[1], directory / "figures/report-lengths-epoch1.svg")
    shutil.copy(directory / "report.md", directory / "report-epoch1.md")
    with (directory / "figures/report-retired.svg").open("a") as file:
        file.write("<!-- mine now -->")
    user_files = ("report-lengths-epoch1.svg", "report-epoch1.md", "report-retired.svg")
    kept = {path: text for path, text in read_files(directory).items() if path.name in user_files}
    for _ in range(2):
        write_page(directory, "lengths")
        assert kept.items() <= read_files(directory).items()


@pytest.mark.parametrize("name", [*PAGE, LENGTHS[1]])
def test_edited_file_raises_on_open(directory, name):
    with (directory / name).open("a") as file:
        file.write("my notes")
    assert_open_raises(directory, "has been changed")


@pytest.mark.parametrize("name", [*PAGE, *LENGTHS, MANIFEST])
def test_foreign_file_raises_on_open(tmp_path, name):
    (tmp_path / "figures").mkdir()
    (tmp_path / name).write_text("my thesis")
    assert_open_raises(tmp_path, Path(name).name)


def test_page_of_other_command_raises_on_open(tmp_path):
    write_page(tmp_path, command="report")
    assert_open_raises(tmp_path, "report.html")


@pytest.mark.skipif(os.name == "nt", reason="links need privileges")
def test_dangling_symlink_is_not_replaced(tmp_path):
    (tmp_path / "report.md").symlink_to("on a disk that is not mounted")
    assert_open_raises(tmp_path, "report.md")


def test_file_edited_after_open_is_kept(directory):
    with open_output_directory(directory, "measure", ["lengths"]) as output:
        (directory / "report.md").write_text("my notes")
        with pytest.raises(InputError, match="has been changed"):
            output.write_page(make_document(), {}, {})
    assert (directory / "report.md").read_text() == "my notes"


@pytest.mark.parametrize("name", PAGE)
def test_rerun_succeeds_after_file_is_deleted(directory, name):
    (directory / name).unlink()
    write_page(directory, "lengths")
    assert {*PAGE, *LENGTHS} <= set(list_files(directory))


@pytest.mark.parametrize("name", PAGE)
@pytest.mark.parametrize("text", ['Results of "tbp-verify measure"', "<!-- tbp-verify measure -->"])
def test_unrecorded_file_that_quotes_the_command_is_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert_open_raises(tmp_path, name)


def test_manifest_cannot_cause_deletion_of_other_files(tmp_path):
    write_page(out := tmp_path / "out", "lengths")
    manifest = json.loads((out / MANIFEST).read_text())
    for name in ("../mine.md", "mine.md"):
        shutil.copy(out / "report.md", out / name)
        manifest["sha256"][name] = manifest["sha256"]["report.md"]
    (out / MANIFEST).write_text(json.dumps(manifest))
    write_page(out)
    assert (tmp_path / "mine.md").exists()
    assert (out / "mine.md").exists()


def test_serialization_failure_keeps_previous_page(directory):
    before = read_files(directory)
    with (
        pytest.raises(ValueError, match="JSON"),
        open_output_directory(directory, "measure", ["lengths"]) as output,
    ):
        output.write_page(make_document(), {"error": float("nan")}, {})
    assert read_files(directory) == before


@pytest.mark.parametrize("renames", range(7))
def test_rerun_succeeds_after_crash_between_renames(directory, monkeypatch, renames):
    completed, replace = [], os.replace

    def replace_or_fail(*paths):
        if len(completed) == renames:
            raise OSError("simulated crash")
        completed.append(replace(*paths))

    with monkeypatch.context() as patched:
        patched.setattr(os, "replace", replace_or_fail)
        with pytest.raises(OSError, match="simulated crash"):
            write_page(directory, "lengths", headline="lost")
    write_page(directory, "lengths")
    assert list_files(directory) == [MANIFEST, *LENGTHS, *PAGE]


def test_uncreatable_directory_raises(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match="cannot write"):
        write_page(tmp_path / "file" / "out")

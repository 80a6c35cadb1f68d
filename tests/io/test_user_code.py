"""A user's file is loaded as Python would import it, and its functions run in workers."""

import os
import sys

import pytest

from tbp_verify import InputError
from tbp_verify.io import user_code
from tbp_verify.io.user_code import load_object
from tbp_verify.io.workers import start_workers

MODEL = """
from __future__ import annotations
import argparse, dataclasses, os
from sibling import SCALE

argparse.ArgumentParser().parse_args()

@dataclasses.dataclass
class Scaled:
    value: int

def scaled(x):
    import late_sibling
    return Scaled(SCALE * x + late_sibling.SHIFT), os.getpid()

if __name__ == "__main__":
    raise SystemExit("training for a week")
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    """Return a working directory, and unload its modules afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(user_code, "IMPORT_DIRECTORIES", [])
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture(scope="module")
def mapper():
    with start_workers(2) as mapper:
        yield mapper


@pytest.mark.parametrize("file", ["mine.py", "my model-v1.2.py", "random.py"])
def test_file_imports_siblings_in_parent_and_workers(project_directory, mapper, file):
    (directory := project_directory / "src").mkdir()
    (directory / "sibling.py").write_text("SCALE = 10")
    (directory / "late_sibling.py").write_text("SHIFT = 1")
    (directory / file).write_text(MODEL)
    stdlib_random = sys.modules["random"]
    results, pids = zip(*mapper(load_object(f"src/{file}:scaled"), [1, 2, 3], ""), strict=True)
    scaled = load_object(f"src/{file}:Scaled")
    assert results == (scaled(11), scaled(21), scaled(31))
    assert os.getpid() not in pids
    assert sys.modules["random"] is stdlib_random


def test_file_in_package_supports_relative_imports(project_directory, mapper):
    (package := project_directory / "lab").mkdir()
    (package / "__init__.py").write_text("")
    (package / "sizes.py").write_text("UNITS = 7")
    source = (
        "import os\nfrom .sizes import UNITS\nclass Net:\n  run = lambda _: (UNITS, os.getpid())"
    )
    (package / "net.py").write_text(source)
    ((units, pid),) = mapper(load_object("lab/net.py:Net.run"), [0], "")
    assert units == 7
    assert pid != os.getpid()


def test_file_is_executed_again_only_after_change(project_directory):
    (project_directory / "rules.py").write_text("token, rate = object(), 1")
    assert load_object("rules.py:token") is load_object(f"{project_directory}/rules.py:token")
    (project_directory / "rules.py").write_text("token, rate = object(), 2")
    assert load_object("rules.py:rate") == 2


@pytest.mark.parametrize(
    ("source", "reference", "pattern"),
    [
        ("", "absent.py:f", "cannot read absent.py: No such file"),
        ("", "m.py", "expected FILE.py:NAME"),
        ("import os\ndef step(): ...", "m.py:stpe", "m.py has no stpe; it defines step$"),
        ("def f(:", "m.py:f", r"SyntaxError.*\(m.py, line 1\)"),
        ("\nimport not_installed", "m.py:f", r"named 'not_installed' \(m.py:2\)"),
        ("raise ValueError('one\\ntwo')", "m.py:f", r"ValueError: one \(m.py:1\)"),
        ("raise SystemExit(1)", "m.py:f", "exits when it is imported"),
    ],
)
def test_load_failure_raises_one_line_error(project_directory, source, reference, pattern):
    (project_directory / "m.py").write_text(source)
    with pytest.raises(InputError, match=pattern) as raised:
        load_object(reference)
    assert "\n" not in str(raised.value)

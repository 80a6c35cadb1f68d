"""Run the examples in a page of the manual."""

import re
import shlex
from pathlib import Path

from commands import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    """Return the language and the text of each Python or shell block."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def needs_framework(example):
    return bool(re.search(r"^(import|from) (torch|jax|tbp_verify\.torch)\b", example[1], re.M))


def run_examples(page, blocks):
    """Run the blocks in order, in one namespace, and call each new function named test_*."""
    namespace = {"__name__": "__main__"}
    for language, text in blocks:
        if language == "python":
            before = set(namespace)
            exec(compile(text, f"<{page.name}>", "exec"), namespace)
            for name in [n for n in namespace if n.startswith("test_") and n not in before]:
                namespace[name]()
            continue
        for line in text.replace("\\\n", " ").splitlines():
            if line.startswith("tbp-verify "):
                process = run_command(*shlex.split(line, comments=True)[1:])
                assert process.returncode == 0, f"{line}\n{process.stderr}"

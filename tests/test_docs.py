"""Every example in the documentation runs, and the page of options is complete."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest

import pinwire
from pinwire._faults import SITES
from pinwire._options import FIELDS

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            yield pytest.param(textwrap.dedent(block[2]), id=f"{page.name}:{line}")


@pytest.mark.parametrize("code", list(examples()))
def test_an_example_runs_by_itself(code, tmp_path):
    script, output = tmp_path / "example.py", tmp_path / "output"
    script.write_text(code)
    with output.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, script], cwd=tmp_path, stdout=file, stderr=file, process_group=0
        )
    try:
        status = process.wait(100)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any children that it left
        process.wait()
    assert status == 0, output.read_text()
    assert "Traceback" not in output.read_text(), "a child or a thread failed"


def table(heading):
    """The rows under a heading of the page of options, by their first cell."""
    section = (ROOT / "docs/options.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| `")]
    return {row[0].strip(" `"): [cell.strip(" `") for cell in row[1:]] for row in rows}


def test_every_option_is_listed_with_its_default():
    listed = {name: cells[0] for name, cells in table("All options").items()}
    assert listed == {name: field.metadata["default"] for name, field in FIELDS.items()}


def test_every_fault_site_is_listed():
    assert set(table("Fault injection")) == set(SITES)


def test_the_docs_name_everything_that_is_public():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))))
    words |= set(re.findall(r"^#+ (\w+)$", text, re.MULTILINE))
    for module in pinwire, pinwire.aio:
        assert set(module.__all__) - words == set()
        for kind in [getattr(module, name) for name in module.__all__]:
            if isinstance(kind, type):
                assert {name for name in vars(kind) if name[0] != "_"} - words == set(), kind

"""Installs the last commit as a user would, outside the checkout, and runs it.

Each interpreter gets a wheel, a source distribution and a git URL, each in a new environment. The
wheel is installed and run with no compiler on the PATH, and without any optional package.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FORMS = ("wheel", "sdist", "git")


def run(*command: object, folder: Path, path: str = os.environ["PATH"]) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        [str(word) for word in command],
        cwd=folder,
        env=environment | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}")
    return done.stdout


def package(python: str, form: str, folder: Path) -> str:
    """What to give pip."""
    if form == "git":
        return f"git+{ROOT.as_uri()}"
    run("git", "clone", "--quiet", ROOT, "clone", folder=folder)
    run(python, "-m", "venv", "builder", folder=folder)
    run(folder / "builder/bin/pip", "install", "build", folder=folder)
    run(folder / "builder/bin/python", "-m", "build", f"--{form}", "clone", folder=folder)
    [built] = (folder / "clone/dist").iterdir()
    return str(built)


def check(python: str, form: str, folder: Path) -> None:
    source = package(python, form, folder)
    run(python, "-m", "venv", "user", folder=folder)
    programs = folder / "user/bin"
    path = str(programs) if form == "wheel" else os.environ["PATH"]
    run(programs / "pip", "install", source, folder=folder, path=path)
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert example is not None
    (folder / "example.py").write_text(example[1])
    if "(1080, 1920, 3)" not in run(programs / "python", "example.py", folder=folder, path=path):
        sys.exit("the README's example printed no frame")
    run(programs / "pinwire", "info", folder=folder, path=path)
    run(programs / "pinwire", "bench", "--seconds", 3, folder=folder, path=path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="interpreters")
    parser.add_argument("--form", choices=FORMS, action="append", help="by default, all")
    arguments = parser.parse_args()
    for python in arguments.pythons:
        for form in arguments.form or FORMS:
            with tempfile.TemporaryDirectory() as folder:
                check(python, form, Path(folder))
            print(f"{python}: {form} works", flush=True)


if __name__ == "__main__":
    main()

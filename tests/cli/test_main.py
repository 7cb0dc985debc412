"""The command as a whole: its entry points, and what it does with bad input."""

import importlib.metadata
import subprocess
import sys

import pytest

from pinwire.cli import text
from pinwire.cli.bench import measure


@pytest.fixture
def no_run(monkeypatch):
    monkeypatch.setattr(measure, "run", lambda *_: pytest.fail("the run began"))


def test_the_module_runs_and_gives_its_version():
    printed = subprocess.check_output([sys.executable, "-m", "pinwire", "--version"], text=True)
    assert printed == f"pinwire {importlib.metadata.version('pinwire')}\n"


def test_libraries_are_imported_only_by_what_needs_them():
    program = """if True:
        import sys, pinwire
        assert not {"click", "rich"} & set(sys.modules)
        from pinwire.cli import main
        from pinwire.cli.info import software
        version = software.frameworks().facts["torch"]
        assert not {"torch", "jax", "matplotlib"} & set(sys.modules)
        import torch
        assert torch.__version__.startswith(version)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_no_arguments_show_the_commands(cli):
    outcome = cli()
    assert outcome.status == 0
    assert "bench" in outcome.out and "info" in outcome.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bnech"], "bnech"),
        (["info", "--jsno"], "--jsno"),
        (["bench", "--sizes", "8,big"], "64KiB or 1.5 MB, and at least 1; got 'big'"),
        (["bench", "--sizes", "0"], "at least 1"),
        (["bench", "--sizes", ""], "--sizes"),
        (["bench", "--sizes", "[/red]\n8"], r"'[/red]\n8'"),
        *((["bench", "--seconds", bad], "above 0") for bad in ("0", "-1", "nan", "inf", "soon")),
        (["bench", "--plot", "picture.txt"], ".png, .svg, .pdf"),
        (["bench", "--plot", "picture"], ".png, .svg, .pdf"),
        (["bench", "--plot", "no/such/picture.png"], "there is no folder 'no/such'"),
        (["bench", "--plot", "x" * 300 + ".png"], "cannot write"),
    ],
)
def test_a_bad_argument_is_one_line_before_any_work(cli, no_run, arguments, words):
    assert words in cli(*arguments).error(2)


def test_a_folder_is_not_a_picture(cli, no_run, tmp_path):
    (tmp_path / "a.png").mkdir()
    assert "Is a directory" in cli("bench", "--plot", tmp_path / "a.png").error(2)


@pytest.mark.parametrize("contents", [None, "an earlier picture"])
def test_missing_matplotlib_is_named_and_the_file_left_alone(
    cli, no_run, monkeypatch, tmp_path, contents
):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    file = tmp_path / "a.png"
    if contents:
        file.write_text(contents)
    assert "pip install matplotlib" in cli("bench", "--plot", file).error(2)
    assert (file.read_text() if file.exists() else None) == contents


@pytest.mark.parametrize("command", ["info", "bench"])
def test_a_bad_variable_is_one_line(cli, command):
    line = cli(command, PINWIRE_CMA="maybe").error(2)
    assert "PINWIRE_CMA must be one of auto, get, put, off" in line


def test_an_unknown_variable_is_one_warning(cli):
    outcome = cli("bench", "--sizes=8", "--seconds=0.01", PINWIRE_CMAA="off")
    assert outcome.status == 0
    assert outcome.err == (
        "pinwire: warning: PINWIRE_CMAA is not a pinwire option; did you mean PINWIRE_CMA?\n"
    )


def test_numbers_are_spelled_for_people():
    sizes = [text.size(nbytes) for nbytes in (0, 1023, 1024, 1_500_000, 64 << 30)]
    assert sizes == ["0 B", "1023 B", "1 KiB", "1.43 MiB", "64 GiB"]
    figures = [text.figure(value) for value in (0.000132, 0.5, 9.996, 84_612.3)]
    assert figures == ["0.000132", "0.500", "10.0", "84,612"]

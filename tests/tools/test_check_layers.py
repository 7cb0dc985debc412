"""The layer check sees every way of importing from above."""

import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools" / "check_layers.py"
violations = runpy.run_path(str(SCRIPT))["violations"]

STATEMENTS = [
    ("py", "import pinwire.{}.module"),
    ("py", "from pinwire.{}.module import name"),
    ("py", "from pinwire import errors, {}"),
    ("py", "from ..{} import module"),
    ("py", "def late(): from .. import {}"),
    ("py", "from cython.cimports.pinwire.{}.module import name"),
    ("py", "from cython.cimports.pinwire import {}"),
    ("py", "import cython.cimports.pinwire.{}.module as module"),
    ("py", "importlib.import_module('pinwire.{}.module')"),
    ("py", "NAME = f'pinwire.{}.{{kind}}'"),
    ("pyi", "from pinwire.{}.module import Name"),
    ("pxd", "from pinwire.{}.module cimport Name  # why"),
    ("pxd", "from pinwire.{}.module cimport (\n    Name,  # (why)\n)"),
    ("pxd", "from  pinwire.{}.module  cimport  Name"),
    ("pxd", "from pinwire.{}.module cimport(Name)"),
    ("pxd", "from pinwire cimport errors, \\\n    {}"),
    ("pxd", "cimport pinwire.{}.module as module"),
    ("pxd", "from ..{} cimport module"),
]


def check(root, name, text):
    path = root / "pinwire" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return list(violations(root / "pinwire"))


@pytest.mark.parametrize(("suffix", "statement"), STATEMENTS)
def test_only_an_upward_import_is_reported_with_its_line(tmp_path, suffix, statement):
    name = f"_protocol/module.{suffix}"
    for layer in ("_protocol", "_linux"):
        assert check(tmp_path, name, f"# first\n\n{statement.format(layer)}\n") == []
    [report] = check(tmp_path, name, f"# first\n\n{statement.format('_codec')}\n")
    assert f"{name}:3: _protocol imports pinwire._codec" in report


@pytest.mark.parametrize("statement", ["import pinwire", "from pinwire import connect"])
def test_the_package_itself_is_the_top_layer(tmp_path, statement):
    assert len(check(tmp_path, "_api/module.py", statement)) == 1


def test_a_module_in_no_layer_is_reported(tmp_path):
    [report] = check(tmp_path, "stray.py", "")
    assert "no layer" in report


@pytest.mark.parametrize(
    ("suffix", "statement"),
    [
        ("py", "from pinwire._api import first"),
        ("py", "def late(): from pinwire._api.first import name"),
        ("py", "importlib.import_module('pinwire._api.first')"),
        ("pxd", "from pinwire._api.first cimport Name"),
    ],
)
def test_a_cycle_within_a_layer_is_reported(tmp_path, suffix, statement):
    assert check(tmp_path, "_api/first.py", "from pinwire._api.rpc import second") == []
    [report] = check(tmp_path, f"_api/rpc/second.{suffix}", statement)
    assert "cycle" in report and "_api.first" in report and "_api.rpc.second" in report


def test_an_import_for_annotations_alone_makes_no_cycle(tmp_path):
    check(tmp_path, "_api/first.py", "from pinwire._api import second")
    assert check(tmp_path, "_api/second.py", "if TYPE_CHECKING: import pinwire._api.first") == []


def test_a_folder_holds_at_most_16_modules(tmp_path):
    reports = [check(tmp_path, f"_api/module{number}.py", "") for number in range(17)]
    assert not any(reports[:16]) and "17 modules" in reports[16][0]

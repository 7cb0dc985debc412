"""An environment with only the declared dependencies: no framework, compiler or other program."""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
from support import sanitizer
from support.doubles import SONAMES
from support.peers import PATIENCE

import pinwire
from pinwire._util import compiled

PROGRAM = """
import importlib.util, multiprocessing, shutil
import numpy as np
import pinwire

def echo(conn):
    with conn:
        for message in conn:
            conn.send(message)

def check(conn):
    for array in np.arange(3), np.arange(1 << 20):
        conn.send({"array": array})
        assert np.array_equal(conn.recv()["array"], array)

def refusal(function, *args, **keywords):
    try:
        function(*args, **keywords)
    except pinwire.UnavailableError as error:
        return str(error)

if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ["torch", "jax", "cupy", "Cython", "pytest"]))
    assert not shutil.which("cc")
    near, far = pinwire.pair()
    multiprocessing.get_context("spawn").Process(target=echo, args=[far]).start()
    with near:
        check(near)
    with pinwire.listen("tcp://127.0.0.1:0", authkey="key") as listener:
        client = pinwire.connect(listener.address, authkey="key", transport="socket")
        client.send(np.arange(3))
        assert listener.accept().recv().tolist() == [0, 1, 2]
    maps = open("/proc/self/maps").read()
    assert not [name for name in ("libcuda", "libhsa", "libnrt", "libfabric") if name in maps]
    print(refusal(pinwire.listen, "tcp://127.0.0.1:0", authkey="key", transport="fabric"))
    print(refusal(pinwire.empty, 1, device="cuda:0"))
"""
# A build without libfabric's headers has none of that transport's compiled modules.
WITHOUT_FABRIC = (
    "import pinwire._util.finder as finder; finder._INDICES = "
    "{name: index for name, index in finder._INDICES.items() if '.fabric.' not in name}"
)
LOADABLE = """
import contextlib, ctypes, sys
for name in sys.argv[1:]:
    with contextlib.suppress(OSError):
        print(ctypes.CDLL(name)._name)
"""


def dependencies(name):
    """The distributions that pip would install with it."""
    for requirement in importlib.metadata.requires(name) or []:
        if ";" not in requirement:  # not an extra, nor for another platform
            needed = re.match(r"[\w.-]+", requirement)[0]
            yield importlib.metadata.distribution(needed)
            yield from dependencies(needed)


def install(site, with_fabric):
    """Links what a wheel holds. One that was built without libfabric's headers has fewer files."""
    for distribution in dependencies("pinwire"):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    record = site / f"pinwire-{importlib.metadata.version('pinwire')}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(
        importlib.metadata.distribution("pinwire").read_text("METADATA")
    )
    root = Path(pinwire.__file__).parents[1]
    shutil.copytree(root / "pinwire", site / "pinwire")
    shutil.copy(compiled.__file__, site / "pinwire/_util")
    if not with_fabric:
        (site / "without_fabric.pth").write_text(WITHOUT_FABRIC)


@pytest.mark.parametrize("with_fabric", [True, False], ids=["with headers", "without headers"])
def test_an_array_is_sent_and_info_says_what_is_missing_and_why(tmp_path, with_fabric):
    def run(*arguments):
        done = subprocess.run(
            [tmp_path / "bin/python", *arguments],
            env={"PATH": str(tmp_path / "bin"), **sanitizer.VARIABLES},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    venv.create(tmp_path, symlinks=True)
    places = dict.fromkeys(["base", "platbase"], tmp_path)
    install(Path(sysconfig.get_path("platlib", "venv", places)), with_fabric)
    (tmp_path / "program.py").write_text(PROGRAM)
    no_fabric, no_cuda = run("program.py").splitlines()
    report = json.loads(run("-m", "pinwire", "info", "--json"))

    assert report["round_trip"]["state"] == "ok"
    assert report["frameworks"]["facts"] == {"torch": None, "jax": None, "cupy": None}
    libraries = SONAMES | {"libfabric": "libfabric.so.1"}
    present = run("-c", LOADABLE, *libraries.values()).split()  # on the machine itself
    causes = {key: name for key, name in libraries.items() if name not in present}
    if not with_fabric:
        causes["libfabric"] = "built without libfabric's headers"
    for key, cause in causes.items():
        assert report[key]["state"] == "absent"
        assert cause in report[key]["why"] and "install" in report[key]["advice"]
    for key, refusal in ("libfabric", no_fabric), ("cuda", no_cuda):
        assert causes.get(key, "") in refusal

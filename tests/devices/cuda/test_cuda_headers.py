"""Our constants, layouts and signatures, checked by the compiler against NVIDIA's cuda.h."""

import ctypes
import re
import subprocess
from pathlib import Path

from support.doubles import FOLDER
from support.peers import PATIENCE

from pinwire._devices.cuda import calls, driver

INCLUDE = FOLDER.parent / "headers/cuda/nvidia/cu13/include"
DECLARATIONS = (Path(__file__).parents[3] / "src/pinwire/_devices/cuda/calls.pxd").read_text()
POINTERS = re.findall(r"int \(\*(\w+)\)\( ?(.*?) ?\) noexcept", " ".join(DECLARATIONS.split()))


def compile_c(text, *options):
    command = ["cc", f"-I{INCLUDE}", *options, "-xc", "-"]
    text = f"#include <stddef.h>\n#include <cuda.h>\n{text}"
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE)
    assert not done.returncode, done.stderr
    return done.stdout


def prove(claims, preamble=""):
    lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    assert len(lines) > 20
    compile_c("\n".join([preamble, *lines]), "-fsyntax-only")


def prototypes():
    """The types of each call's parameters, by the symbol that the header's macros choose."""
    text = " ".join(compile_c("", "-E", "-P").split())
    found = re.findall(r"CUresult\s+(cu\w+)\(([^)]*)\);", text)
    return {
        name: [re.sub(r"\w+\s*$", "", part) for part in parts.split(",") if part != "void"]
        for name, parts in found
    }


def same_passing(kind, size, is_pointer):
    """Whether the header's type has this size, and is a pointer or not."""
    pointer = f"(__builtin_classify_type(*({kind}*)0) == 5)"
    return f"sizeof({kind}) == {size} && {pointer} == {is_pointer}"


def test_constants():
    constants = [(name, value) for name, value in vars(driver).items() if name.startswith("CU")]
    constants += re.findall(r"(CU\w+) = (\d+)", DECLARATIONS)
    prove(f"{name} == {value}" for name, value in constants)


def test_the_bindings_signatures():
    theirs, claims = prototypes(), []
    for name, ours in driver.SIGNATURES.items():
        for our, kind in zip(ours, theirs[name], strict=True):
            typed = issubclass(our, ctypes._Pointer)
            claims.append(
                same_passing(kind, ctypes.sizeof(our), int(typed or our is ctypes.c_void_p))
            )
            if typed:
                claims.append(f"sizeof(*({kind})0) == {ctypes.sizeof(our._type_)}")
    prove(claims)


def test_the_engines_layouts_and_signatures():
    assert tuple(name for name, _ in POINTERS) == calls.CALLS
    theirs, claims, preamble = prototypes(), [], ""
    for name, body in re.findall(r"cdef struct (CU\w+):\n((?:    .*\n)+)", DECLARATIONS):
        fields = body.replace("\n", ";").replace(" CU", " our_CU")
        preamble += f"typedef struct {{{fields}}} our_{name};\n"
        claims.append(f"sizeof(our_{name}) == sizeof({name})")
        for field in re.findall(r"(\w+)(?:\[\d+\])?\n", body):
            claims.append(f"offsetof(our_{name}, {field}) == offsetof({name}, {field})")
            claims.append(f"sizeof(((our_{name}*)0)->{field}) == sizeof((({name}*)0)->{field})")
    for name, ours in POINTERS:
        for our, kind in zip(filter(None, ours.split(", ")), theirs[name], strict=True):
            claims.append(same_passing(kind, f"sizeof({our})", int(our.endswith("*"))))
            if our.endswith("*") and our != "void*":
                claims.append(f"sizeof(*({kind})0) == sizeof(*({our})0)")
    prove(claims, preamble)

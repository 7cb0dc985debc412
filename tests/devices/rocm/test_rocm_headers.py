"""The bindings against AMD's headers, as the C compiler reads them."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
from support.doubles import FOLDER
from support.peers import PATIENCE

from pinwire._devices.rocm import calls, hip, hsa, streams

ROOT = Path(__file__).parents[3]
DEBIAN = FOLDER.parent / "rocm/usr/include"
NEWER = FOLDER.parent / "rocm/newer/triton/backends/amd/include"
HSA = "#include <hsa/hsa.h>\n#include <hsa/hsa_ext_amd.h>\n"
HIP = "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>\n"
PXD = (ROOT / "src/pinwire/_devices/rocm/calls.pxd").read_text()
HIP_PXD = (ROOT / "src/pinwire/_devices/rocm/streams.pxd").read_text()
FOUR_BYTES = ("int", "unsigned", "uint32_t")


def compile_c(source, folder, flag="-fsyntax-only"):
    command = ["cc", flag, "-isystem", folder, "-I", ROOT / "tests/doubles", "-x", "c", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return done.stdout


def holds(condition):
    return f'_Static_assert({condition}, "");\n'


def shape(kind):
    """A size, and whether it is a pointer. `kind` is of ctypes, or is a type's name in Cython."""
    if kind in (None, "void"):
        return None
    if isinstance(kind, str):
        return 4 if kind in FOUR_BYTES else 8, kind.endswith(("*", "Callback"))
    return ctypes.sizeof(kind), getattr(kind, "_type_", "P") not in tuple("iIlLqQ")


def signature_checks(signatures, includes, folder):
    text, checks = " ".join(re.sub(r"(?m)^#.*", "", compile_c(includes, folder, "-E")).split()), ""
    for name, kinds in signatures.items():
        result, listed = re.search(rf"(\w+ ?\*? ?){name} ?\(([^;]*)\) ?;", text).groups()
        parameters = re.findall(r"(?:\([^)]*\)|[^,(])+", "" if listed == "void" else listed)
        assert len(parameters) == len(kinds) - 1, name
        assert (result.strip() == "void") == (shape(kinds[0]) is None), name
        for declared, kind in zip([f"{result} result", *parameters], kinds, strict=True):
            if shape(kind) is not None:
                size, is_pointer = shape(kind)
                assert is_pointer == bool(
                    re.search(r"\*|callback_t|hip(Event|Stream|Deviceptr)_t", declared)
                ), (name, declared)
                checks += holds(f"sizeof(struct {{ {declared}; }}) == {size}")
    return checks


def compiled_calls(pxd, prefix=""):
    return {
        prefix + name: [result, *filter(None, map(str.strip, listed.split(",")))]
        for result, name, listed in re.findall(r"(?m)^    (\w+) \(\*(\w+)\)\(([^)]*)\)", pxd)
    }


def compiled_constants(pxd):
    return dict(re.findall(r"(?m)^    ([A-Z_]+) = (\w+)", pxd))


def constants(module):
    return {
        name: value
        for name, value in vars(module).items()
        if name[0].isupper() and type(value) is int
    }


@pytest.mark.parametrize("folder", [DEBIAN, NEWER], ids=["debian", "newer"])
def test_the_hsa_bindings(folder):
    values = constants(hsa) | compiled_constants(PXD)
    signatures = hsa.REQUIRED | (hsa.DMABUF if folder == NEWER else {})
    if folder == DEBIAN:
        del values["AMD_SYSTEM_INFO_DMABUF_SUPPORTED"], values["EXT_POINTER_TYPE_RESERVED_ADDR"]
        del values["EXT_POINTER_TYPE_HSA_VMEM"]
    pairs = [*values.items(), *(pair for pair in constants(hsa).items() if pair[0] in values)]
    source = HSA + "".join(holds(f"(int)HSA_{name} == {value}") for name, value in pairs)
    source += signature_checks(signatures, HSA, folder)

    compiled = compiled_calls(PXD, "hsa_")
    assert tuple(compiled) == calls.CALLS and len(values) > len(constants(hsa)) >= 20
    del compiled[hsa.BATCH_COPY]  # which is newer than both sets of headers
    if folder == DEBIAN:
        del compiled[hsa.WAIT_ALL]
    source += signature_checks(compiled, HSA, folder)

    fields = re.findall(r"    (.*)\n", re.search(r"PointerInfo:\n((?: .*\n)+)", PXD)[1])
    source += f"struct ours {{ {'; '.join(fields)}; }};\n"
    for name, _ in hsa.PointerInfo._fields_:
        field = getattr(hsa.PointerInfo, name)
        for struct in ("hsa_amd_pointer_info_t", "struct ours"):
            source += holds(f"offsetof({struct}, {name}) == {field.offset}")
            source += holds(f"sizeof((({struct} *)0)->{name}) == {field.size}")
    words = re.search(r"words\[(\d+)\]", PXD)[1]
    compile_c(source + holds(f"sizeof(hsa_amd_ipc_memory_t) == 4 * {words}"), folder)


def test_the_hip_bindings():
    source = HIP + signature_checks(hip.REQUIRED, HIP, DEBIAN)
    assert tuple(compiled_calls(HIP_PXD)) == streams.CALLS
    source += signature_checks(compiled_calls(HIP_PXD), HIP, DEBIAN)
    for name, value in (constants(hip) | compiled_constants(HIP_PXD)).items():
        known = f"HIP_{name}" if "ATTRIBUTE" in name else f"hip{name.title().replace('_', '')}"
        source += holds(f"{known} == {value}")
    compile_c(source, DEBIAN)


def test_the_doubles_newer_declarations():
    same = holds("SYSTEM_INFO_DMABUF_SUPPORTED == HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED")
    same += holds("POINTER_TYPE_VMEM == HSA_EXT_POINTER_TYPE_HSA_VMEM")
    compile_c(f'#include "rocm/state.h"\n{same}', NEWER)

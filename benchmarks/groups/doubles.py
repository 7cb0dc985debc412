"""Driver calls and memory in device transfers, counted on the doubles. No copy is timed here."""

import ctypes
import dataclasses
import random

import numpy as np

from benchmarks.groups import gpu
from benchmarks.harness.checks import check, expect, filled
from benchmarks.harness.peers import PINWIRE, ROOT
from benchmarks.harness.rows import KIB, MIB, Entry, Group, Row, up_to

DOUBLED = dataclasses.replace(
    PINWIRE,
    variables=(
        ("LD_LIBRARY_PATH", str(ROOT / "build" / "doubles")),
        ("PYTHONPATH", str(ROOT / "tests")),  # for the frameworks' stand-ins
    ),
)
SONAMES = {"cuda": "libcuda.so.1", "rocm": "libhsa-runtime64.so.1"}
SETTING_UP = (
    *("cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2", "cuMemImportFromShareableHandle"),
    *("cuMemHostAlloc", "cuMemHostRegister_v2", "cuMemAlloc_v2"),
    *("hsa_amd_ipc_memory_create", "hsa_amd_ipc_memory_attach"),
    *("hsa_amd_memory_lock", "hsa_amd_memory_pool_allocate", "hipMalloc"),
)
TENSORS, TENSOR_BYTES, SEGMENTS = 18_432, KIB, 9
BOUNCE = 4 * MIB


def counter(kind):
    """Only a double has this symbol, so a real driver is never counted by mistake."""
    count = ctypes.CDLL(SONAMES[kind]).double_count
    count.restype = ctypes.c_long
    return lambda *names: sum(count(name.encode()) for name in names)


def place(array, device):
    import pinwire

    if device == "cpu":
        return array
    with pinwire.memory.open_domain(device) as domain:
        tensor = pinwire.empty(array.shape, array.dtype, device=device)
        domain.copy(tensor, array)
    return tensor


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.numpy()


def steady(link, count, kind, origin, goal):
    """Small and large messages, into targets and into new arrays."""
    conn, tally = link.conn, counter(kind)
    device = origin if link.first else goal
    arrays = [place(filled(size, link.first), device) for size in (KIB, 8 * MIB)]

    def rounds(count):
        for array in arrays * count:
            if link.first:
                conn.send(array)
                conn.send(array)
            else:
                conn.recv_into(array)
                check(on_host(conn.recv(device=goal)), 1)
        return tally(*SETTING_UP)

    before = rounds(2)
    expect(before or device == "cpu")
    calls = rounds(count) - before
    check(on_host(arrays[1]), 1)
    return {"calls": calls}


def model(link, count, kind):
    """`syncs` is how many more waits all the tensors take than one for each segment."""
    conn, tally, size = link.conn, counter(kind), TENSORS * TENSOR_BYTES // SEGMENTS
    segments = [place(filled(size, seed * link.first), kind) for seed in range(1, SEGMENTS + 1)]

    def move(step):
        tensors = [one[at : at + step] for one in segments for at in range(0, size, step)]
        random.Random(0).shuffle(tensors)  # neighbours could be copied as one
        before = np.array([tally("syncs"), tally("calls")])
        conn.send(tensors) if link.first else conn.recv_into(tensors)
        return np.array([tally("syncs"), tally("calls")]) - before

    move(TENSOR_BYTES)  # which maps the segments
    many, calls = move(TENSOR_BYTES).tolist()
    for seed, segment in enumerate(segments, 1):
        check(segment.numpy(), seed)
    syncs, mappings = many - int(move(size)[0]), conn.stats()["ipc_cache"]["misses"] / SEGMENTS
    return {"syncs": syncs, "mappings": mappings, "calls": calls * 500 / TENSORS}


def scattered_rows(link, count, kind):
    """`syncs` is how many more waits all the rows take than nine."""
    tally, data = counter(kind), filled(100_000 * 64, 1).reshape(-1, 64)
    array = place(data * link.first, kind)
    with link.window(array) as remote:
        if link.first:
            return {}

        def read(rows):
            before = np.array([tally("syncs"), tally("calls")])
            remote.read(array[: len(rows)], rows)
            return np.array([tally("syncs"), tally("calls")]) - before

        rows = np.random.default_rng(0).permutation(len(data))
        read(rows[::-1])
        few, many = read(rows[:9] // 2 * 2), read(rows)
        expect(np.array_equal(array.numpy(), data[rows]))
    return {"syncs": int(many[0] - few[0]), "calls": int(many[1]) * 500 / len(rows)}


def in_one_piece(link, count, kind, permuted):
    """Tensors that lie end to end, or one that is permuted alike on both ends."""
    from support.producers import Producer

    tally, memory = counter(kind), place(filled(2000 * 576, link.first), kind)
    if permuted:
        message = Producer(kind + ":0", memory.address, 2000, 64, 3, 3, strides=(576, 1, 192, 64))
    else:
        message = [memory[at : at + 576] for at in range(0, memory.nbytes, 576)]
    before = tally("copies")
    link.conn.send(message) if link.first else link.conn.recv_into(message)
    copies = tally("copies") - before
    check(memory.numpy(), 1)
    return {"copies": copies}


def cupy_on(kind):
    from support import gear, stand_ins

    gear.user_of(f"{kind}:0")  # the library that a framework would have loaded
    return stand_ins.cupy(kind)


def framework_arrays(link, count, kind):
    """CuPy's arrays, small and large, into targets and into new arrays."""
    conn, tally, cupy = link.conn, counter(kind), cupy_on(kind)
    memory = [place(filled(size, link.first), kind) for size in (KIB, 8 * MIB)]
    before = tally("device_waits")
    for array in [cupy.from_dlpack(one) for one in memory] * count:
        if link.first:
            conn.send(array)
            conn.isend(array).wait()
        else:
            conn.recv_into(array)
            expect(type(conn.recv()) is cupy.ndarray)
    waits = tally("device_waits") - before
    check(memory[1].numpy(), 1)
    return {"waits": waits}


def inspection(link, count, kind):
    whole = cupy_on(kind).from_dlpack(place(filled(2 * TENSORS * 64, 1), kind))
    return gpu.inspection(link, count, [whole[at : at + 64] for at in range(0, whole.size, 128)])


def shared_host(link, count, kind, upload):
    """The bytes of 8 MiB that the device did not copy from or to the shared array itself."""
    import pinwire

    tally, size = counter(kind), 8 * MIB
    array = place(filled(size, link.first), kind)
    if upload == link.first:
        array = pinwire.empty(size, "uint8")
        array[:] = filled(size, link.first)
    for _ in range(2):
        before = tally("in_place")
        link.conn.send(array) if link.first else link.conn.recv_into(array)
    check(on_host(array), 1)
    return {} if link.first else {"bytes": size - (tally("in_place") - before)}


def buffers(link, count, origin, goal):
    """Device and pinned memory beyond the array, after 256 MiB."""
    tally, size = counter("cuda"), 256 * MIB
    device = origin if link.first else goal
    if device == "managed":
        from cuda.bindings import driver

        array = managed(driver, size)
    else:
        array = place(filled(size, link.first), device)

    def held():
        return tally("bytes") + BOUNCE * tally("pins")

    before = held()
    link.conn.send(array) if link.first else link.conn.recv_into(array)
    extra = held() - before
    if not link.first:
        check(on_host(array), 1)
    link.barrier()
    return {"bytes": extra}


def managed(driver, size):
    """Memory that a peer cannot map."""
    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    address = int(driver.cuMemAllocManaged(size, 1)[1])
    data = filled(size, 1)
    driver.cuMemcpyHtoD(address, data.ctypes.data, size)
    interface = {"version": 2, "shape": (size,), "typestr": "|u1", "data": (address, False)}
    return type("Managed", (), {"__cuda_array_interface__": interface})()


def row(name, title, work, figure, limit, text, count=1, **arguments):
    entry = Entry(DOUBLED, work, **arguments)
    settings = {"count": count, "rounds": 1, "new_processes": True}
    return Row(name, title, entry, up_to(limit, text), figure=figure, **settings)


ROWS = [
    row(
        f"steady-{origin}-{goal}",
        f"Opens, pins and allocations in 80 transfers, {origin} to {goal}",
        *(steady, "calls", 0, "0", 20),
        kind=kind,
        origin=origin,
        goal=goal,
    )
    for kind in SONAMES
    for origin, goal in ((kind, kind), (kind, "cpu"), ("cpu", kind))
]
ROWS += [
    row(f"{figure}-{kind}", f"18,432 {kind} tensors: {title}", model, figure, *limit, kind=kind)
    for kind in SONAMES
    for figure, title, limit in (
        ("mappings", "mappings for each allocation", (1, "1")),
        ("syncs", "more waits than for 9", (0, "0")),
    )
]
ROWS += [
    row(
        f"buffers-{origin}-{goal}",
        f"Bounce and staging memory for 256 MiB, {origin} to {goal}",
        *(buffers, "bytes", limit * MIB, f"{limit} MiB"),
        origin=origin,
        goal=goal,
    )
    for origin, goal, limit in (("cuda", "cpu", 8), ("cpu", "cuda", 8), ("managed", "cuda", 40))
]
ROWS += [
    row(f"{name}-{figure}-{kind}", f"{what}: {title}", work, figure, *limit, kind=kind)
    for kind in SONAMES
    for name, what, work, figure, title, limit in (
        ("model", f"18,432 {kind} tensors", model, "calls", "driver calls for each 500", (1, "1")),
        ("rows", f"100,000 {kind} rows", scattered_rows, "calls", "calls for each 500", (1, "1")),
        (
            "rows",
            f"100,000 {kind} rows",
            scattered_rows,
            "syncs",
            "more waits than for 9",
            (0, "0"),
        ),
    )
]
ROWS += [
    row(f"{name}-{kind}", title, in_one_piece, "copies", 1, "1", kind=kind, permuted=permuted)
    for kind in SONAMES
    for name, title, permuted in (
        ("joined", f"Copies for 2,000 {kind} tensors that lie end to end", False),
        ("permuted", f"Copies for a dense permuted {kind} array", True),
    )
]
ROWS += [
    row(f"{name}-{kind}", title.format(kind), *details, kind=kind)
    for kind in SONAMES
    for name, title, *details in (
        (
            "device-waits",
            "Device-wide waits for CuPy's {} arrays",
            framework_arrays,
            "waits",
            0,
            "0",
            5,
        ),
        (
            "inspect-cupy",
            "The processor's time to inspect a {} array",
            inspection,
            "seconds",
            2e-6,
            "2 µs",
            5,
        ),
    )
]
ROWS += [
    row(f"shared-{name}-{kind}", title, shared_host, "bytes", 0, "0", kind=kind, upload=upload)
    for kind in SONAMES
    for name, title, upload in (
        ("upload", f"Host copies from a shared array to {kind}", True),
        ("download", f"Host copies from {kind} to a shared array", False),
    )
]
GROUPS = [Group("doubles", "Device transfers, counted on the doubles", ROWS)]

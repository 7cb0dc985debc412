"""Driver calls and memory in device transfers, counted on the doubles. No time is taken here."""

import ctypes
import dataclasses
import random

import numpy as np

from benchmarks.harness.checks import check, expect, filled
from benchmarks.harness.peers import PINWIRE, ROOT
from benchmarks.harness.rows import KIB, MIB, Entry, Group, Row, up_to

DOUBLED = dataclasses.replace(
    PINWIRE, variables=(("LD_LIBRARY_PATH", str(ROOT / "build" / "doubles")),)
)
SONAMES = {"cuda": "libcuda.so.1", "rocm": "libhsa-runtime64.so.1"}
SETTING_UP = (
    *("cuIpcGetMemHandle", "cuIpcOpenMemHandle_v2", "cuMemImportFromShareableHandle"),
    *("cuMemHostAlloc", "cuMemHostRegister_v2", "cuMemAlloc_v2"),
    *("hsa_amd_ipc_memory_create", "hsa_amd_ipc_memory_attach"),
    *("hsa_amd_memory_lock", "hsa_amd_memory_pool_allocate"),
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
        tensor = domain.allocate(array.nbytes)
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
        before = tally("syncs")
        conn.send(tensors) if link.first else conn.recv_into(tensors)
        return tally("syncs") - before

    many = move(TENSOR_BYTES)
    for seed, segment in enumerate(segments, 1):
        check(segment.numpy(), seed)
    syncs = many - move(size)
    return {"syncs": syncs, "mappings": conn.stats()["ipc_cache"]["misses"] / SEGMENTS}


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
GROUPS = [Group("doubles", "Device transfers, counted on the doubles", ROWS)]

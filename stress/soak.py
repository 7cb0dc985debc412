"""Mixed traffic for a long time, after which neither process may hold more than it did."""

import argparse
import ctypes
import gc
import itertools
import mmap
import os
import statistics
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
from support import leaks
from support.stage import MIB, status_bytes

import pinwire
from pinwire._memory.host import allocation
from pinwire.memory import open_domain
from stress import caps, wires
from stress.traffic import ROW, ROWS, WINDOW, Letter

PATIENCE = 60
BATCH = 25  # messages on each connection in a lap
LEAST_LAPS = 32  # enough for one descriptor in each to show
SLACK = {"memory": 4 * MIB, "descriptors": 8, "mappings": 24, "threads": 0}
PROVIDER_LEAK = 3 << 10  # bytes that libfabric 1.17 keeps of each connection; 2.6 keeps none


def holdings(trim):
    if trim:
        gc.collect()
        allocation.trim()
        ctypes.CDLL(None).malloc_trim(0)
    # The reaper thread starts at whichever lap first needs it, and then stays.
    reaper_to_come = "pinwire-reap" not in leaks.native_threads()
    return {
        "memory": status_bytes("RssAnon") + status_bytes("RssShmem"),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
        "threads": len(os.listdir("/proc/self/task")) + reaper_to_come,
    }


def give(conn, lap):
    remote = conn.open_window(conn.recv(timeout=PATIENCE))
    for number in range(BATCH):
        letter = Letter(lap, number)
        if letter.kind == "window":
            remote.write(WINDOW, letter.rows, letter.rows, timeout=PATIENCE)
        # Tags never repeat, so that nothing kept for each one goes unseen.
        tag = lap * BATCH + number
        conn.send(letter.written()[1], tag, copy=letter.copy, sync=letter.sync, timeout=PATIENCE)
    assert conn.call("echo", lap, timeout=PATIENCE) == lap
    with suppress(pinwire.RemoteError):
        conn.call("divide", 0, timeout=PATIENCE)
    assert conn.irecv(2**90 + lap).cancel()
    with suppress(TimeoutError):
        conn.send(WINDOW, 2**91 + lap, timeout=0.001)
    conn.send(None, 2**92, timeout=PATIENCE)


def take(conn, lap):
    rows = np.zeros((ROWS, ROW), np.uint8)
    conn.on("echo", lambda value: value)
    conn.on("divide", lambda value: 1 / value)
    with conn.expose(rows, writable=True) as window:
        conn.send(window.key, timeout=PATIENCE)
        for number in range(BATCH):
            letter, tag = Letter(lap, number), lap * BATCH + number
            if letter.in_place:
                message = conn.recv_into(letter.blank()[1], tag, timeout=PATIENCE).value
            else:
                message = conn.recv(tag, timeout=PATIENCE)
            assert letter.matches(message), f"wrong bytes in lap {lap}"
            if letter.kind == "window":
                assert np.array_equal(rows[letter.rows], WINDOW[letter.rows])
        conn.recv(2**92, timeout=PATIENCE)


def run_side(pipe, places, serves, trim):
    """In each lap, every transport's lasting connection is used, and so is a new one."""
    with ExitStack() as stack:
        domain = open_domain()
        if serves:
            listeners = [stack.enter_context(pinwire.listen(at, **how)) for at, how in places]
            openers = [lambda one=one: one.accept(PATIENCE) for one in listeners]
        else:
            openers = [lambda at=at, how=how: pinwire.connect(at, **how) for at, how in places]
        lasting = [stack.enter_context(opener()) for opener in openers]
        while (lap := pipe.recv()) is not None:
            work = take if serves == lap % 2 else give
            for conn, opener in zip(lasting, openers, strict=True):
                work(conn, lap)
                with opener() as fresh:
                    work(fresh, lap)
            with mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE) as memory:
                domain.register(memory).close()
            pipe.send(holdings(trim))


def judge(name, samples, fabrics):
    """Compares the second quarter, when the caches are full, with the last."""
    quarter, flat = len(samples) // 4, True
    for what, slack in SLACK.items():
        values = [sample[what] for sample in samples]
        early, late = map(statistics.median_low, (values[quarter : 2 * quarter], values[-quarter:]))
        if what == "memory":
            slack += PROVIDER_LEAK * fabrics * 2 * quarter
        grew = late > early + slack
        print(f"{name} {what}: {early:,} then {late:,}, at most {max(values):,}" + " GREW" * grew)
        flat &= not grew
    return flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--pause", type=float, default=0.5, help="seconds between laps")
    parser.add_argument("--wires", nargs="+", choices=wires.EVERY, default=wires.TRANSPORTS)
    parser.add_argument("--trim", action="store_true", help="for runs too short to fill the heaps")
    arguments = parser.parse_args()
    caps.cap(arguments.seconds + 2 * PATIENCE)
    with ExitStack() as stack:
        places = [stack.enter_context(wires.reserve(name)) for name in arguments.wires]
        sides = [caps.fork(run_side, places, serves, arguments.trim) for serves in (True, False)]
        end, samples = time.monotonic() + arguments.seconds, []
        for lap in itertools.count():
            finished = time.monotonic() > end and lap >= LEAST_LAPS
            for _, pipe in sides:
                pipe.send(None if finished else lap)
            if finished:
                break
            samples.append([pipe.recv() for _, pipe in sides])
            time.sleep(arguments.pause)
        for process, _ in sides:
            process.join(PATIENCE)
            assert process.exitcode == 0
    opened = len(samples) * len(places)
    print(f"{2 * BATCH * opened:,} messages and {opened:,} connections on", *arguments.wires)
    fabrics = sum(name.startswith("fabric") for name in arguments.wires)
    by_side = zip(("listener", "connector"), zip(*samples, strict=True), strict=True)
    verdicts = [judge(name, own, fabrics) for name, own in by_side]
    raise SystemExit(not all(verdicts))


if __name__ == "__main__":
    main()

"""Promise 8: a Python thread keeps running while others pin, transfer, add peers and close."""

import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.peers import PATIENCE, Wire, in_thread
from support.stage import MIB, pattern, same

import pinwire
from pinwire.memory import open_domain

PINNED = 4096 * MIB
MOST_WORK = 0.15  # CPU seconds between two ticks; pinning alone takes several times that


class Ticker:
    """Wakes every millisecond, and notes the most CPU time that one worker used between ticks.

    Unlike the length of a gap, that stays small when a busy machine stops both threads.
    """

    def __init__(self):
        self.clocks, self.ticks, self.most_work = {}, 0, 0.0
        self.stopped = threading.Event()

    def watch_this_thread(self):
        self.clocks[time.pthread_getcpuclockid(threading.get_ident())] = time.thread_time()

    def run(self):
        while not self.stopped.wait(0.001):
            self.ticks += 1
            for clock, before in list(self.clocks.items()):
                self.clocks[clock] = time.clock_gettime(clock)
                self.most_work = max(self.most_work, self.clocks[clock] - before)


def pin():
    """All at once, or in as many turns as the limit on locked memory needs."""
    with open_domain(cache="no") as domain:
        size = min(PINNED, (domain.caps.max_registration or 2 * PINNED) // 2)
        # Pages that are only read are all the kernel's one page of zeros.
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
        for _ in range(min(PINNED // size, 1024)):
            with domain.register(memory) as region:
                assert domain.unpack_key(region.pack_key()).length == size


def transfer(near, far, source, enough):
    target = np.zeros_like(source)
    while True:
        sending = near.isend(source)
        far.recv_into(target, timeout=PATIENCE)
        sending.wait(PATIENCE)
        if enough.is_set():
            return target


def add_and_close_peers(wire, listener, source, enough):
    while True:
        with pinwire.connect(listener.address, **wire.options) as client:
            with listener.accept(PATIENCE) as server:
                client.send("hello")
                assert server.recv(timeout=PATIENCE) == "hello"
                server.irecv(1)  # closing has this to end,
                server.isend(source[: 16 * MIB])  # and this to finish
                arriving = client.irecv()
            # The last bytes may still be in the client's kernel, so the client closes afterwards.
            assert same(arriving.wait(PATIENCE), source[: 16 * MIB])
        if enough.is_set():
            return


@pytest.mark.parametrize("transport", ["shm", "socket"])
def test_a_ticker_keeps_going_beside_pinning_transfers_and_new_peers(cleanup, transport):
    wire = Wire(cleanup, transport)
    ticker, enough, source = Ticker(), threading.Event(), pattern(256 * MIB)
    (near, far), listener = wire.pair(), wire.listen()
    with ThreadPoolExecutor(3, initializer=ticker.watch_this_thread) as pool:
        ticking = in_thread(ticker.run)
        try:
            moving = pool.submit(transfer, near, far, source, enough)
            meeting = pool.submit(add_and_close_peers, wire, listener, source, enough)
            pool.submit(pin).result(2 * PATIENCE)
            enough.set()
            arrived = moving.result(PATIENCE)
            meeting.result(PATIENCE)
            ticks = ticker.ticks
            time.sleep(0.01)  # a tick that is due sees the last of the work
        finally:
            enough.set()
            ticker.stopped.set()
            ticking.result(PATIENCE)  # before the workers' clocks go
    assert same(arrived, source)
    assert ticks > 20
    assert ticker.most_work < MOST_WORK

"""A request in plain Python, with no operation, as collectives make them."""

import asyncio
import os
import threading
import time
from concurrent.futures import Future

import pytest
from support.loops import on_both_loops, started
from support.peers import PATIENCE, eventually, in_thread

import pinwire
from pinwire._api.aio import reactor


class Source:
    def __init__(self, cleanup):
        self.fd = os.eventfd(0)
        cleanup.callback(os.close, self.fd)

    def fileno(self):
        return self.fd


class Plain(pinwire.Request):
    def __init__(self, source):
        self.source, self.future = source, Future()

    def finish(self, value):
        self.future.set_result(value)
        os.eventfd_write(self.source.fd, 1)

    def wait(self, timeout=None):
        return self.future.result(timeout)

    def _ready(self):
        return self.future.done()

    def _source(self):
        return self.source


def test_wait_sleeps_on_its_source(wire, cleanup):
    request, idle = Plain(Source(cleanup)), wire.pair()[0].irecv()
    assert pinwire.wait([idle, request], 0.01) == []
    waiter = in_thread(pinwire.wait, [idle, request])
    assert eventually(lambda: any(request.source.fd in known for known in watched_descriptors()))
    time.sleep(0.01)
    request.finish(5)
    assert waiter.result(PATIENCE) == [request]


def watched_descriptors():
    for name in os.listdir("/proc/self/fdinfo"):
        if os.path.exists(path := f"/proc/self/fdinfo/{name}"):
            with open(path) as file:
                yield [int(line.split()[1]) for line in file if line.startswith("tfd:")]


def test_wait_all_passes_on_what_is_left_of_its_timeout(wire, cleanup):
    request, (a, b) = Plain(Source(cleanup)), wire.pair()
    a.send("native")
    requests = [b.irecv(), request]
    with pytest.raises(TimeoutError):
        pinwire.wait_all(requests, 0.01)
    timer = threading.Timer(0.01, request.finish, ["plain"])
    timer.start()
    assert pinwire.wait_all(requests) == ["native", "plain"]
    timer.join()


@on_both_loops
async def test_requests_that_share_a_source_are_awaited(cleanup):
    source = Source(cleanup)
    requests = [Plain(source), Plain(source)]
    tasks = [await started(reactor.result_of(request)) for request in requests]
    requests[0].finish(0)
    assert await tasks[0] == 0 and not tasks[1].done()
    requests[1].finish(1)
    assert await asyncio.wait_for(tasks[1], PATIENCE) == 1

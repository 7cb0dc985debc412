"""Whoever closes, and however a process exits normally, the sends are delivered or it raises."""

import asyncio
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest
from support.peers import PATIENCE, Wire, eventually, in_thread
from support.stage import within

import pinwire
from pinwire import aio

LARGE = np.arange(200_000)


@pytest.fixture(params=["shm", "socket"])
def wire(request, cleanup):
    return Wire(cleanup, request.param)


def read_until_closed(conn):
    with conn:
        conn.recv()


def test_no_closer_returns_before_the_send_is_delivered(wire):
    near, far = wire.pair()
    reader = in_thread(read_until_closed, near)
    near.isend(LARGE)
    time.sleep(0.05)
    closers = [in_thread(near.close), in_thread(near.close)]
    closers.append(in_thread(lambda: asyncio.run(aio.Connection(near).close())))
    assert isinstance(reader.exception(PATIENCE), pinwire.ClosedError)
    with pytest.raises(TimeoutError, match="1 of its sends"):
        near.close(0.05)
    assert not any(closer.done() for closer in closers)
    assert [np.array_equal(message, LARGE) for message in far] == [True]
    assert [closer.result(PATIENCE) for closer in closers] == [None] * 3


def test_a_close_raises_if_the_peer_dies_before_it_has_the_send(wire):
    near, child = wire.spawn(lambda conn: time.sleep(600))
    near.isend(LARGE)
    closer = in_thread(near.close)
    assert eventually(lambda: near.closed)
    child.kill()
    assert isinstance(closer.exception(PATIENCE), pinwire.PeerLostError)


EXITS = {
    "a handler from before the import": """
        import atexit
        atexit.register(lambda: conn.isend(numpy.arange(200_000)))
        {connect}
        """,
    "an error that the program survived": """
        {connect}
        import code, io
        sys.stderr = io.StringIO()
        code.InteractiveInterpreter().runsource("1 / 0")
        conn.isend(numpy.arange(200_000))
        """,
    "a thread that outlives the main one": """
        {connect}
        import threading
        threading.Timer(0.1, conn.isend, [numpy.arange(200_000)]).start()
        """,
    "a dropped connection": """
        {connect}
        conn.isend(numpy.arange(200_000))
        del conn
        """,
    "both ends of other pairs in one process": """
        {connect}
        pairs = [pinwire.pair() for _ in range(8)]
        for first, second in pairs:
            second.poll(), first.isend(numpy.arange(200_000)), second.isend(numpy.arange(200_000))
        conn.isend(numpy.arange(200_000))
        """,
}


@pytest.mark.parametrize("name", EXITS)
def test_a_normal_exit_delivers(wire, name):
    listener = wire.listen()
    connect = f"import numpy, pinwire, sys; conn = pinwire.connect(sys.argv[1], **{wire.options})"
    code = textwrap.dedent(EXITS[name]).format(connect=connect)
    with subprocess.Popen([sys.executable, "-c", code, listener.address]) as child:
        try:
            with within(20), listener.accept(PATIENCE) as conn:
                time.sleep(0.3)
                assert [np.array_equal(message, LARGE) for message in conn] == [True]
                assert child.wait(PATIENCE) == 0
        finally:
            child.kill()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_end_notices_that_its_creator_was_killed(tmp_path, method):
    script = tmp_path / "main.py"
    script.write_text(
        textwrap.dedent(
            f"""
            import multiprocessing, os, time, pinwire
            def work(conn):
                try:
                    conn.recv(timeout=20)
                except Exception as error:
                    print(type(error).__name__, flush=True)
            if __name__ == "__main__":
                near, far = pinwire.pair()
                multiprocessing.get_context({method!r}).Process(target=work, args=[far]).start()
                time.sleep(0.5)
                os.kill(os.getpid(), 9)
            """
        )
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert done.stdout == "PeerLostError\n"

"""As with TCP, a listener whose GIL is held is waited for beyond Dask's timeout for connecting."""

import asyncio
import multiprocessing

import dask
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.core import FatalCommClosedError
from support.dask_comms import ANY_PORT, KEY, KEY_SETTING, awaited, extra_info
from support.stage import hold_gil

TIMEOUT = 1.0


@pytest.fixture(params=["no-key", "tls"])
def kind(request, monkeypatch, cleanup):
    cleanup.enter_context(dask.config.set({"distributed.comm.timeouts.connect": TIMEOUT}))
    if request.param == "no-key":
        return "shm"
    for name, value in ("AUTHKEY", KEY), ("TRANSPORT", "socket"), ("ENCRYPT", "yes"):
        monkeypatch.setenv(f"PINWIRE_{name}", value)
    return request.param


class BusyListener:
    """A process that echoes, but holds its GIL until `release`."""

    def __init__(self, cleanup, wire):
        self._near, self._far = map(cleanup.enter_context, multiprocessing.Pipe())
        self.child = wire.fork(lambda: asyncio.run(self._serve()))
        self.address = self._near.recv()

    async def _serve(self):
        async def echo(comm):
            await comm.write(await comm.read())
            await comm.close()

        async with listen(ANY_PORT, echo) as listener:
            self._far.send(listener.contact_address)
            hold_gil(self._far.fileno())
            await asyncio.Event().wait()

    def release(self):
        self._near.send(None)

    async def outlast_timeout(self):
        """Returns a task that is still connecting, although Dask's timeout has passed."""
        connecting = asyncio.create_task(connect(self.address))
        await asyncio.wait([connecting], timeout=1.2 * TIMEOUT)
        assert not connecting.done(), connecting
        return connecting


@pytest.fixture
def busy(cleanup, wire, kind):
    return BusyListener(cleanup, wire)


@awaited
async def test_the_comm_opens_once_the_gil_is_free(busy, kind):
    connecting = await busy.outlast_timeout()
    busy.release()
    comm = await connecting
    assert not comm.closed() and comm.extra_info == extra_info(kind)
    await comm.write("hello")
    assert await comm.read() == "hello"
    await comm.close()


@awaited
async def test_the_wait_ends_if_the_listener_dies(busy):
    connecting = await busy.outlast_timeout()
    busy.child.kill()
    with pytest.raises(
        CommClosedError, match=f"^cannot connect to {busy.address}: nothing listens"
    ):
        await connecting


@pytest.mark.parametrize("kind", ["tls"], indirect=True)
@awaited
async def test_a_wrong_key_is_still_fatal(busy):
    with dask.config.set({KEY_SETTING: "another"}):
        connecting = await busy.outlast_timeout()
        busy.release()
        with pytest.raises(FatalCommClosedError, match="another authkey"):
            await connecting

"""Runs a test that is a coroutine under asyncio and under uvloop."""

import asyncio
import functools
import inspect

import pytest
import uvloop

from support.peers import PATIENCE

uvloop.new_event_loop().close()  # libuv keeps a pipe from its first loop on


def on_both_loops(test):
    """The test also fails if the loop logs an error, such as one from a callback."""

    @functools.wraps(test)
    def run(new_loop, **arguments):
        errors = []
        with asyncio.Runner(loop_factory=new_loop) as runner:
            runner.get_loop().set_exception_handler(lambda _, context: errors.append(context))
            runner.run(asyncio.wait_for(test(**arguments), 2 * PATIENCE))
        assert errors == []

    extra = inspect.Parameter("new_loop", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([extra, *inspect.signature(test).parameters.values()])
    loops = [asyncio.new_event_loop, uvloop.new_event_loop]
    return pytest.mark.parametrize("new_loop", loops, ids=["asyncio", "uvloop"])(run)


async def started(awaitable):
    """A task that has run up to its first wait."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0)
    return task

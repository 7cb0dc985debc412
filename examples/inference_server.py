"""An asyncio inference server with 64 clients: 16 KiB requests, and a matrix product for each.

The server is one task for each connection. Arrays arrive with their dtype and shape, so neither
side has a wire format to keep. The clients share a second process.
"""

import argparse
import asyncio
import multiprocessing
import os
import time

import numpy as np

from pinwire import aio

CLIENTS = 64
REQUEST = (16, 256)  # 16 KiB of float32


def whole_numbers(seed, shape):
    """Sums of these are exact, so an answer can be checked bit for bit."""
    return np.random.default_rng(seed).integers(-8, 8, shape).astype(np.float32)


WEIGHTS = whole_numbers(0, (256, 16))


async def answer(conn):
    async with conn:
        async for features in conn:
            await conn.send(features @ WEIGHTS)


async def serve(address, clients):
    """Ends when that many clients have come and gone."""
    with aio.listen(address) as listener:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(clients):
                tasks.create_task(answer(await listener.accept()))


async def infer(conn, features):
    await conn.send(features)
    return await conn.recv()


async def client(address, number, requests):
    features = whole_numbers(1 + number, REQUEST)
    async with await aio.connect(address) as conn:
        for request in range(requests):
            features[0, 0] = request  # no answer is like the last
            assert np.array_equal(await infer(conn, features), features @ WEIGHTS)


async def crowd(address, requests):
    await asyncio.gather(*(client(address, number, requests) for number in range(CLIENTS)))


def run_server(address):
    asyncio.run(serve(address, CLIENTS))


def main(requests):
    address = f"shm://inference-{os.getpid()}"
    server = multiprocessing.Process(target=run_server, args=[address], daemon=True)
    server.start()
    start = time.perf_counter()
    asyncio.run(crowd(address, requests))
    rate = CLIENTS * requests / (time.perf_counter() - start)
    server.join()

    assert server.exitcode == 0
    print(f"{CLIENTS * requests:,} answers to {CLIENTS} clients checked, {rate:,.0f} a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="make 20 requests each, not 2,000")
    main(requests=20 if parser.parse_args().small else 2000)

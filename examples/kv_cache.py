"""A KV cache goes from prefill to decode: 32 layers, 32,768 shuffled blocks of 32 KiB in all.

Prefill exposes its pools once, and then only says which blocks hold a prompt. Decode fetches
them into its own free blocks by one `read`. Prefill is killed on the way and started again.
"""

import argparse
import multiprocessing
import os
import time

import numpy as np

import pinwire

LAYERS = 32
BLOCK = (2, 16, 4, 128)  # keys and values, tokens, heads, head size: 32 KiB of float16


def make_pools(blocks):
    """Any arrays would do. A peer maps shared ones once, and then copies straight from them."""
    return [pinwire.empty((blocks, *BLOCK), "float16") for _ in range(LAYERS)]


def attention(prompt, layer, blocks):
    """Stands in for the model: bits that depend on the prompt, the layer and the position."""
    starts = (prompt * LAYERS + layer) * 1031 + np.arange(blocks)
    ramp = np.arange(np.prod(BLOCK), dtype=np.uint16)
    return np.add.outer(starts.astype(np.uint16), ramp).reshape(blocks, *BLOCK)


def prefill(address, blocks):
    pools, random = make_pools(blocks), np.random.default_rng()
    with pinwire.listen(address) as listener, listener.accept() as conn:
        conn.send(conn.expose(pools).key)
        for prompt in conn:  # asking for the next prompt frees the last one's blocks
            rows = random.permutation(blocks)
            for layer, pool in enumerate(pools):
                pool.view(np.uint16)[rows] = attention(prompt, layer, blocks)
            conn.send(rows)


class Decoder:
    def __init__(self, address, blocks):
        self.address, self.pools, self.connections = address, make_pools(blocks), 0
        self.connect()

    def connect(self):
        self.conn = pinwire.connect(self.address)  # retries until prefill is up
        self.remote = self.conn.open_window(self.conn.recv())  # a key lasts for one connection
        self.connections += 1

    def fetch(self, prompt, local_rows):
        """Puts the prompt's cache in those blocks of every layer, and returns the read's time."""
        while True:
            try:
                self.conn.send(prompt)
                rows = self.conn.recv()
                start = time.perf_counter()
                self.remote.read(self.pools, rows, local_rows)
                return time.perf_counter() - start
            except pinwire.PeerLostError:  # the blocks may be half filled, so ask again
                self.conn.close()
                self.connect()


def main(blocks, prompts=4):
    address = f"shm://kv-cache-{os.getpid()}"

    def start_prefill():
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=prefill, args=[address, blocks], daemon=True)
        process.start()
        return process

    process = start_prefill()
    decoder, random, times = Decoder(address, blocks), np.random.default_rng(0), []
    for prompt in range(prompts):
        if prompt == prompts // 2:  # decode is not told
            process.kill()
            process.join()
            process = start_prefill()
        local_rows = random.permutation(blocks)
        times.append(decoder.fetch(prompt, local_rows))
        for layer, pool in enumerate(decoder.pools):
            wanted = attention(prompt, layer, blocks)
            assert np.array_equal(pool.view(np.uint16)[local_rows], wanted)
    decoder.conn.close()
    process.join()

    assert decoder.connections == 2 and process.exitcode == 0
    reads = ", ".join(f"{seconds * 1e3:.1f}" for seconds in times)
    print(f"{prompts} caches of {LAYERS * blocks:,} blocks checked, over a restart: {reads} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use 16 blocks a layer, not 1,024")
    main(blocks=16 if parser.parse_args().small else 1024)

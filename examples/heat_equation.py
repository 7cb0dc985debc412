"""The heat equation in two processes, each with a 256³ block of float64, and a halo exchange.

The field is a ring, cut along its last axis, so no two cells of a face are neighbours in memory.
The faces are sent and filled as plain slices, with no packing. The result must equal, bit for
bit, that of one process.
"""

import argparse
import multiprocessing
import statistics
import time

import numpy as np

import pinwire

UP, DOWN = 1, 2  # tags: which way round the ring a face goes
INNER = np.s_[1:-1, 1:-1, 1:-1]


def halo_transfers(conn, block):
    """The same four faces move at every step, so they are prepared once."""
    return [
        conn.recv_init(block[1:-1, 1:-1, 0], UP),
        conn.recv_init(block[1:-1, 1:-1, -1], DOWN),
        conn.send_init(block[1:-1, 1:-1, -2], UP),
        conn.send_init(block[1:-1, 1:-1, 1], DOWN),
    ]


def exchange(transfers):
    """Both sides send first, so all four transfers are started before any is awaited."""
    pinwire.wait_all(pinwire.start_all(transfers))


def diffuse(block):
    """One explicit step. The walls that the ring does not join stay at zero."""
    total = block[:-2, 1:-1, 1:-1] + block[2:, 1:-1, 1:-1]
    total += block[1:-1, :-2, 1:-1]
    total += block[1:-1, 2:, 1:-1]
    total += block[1:-1, 1:-1, :-2]
    total += block[1:-1, 1:-1, 2:]
    total *= 0.1
    block[INNER] *= 0.4
    block[INNER] += total


def initial(rank, size):
    return np.random.default_rng(rank).random((size, size, size))


def solve(conn, rank, size, steps):
    """Returns this process's half of the field, and the median time of an exchange."""
    block, times = np.pad(initial(rank, size), 1), []
    transfers = halo_transfers(conn, block)
    for _ in range(steps):
        conn.send(None)  # only so that the clock leaves out the other's computing
        conn.recv(0)
        start = time.perf_counter()
        exchange(transfers)
        times.append(time.perf_counter() - start)
        diffuse(block)
    return block[INNER], statistics.median(times)


def solve_alone(size, steps):
    block = np.pad(np.concatenate([initial(0, size), initial(1, size)], axis=2), 1)
    for _ in range(steps):
        block[:, :, 0], block[:, :, -1] = block[:, :, -2], block[:, :, 1]
        diffuse(block)
    return block[INNER]


def second(conn, size, steps):
    with conn:
        conn.send(solve(conn, 1, size, steps)[0])


def main(size, steps=10):
    near, far = pinwire.pair()
    process = multiprocessing.Process(target=second, args=[far, size, steps])
    process.start()
    far.close()
    field = np.empty((size, size, 2 * size))
    with near:
        field[:, :, :size], seconds = solve(near, 0, size, steps)
        near.recv_into(field[:, :, size:])
    process.join()

    assert np.array_equal(field, solve_alone(size, steps))
    print(f"Two {size}³ blocks checked after {steps} steps, {seconds * 1e6:.0f} µs an exchange")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use blocks of 32³")
    main(size=32 if parser.parse_args().small else 256)

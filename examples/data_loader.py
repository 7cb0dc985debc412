"""A data loader: 8 workers collate 36 MiB batches into shared memory, and one of them is killed.

A batch is written once, into an array from the worker's Pool. The trainer gets a view of it, and
dropping that view gives the array back. A dead worker's batches go to the others.
"""

import argparse
import multiprocessing
import time
from collections import deque
from contextlib import suppress

import numpy as np

import pinwire

AHEAD = 2  # batches that each worker has on order


def work(conn, dataset, batch_size):
    pool = pinwire.Pool((batch_size, *dataset[0].shape), dataset[0].dtype, count=AHEAD)
    with conn:
        for indices in conn:
            images = pool.get()  # waits while the trainer holds them all
            np.stack([dataset[index] for index in indices], out=images)
            conn.send({"images": images, "indices": indices}, copy=False)


class Loader:
    def __init__(self, dataset, batch_size, workers):
        self.workers = {}  # processes, by connection
        context = multiprocessing.get_context("fork")  # so that they share the dataset
        for _ in range(workers):
            near, far = pinwire.pair()
            process = context.Process(target=work, args=[far, dataset, batch_size], daemon=True)
            process.start()
            far.close()
            self.workers[near] = process

    def load(self, batches):
        """Yields a batch for each list of indices, in the order in which they are ready."""
        waiting = deque(batches)
        ordered = {conn: deque() for conn in self.workers}
        while waiting or any(ordered.values()):
            if not ordered:
                raise RuntimeError("every worker has died")
            for conn, orders in ordered.items():
                while waiting and len(orders) < AHEAD:
                    orders.append(waiting.popleft())
                    with suppress(pinwire.PeerLostError):  # recv reports it too
                        conn.send(orders[-1])
            for conn in pinwire.wait(list(ordered)):
                try:
                    batch = conn.recv()
                except pinwire.PeerLostError:  # comes after the batches that it finished
                    waiting.extend(ordered.pop(conn))
                    self._retire(conn)
                else:
                    ordered[conn].popleft()
                    yield batch

    def close(self):
        for conn in list(self.workers):
            self._retire(conn)

    def _retire(self, conn):
        conn.close()  # which ends the worker's loop
        self.workers.pop(conn).join()


def main(image_shape, batch_size, count, workers=8):
    random = np.random.default_rng(0)
    dataset = random.random((2 * batch_size, *image_shape), np.float32)
    batches = [random.permutation(len(dataset))[:batch_size].tolist() for _ in range(count)]

    loader, seen = Loader(dataset, batch_size, workers), []
    start = time.perf_counter()
    for batch in loader.load(batches):
        for image, index in zip(batch["images"], batch["indices"], strict=True):
            assert np.array_equal(image, dataset[index])
        seen.append(batch["indices"])
        if len(seen) == count // 4:
            next(iter(loader.workers.values())).kill()
    rate = count / (time.perf_counter() - start)

    assert sorted(seen) == sorted(batches), "each batch must come exactly once"
    assert len(loader.workers) == workers - 1
    loader.close()
    size = batch["images"].nbytes / 2**20
    print(f"{count} batches of {size:g} MiB checked, {rate:.0f} a second, with one worker killed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use small images")
    if parser.parse_args().small:
        main(image_shape=(3, 32, 32), batch_size=16, count=200)
    else:
        main(image_shape=(3, 256, 256), batch_size=48, count=200)

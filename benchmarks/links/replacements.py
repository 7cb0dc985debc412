"""`multiprocessing` and what stands in for it. One process of each starts its own children."""

import concurrent.futures
import multiprocessing

from benchmarks.links.base import Link


class Standard(Link):
    def open(self):
        self.context = multiprocessing.get_context("fork")
        self.executor_class = concurrent.futures.ProcessPoolExecutor

    def queue(self, maxsize, item_size):
        return self.context.Queue(maxsize)


class Pinwire(Standard):
    def open(self):
        import pinwire.multiprocessing as mp

        self.context, self.executor_class = mp.get_context("fork"), mp.ProcessPoolExecutor


class FasterFifo(Standard):
    def queue(self, maxsize, item_size):
        """Its bound is in bytes."""
        import faster_fifo

        queue = faster_fifo.Queue(maxsize * (item_size + 300))
        # A get that has to enlarge this raises `Empty` if another consumer is quicker.
        queue.reallocate_msg_buffer(item_size + 5000)
        return queue

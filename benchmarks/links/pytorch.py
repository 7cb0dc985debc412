"""PyTorch's two ways to move a model's tensors between processes."""

import multiprocessing

import torch
import torch.distributed as dist
import torch.multiprocessing  # teaches pickle to send shared tensors as handles

from benchmarks.links.base import Link
from benchmarks.links.sockets import Pipe

BUCKET = 64  # tensors


def _buckets(tensors):
    values = list(tensors.values())
    return [values[start : start + BUCKET] for start in range(0, len(values), BUCKET)]


class Multiprocessing(Pipe):
    """Two shared buckets, one being packed while the other is unpacked.

    Sharing each tensor by itself would take a descriptor and a mapping apiece.
    """

    def open(self):
        multiprocessing.current_process().authkey = self.folder.encode()  # as in a parent and child
        super().open()

    def copy_model(self, tensors):
        buckets, conn = _buckets(tensors), self.conn
        if self.first:
            like = buckets[0][0]
            shared = like.new_empty((2, BUCKET, *like.shape)).share_memory_()
            conn.send(shared)
        else:
            shared = conn.recv()
        slots = [half.unbind() for half in shared]
        for number, bucket in enumerate(buckets):
            slot = slots[number % 2][: len(bucket)]
            if self.first:
                if number >= 2:
                    conn.recv_bytes()
                torch._foreach_copy_(slot, bucket)
                conn.send_bytes(b"")
            else:
                conn.recv_bytes()
                torch._foreach_copy_(bucket, slot)
                if number < len(buckets) - 2:
                    conn.send_bytes(b"")


class Gloo(Link):
    def open(self):
        store = dist.FileStore(self.path("gloo"), 2)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)

    def close(self):
        dist.destroy_process_group()

    def copy_model(self, tensors):
        post = dist.group.WORLD.send if self.first else dist.group.WORLD.recv
        for bucket in _buckets(tensors):
            for request in [post([tensor], 1 - self.rank, 0) for tensor in bucket]:
                request.wait()

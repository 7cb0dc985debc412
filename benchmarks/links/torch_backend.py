"""`torch.distributed` on pinwire's back end."""

import torch.distributed as dist

import pinwire.torch  # noqa: F401 (registers the back end)
from benchmarks.links.pytorch import Gloo


class Backend(Gloo):
    def open(self):
        store = dist.FileStore(self.path("store"), 2)
        dist.init_process_group("pinwire", store=store, rank=self.rank, world_size=2)

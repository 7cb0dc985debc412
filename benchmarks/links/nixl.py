"""NIXL on host memory, through UCX."""

from contextlib import contextmanager

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config

from benchmarks.links.base import Link


class Nixl(Link):
    @contextmanager
    def reader(self, shape, shared, rows, local_rows):
        (count, size), array = shape, np.empty(shape, np.uint8)
        # Its progress thread would spin between turns, so the owner polls on the clock instead.
        agent = nixl_agent(str(self.rank), nixl_agent_config(enable_prog_thread=False, backends=[]))
        agent.create_backend("UCX", {"ucx_error_handling_mode": "none"})
        memory = agent.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")
        metadata, address = self.exchange((agent.get_agent_metadata(), array.ctypes.data))
        other = agent.add_remote_agent(metadata)

        def prepared(name, start):
            blocks = np.zeros((count, 3), np.uint64)
            blocks[:, 0], blocks[:, 1] = start + size * np.arange(count), size
            return agent.prep_xfer_dlist(name, blocks, "DRAM")

        def serve():
            while not agent.get_new_notifs():
                pass

        def read():
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise RuntimeError(f"the transfer ended as {state}")

        handles = []
        if not self.first:
            ours, theirs = prepared("NIXL_INIT_AGENT", array.ctypes.data), prepared(other, address)
            indices = local_rows.astype(np.int32), rows.astype(np.int32)
            request = agent.make_prepped_xfer("READ", ours, indices[0], theirs, indices[1], b"done")
            handles = [request, ours, theirs]
        yield array, serve if self.first else read
        for handle in handles:
            handle.release()
        agent.remove_remote_agent(other)
        self.barrier()
        agent.deregister_memory(memory)

"""One process of a peer. Between turns it is parked in a blocking read, and uses no CPU."""

import importlib
import os
import sys
import traceback
from multiprocessing.connection import Client


def serve(control, folder, index):
    control.send(index)
    link_name, cores = control.recv()
    os.sched_setaffinity(0, cores)  # before any library starts a thread

    def meet(value):
        control.send(("meet", value))
        return control.recv()

    module, name = link_name.split(":")
    link = getattr(importlib.import_module(f"benchmarks.links.{module}"), name)(index, folder, meet)
    link.open()
    control.send(("done", {}))
    while order := control.recv():
        work, count, arguments = order
        control.send(("done", work(link, count, **arguments)))
    link.close()


def main(folder, index=None):
    index = index or os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
    control = Client(os.path.join(folder, "control"))
    try:
        serve(control, folder, int(index))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # a normal exit would wait for the other process in MPI_Finalize


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A local Dask cluster with one argument changed: its workers exchange chunks by shared memory.

The same work runs on `protocol="pinwire"` and on Dask's TCP. docs/dask.md starts a cluster on
several hosts.
"""

import argparse
import time

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait


def column_sums(protocol, side):
    """Cuts a matrix of rows into columns, so that each worker needs the other's chunks."""
    cluster = LocalCluster(
        protocol=protocol, n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster):
        rows = da.random.default_rng(0).integers(100, size=(side, side), chunks=(side // 4, side))
        wait(rows := rows.persist())
        start = time.perf_counter()
        wait(columns := rows.rechunk((side, side // 4)).persist())
        seconds = time.perf_counter() - start
        sums = columns.sum(axis=0).compute()
        assert np.array_equal(sums, rows.sum(axis=0).compute()), "a rechunk must change no value"
        return sums, seconds


def main(side):
    ours, our_seconds = column_sums("pinwire", side)
    theirs, their_seconds = column_sums("tcp", side)
    assert np.array_equal(ours, theirs), "the protocol must not change the result"
    size = side * side * 8 / 2**20
    print(f"A rechunk of {size:g} MiB checked: {our_seconds:.2f} s, and on TCP {their_seconds:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use a small matrix")
    main(side=1024 if parser.parse_args().small else 8192)

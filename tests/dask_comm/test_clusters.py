"""Whole clusters of real processes: on this host, and on two with workers that fail."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, wait
from support.dask_comms import KEY, extra_info
from support.hosts import FAR, NEAR, with_hosts
from support.peers import PATIENCE, eventually

SCHEDULER = f"pinwire://{NEAR}:8786"
SETTINGS = {
    "socket": {},
    "tls": {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "true"},
    "fabric": {"PINWIRE_PROVIDER": "tcp;ofi_rxm"},
}

LOCAL_CLUSTER = """
    import subprocess, sys
    import numpy as np
    from distributed import Client, LocalCluster

    if __name__ == "__main__":
        cluster = LocalCluster(protocol="pinwire", n_workers=1, dashboard_address="127.0.0.1:0")
        client = Client(cluster)
        assert client.scheduler_comm.comm.extra_info["transport"] == "shm"
        client.restart()
        array = np.arange(2**21)
        assert (client.submit(np.negative, client.scatter(array)).result() == -array).all()
        visit = "import sys, distributed; print(distributed.Client(sys.argv[1]).nthreads().keys())"
        subprocess.run([sys.executable, "-c", visit, cluster.scheduler_address], check=True)
"""


def test_a_local_cluster_needs_no_key_and_may_be_left_open_at_exit(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(LOCAL_CLUSTER))
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert ran.returncode == 0 and "Traceback" not in ran.stderr, ran.stderr
    assert "pinwire://127.0.0.1:" in ran.stdout  # another program of this user has connected


@pytest.fixture
def hosts():
    return {}


def run_dask(*arguments):
    """Turns a forked child into the `dask` command."""
    program = Path(sys.executable).with_name("dask")
    os.execv(program, [program, *arguments, "--dashboard-address", "127.0.0.1:0"])


@pytest.mark.parametrize("setting", SETTINGS)
@with_hosts
def test_the_result_is_right_though_one_worker_is_killed_and_one_cut_off(hosts, setting, tmp_path):
    os.environ |= SETTINGS[setting] | {
        "DASK_DISTRIBUTED__COMM__PINWIRE__AUTHKEY": KEY,
        "DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "3s",
        "DASK_TEMPORARY_DIRECTORY": str(tmp_path),
    }
    dask.config.refresh()
    hosts.wire.fork(run_dask, "scheduler", "--protocol", "pinwire", "--host", NEAR)
    places = {"near": hosts.wire, "killed": hosts, "cut": hosts}
    worker = "worker", SCHEDULER, "--no-nanny", "--nthreads", "1", "--name"
    children = {name: place.fork(run_dask, *worker, name) for name, place in places.items()}

    async def transports(dask_worker):
        found = {}
        for name, address in addresses.items():
            comm = await dask_worker.rpc.connect(address)
            found[name] = comm.extra_info
            dask_worker.rpc.reuse(address, comm)
        return found

    def fetches_from(name):
        sources = client.run(
            lambda dask_worker: list(dask_worker.state.in_flight_workers),
            workers=[addresses["near"]],
        )
        return addresses[name] in sources[addresses["near"]]

    def block(seed):
        return np.random.default_rng(seed).integers(1000, size=(1024, 1024))

    with Client(SCHEDULER, timeout=2 * PATIENCE) as client:
        client.wait_for_workers(3, 2 * PATIENCE)
        workers = client.scheduler_info()["workers"]
        addresses = {worker["name"]: address for address, worker in workers.items()}
        assert [workers[addresses[name]]["host"] for name in places] == [NEAR, FAR, FAR]
        (seen,) = client.run(transports, workers=[addresses["cut"]]).values()
        assert seen == dict(zip(places, map(extra_info, [setting, "shm", "shm"]), strict=True))

        # Each far worker holds half of the matrix, and the near one needs all of it.
        owners = [addresses[name] for name in ("killed", "cut", "cut", "killed")]
        blocks = [
            client.submit(block, seed, workers=owner, allow_other_workers=True)
            for seed, owner in enumerate(owners)
        ]
        wait(blocks)
        # At this rate the transfers would take 13 s, so both faults come in the middle of one.
        hosts.on_far("tc qdisc add dev wire root tbf rate 20mbit burst 32k latency 50ms")
        total = client.submit(
            lambda a, b, c, d: np.block([[a, b], [c, d]]).sum(axis=0), *blocks, workers="near"
        )
        assert eventually(lambda: fetches_from("killed") and fetches_from("cut"))
        children["killed"].kill()
        assert eventually(lambda: addresses["killed"] not in client.nthreads())
        assert fetches_from("cut")
        hosts.cut()

        matrix = np.block([[block(0), block(1)], [block(2), block(3)]])
        assert (total.result(25) == matrix.sum(axis=0)).all()  # before the default peer_timeout
        assert eventually(lambda: list(client.nthreads()) == [addresses["near"]])
        parts = [da.from_delayed(one, (1024, 1024), int) for one in blocks]
        x = da.block([parts[:2], parts[2:]])
        assert (x + x.T).sum().compute() == 2 * matrix.sum()

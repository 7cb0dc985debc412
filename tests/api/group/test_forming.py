"""How a group forms: under launchers, and beside processes that do not belong in it."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import jobs
from support.peers import KEY, PATIENCE, eventually, in_thread, unique_address

import pinwire
from pinwire._wireup import launcher

PROGRAM = """
import numpy as np, pinwire
with pinwire.group(timeout=30) as world:
    total = world.allreduce(np.array([world.rank + 1]))[0]
    print(f"rank {world.rank} of {world.size} has {total}\\n", end="")
"""
MPI = Path(__file__).parents[3] / "build"


def free_address():
    with pinwire.listen("tcp://127.0.0.1:0", authkey=KEY) as listener:
        return listener.address


def join(cleanup, *args, **keywords):
    future = in_thread(pinwire.group, *args, **{"timeout": PATIENCE} | keywords)
    cleanup.callback(lambda: future.exception(PATIENCE) or future.result().close())
    return future


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"],
        [MPI / "openmpi/bin/mpiexec", "-n", "2", "--allow-run-as-root", "--oversubscribe"],
        [MPI / "mpich/bin/mpiexec", "-n", "2", "-launcher", "fork", "-hosts", "127.0.0.1"],
    ],
    ids=["torchrun", "openmpi", "mpich"],
)
def test_a_launcher_is_enough(command):
    if command[0] == sys.executable:
        command = [*command, "--master-addr", "127.0.0.1"]
        command += ["--master-port", free_address().rpartition(":")[2]]
    environment = os.environ | {"LD_LIBRARY_PATH": ""}  # the MPIs bring their own libfabric
    done = subprocess.run(
        [*command, sys.executable, "-c", PROGRAM],
        capture_output=True,
        text=True,
        timeout=100,
        env=environment,
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["rank 0 of 2 has 3", "rank 1 of 2 has 3"]


SRUN = "SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_JOB_ID=7"


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (f"{SRUN} SLURM_NNODES=1", "1 4 shm://group-"),
        (f"{SRUN} SLURM_NNODES=2 SLURM_STEP_NUM_NODES=1 PMI_RANK=1 PMI_SIZE=4", "1 4 shm://group-"),
        (f"{SRUN} SLURM_NNODES=2 MASTER_ADDR=head MASTER_PORT=100", "1 4 tcp://head:101"),
        (f"{SRUN} SLURM_NNODES=1 PINWIRE_ADDRESS=shm://mine", "1 4 shm://mine"),
        (f"{SRUN} RANK=5 WORLD_SIZE=8 MASTER_ADDR=::1 MASTER_PORT=9", "5 8 tcp://[::1]:10"),
        (f"{SRUN} SLURM_NNODES=2", "pass address=, set PINWIRE_ADDRESS"),
        ("", "pass rank= and size="),
        ("RANK=one WORLD_SIZE=2", "RANK must be an integer; got 'one'"),
        ("RANK=2 WORLD_SIZE=2", "rank must be from 0 to 1"),
        ("RANK=0 WORLD_SIZE=4097", "size must be from 1 to 4096"),
    ],
)
def test_the_defaults_come_from_the_environment(monkeypatch, variables, wanted):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    try:
        rank, size, address, _ = launcher.resolve(None, None, None)
    except ValueError as error:
        assert wanted in str(error)
    else:
        assert f"{rank} {size} {address}".startswith(wanted)


def test_a_group_of_one_needs_no_address_and_one_over_tcp_needs_a_key():
    with pinwire.group(rank=0, size=1) as alone:
        assert alone.allgather("x") == ["x"] and alone.shrink().size == 1
    with pytest.raises(ValueError, match="PINWIRE_AUTHKEY"):
        pinwire.group("tcp://127.0.0.1:9", 1, 2)


def test_those_that_do_not_belong_are_told_why_and_stall_nobody(cleanup):
    address = free_address()
    root = join(cleanup, address, 0, 3, authkey=KEY)
    twins = [join(cleanup, address, 1, 3, authkey=KEY) for _ in range(2)]
    assert eventually(lambda: any(twin.done() for twin in twins))
    first, second = sorted(twins, key=lambda twin: twin.done())
    with pytest.raises(ValueError, match="rank 1 came twice"):
        second.result()
    with pytest.raises(ValueError, match="rank 2 has the size 4, and rank 0 has 3"):
        pinwire.group(address, 2, 4, authkey=KEY)
    with pytest.raises(ValueError, match="rank 2 has transport=socket, and rank 0 has auto"):
        pinwire.group(address, 2, 3, authkey=KEY, transport="socket")
    with pytest.raises(pinwire.AuthError):
        pinwire.group(address, 2, 3, authkey="another")
    with pytest.raises(OSError, match="did it come twice"):
        pinwire.group(address, 0, 3, authkey=KEY)
    cleanup.enter_context(socket.create_connection(("127.0.0.1", int(address.split(":")[2]))))
    silent, chatty = (pinwire.connect(address, authkey=KEY) for _ in range(2))
    cleanup.callback(silent._abort)
    cleanup.callback(chatty._abort)
    chatty.send({"rank": 2})
    groups = [
        one.result(PATIENCE) for one in (root, first, join(cleanup, address, 2, 3, authkey=KEY))
    ]
    assert pinwire.wait_all([one.iallgather(one.rank) for one in groups]) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("impatient", [0, 1])
def test_the_timeout_names_the_ranks_that_never_came(cleanup, impatient):
    address = unique_address()
    timeouts = [0.5, PATIENCE] if impatient == 0 else [1.5, 0.5]
    for future in [join(cleanup, address, rank, 4, timeout=timeouts[rank]) for rank in range(2)]:
        with pytest.raises(pinwire.GroupTimeoutError, match="ranks 2 and 3 did not") as caught:
            future.result(PATIENCE)
        assert caught.value.ranks == (2, 3)
    with pytest.raises(pinwire.GroupTimeoutError) as caught:
        pinwire.group(address, 1, 2, timeout=0.05)
    assert caught.value.ranks == (0,)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_while_the_group_forms_is_reported(cleanup, wire, victim):
    address = unique_address()
    child = wire.fork(pinwire.group, address, victim, 3)
    survivor = join(cleanup, address, 1 - victim, 3)
    threads = Path(f"/proc/{child.pid}/task")
    assert eventually(
        lambda: "pinwire-alive\n" in [one.read_text() for one in threads.glob("*/comm")]
    )
    assert eventually(lambda: "pinwire-group" in Path("/proc/self/maps").read_text())
    child.kill()
    with pytest.raises(pinwire.PeerLostError) as caught:
        survivor.result(PATIENCE)
    assert caught.value.ranks == (victim,)


@pytest.mark.parametrize("kind", ["name", "file", "tcp"])
def test_groups_can_form_again_and_again_at_one_address(wire, tmp_path, kind):
    address = {"name": unique_address(), "file": tmp_path / "door", "tcp": free_address()}[kind]

    def check(rank):
        for turn in range(4):
            with pinwire.group(address, rank, 3, timeout=PATIENCE, authkey=KEY) as group:
                assert group.allgather(turn) == [turn] * 3 and group.stats()["hosts"] == 1

    for child in [wire.fork(check, rank) for rank in range(3)]:
        child.finish()
    assert list(tmp_path.iterdir()) == []


def test_pickling_needs_every_rank_to_allow_it(cleanup):
    def check(group):
        assert group.broadcast(ValueError("x")).args == ("x",)

    jobs.run(cleanup, 2, check, allow_pickle=True)
    address = unique_address()
    futures = [join(cleanup, address, rank, 2, allow_pickle=rank == 0) for rank in range(2)]
    with pytest.raises(TypeError, match="allow_pickle"):
        futures[0].result(PATIENCE).broadcast(ValueError("x"))

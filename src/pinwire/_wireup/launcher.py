"""A group's rank, size and address, from its arguments or from the launcher's variables."""

import hashlib
import ipaddress
import os
import socket
import struct
from typing import NamedTuple

from pinwire._util.integers import read_integer
from pinwire._util.interrupts import suppress
from pinwire._util.unpatched import Socket
from pinwire._wireup.tcp_address import HostAddress
from pinwire._wireup.unix_address import Address, Where, parse

MAX_RANKS = 4096


class Launcher(NamedTuple):
    """The names of its variables. Of several for one thing, the first that is set counts."""

    rank: str
    size: tuple[str, ...]
    local_size: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    job: tuple[str, ...] = ()  # all of these together tell the job from others on its host


# One launcher can run inside another, as torchrun does under srun, so the innermost comes first.
LAUNCHERS = (
    Launcher(
        "RANK",
        ("WORLD_SIZE",),
        ("LOCAL_WORLD_SIZE",),
        job=("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    ),
    Launcher(
        "OMPI_COMM_WORLD_RANK",
        ("OMPI_COMM_WORLD_SIZE",),
        ("OMPI_COMM_WORLD_LOCAL_SIZE",),
        job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    Launcher("PMI_RANK", ("PMI_SIZE",), ("MPI_LOCALNRANKS",)),
    Launcher(
        "SLURM_PROCID",
        ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        hosts=("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
        job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    ),
)


class Placement(NamedTuple):
    rank: int
    size: int
    address: Address | HostAddress
    is_public: bool  # other hosts may have to reach this one, whatever the address resolves to here


def resolve(address: Where | None, rank: object, size: object) -> Placement:
    launchers = [one for one in LAUNCHERS if _text(one.rank)]
    launcher = launchers[0] if launchers else LAUNCHERS[0]
    number = _number(launcher.rank) if rank is None else _read_argument(rank, "rank")
    count = _number(*launcher.size) if size is None else _read_argument(size, "size")
    if number is None or count is None:
        raise ValueError(
            f"a group needs its {'rank' if number is None else 'size'}: pass rank= and size=, set "
            "RANK and WORLD_SIZE, or start the program with torchrun, mpiexec or srun"
        )
    if not 1 <= count <= MAX_RANKS:
        raise ValueError(f"size must be from 1 to {MAX_RANKS}; got {count}")
    if not 0 <= number < count:
        raise ValueError(
            f"rank must be from 0 to {count - 1}, as the size is {count}; got {number}"
        )
    if address is None:
        address = _text("PINWIRE_ADDRESS") or None
    if address is not None:
        where = parse(address)
        if isinstance(where, HostAddress) and where.port == 0 and count > 1:
            raise ValueError(f"the other ranks cannot find {where}: give a port that is not 0")
        return Placement(number, count, where, isinstance(where, HostAddress) and _is_public(where))
    if count == 1:
        return Placement(0, 1, Address(f"group-{os.urandom(12).hex()}"), False)
    # srun sets PMI_RANK too, and says only in its own variables where the ranks run.
    for one in launchers:
        if _number(*one.size) == count and (
            _number(*one.local_size) == count or _number(*one.hosts) == 1
        ):
            return Placement(number, count, Address(f"group-{_job_of(one)}"), False)
    host, port = _text("MASTER_ADDR"), _number("MASTER_PORT")
    if not host or port is None:
        raise ValueError(
            "a group needs the address of its rank 0: pass address=, set PINWIRE_ADDRESS, or set "
            "MASTER_ADDR and MASTER_PORT"
        )
    where = parse((host, port + 1))
    assert isinstance(where, HostAddress)
    has_other_hosts = (_number(*launcher.local_size) or count) < count
    return Placement(number, count, where, has_other_hosts or _is_public(where))


def _is_public(address: HostAddress) -> bool:
    with suppress(ValueError):
        return not ipaddress.ip_address(address.host).is_loopback
    return address.host.lower() != "localhost"


def _job_of(launcher: Launcher) -> str:
    words = [_text(name) for name in launcher.job]
    if not any(words):
        words = [str(_launcher_pid())]
    return hashlib.sha256(repr([os.geteuid(), *words]).encode()).hexdigest()[:24]


def _launcher_pid() -> int:
    """MPICH names no job, but its ranks each have a socket to the one process that started them."""
    with suppress(OSError), Socket(fileno=os.dup(_number("PMI_FD") or -1)) as sock:
        return int(
            struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        )
    return os.getppid()


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _number(*names: str) -> int | None:
    for name in names:
        if text := _text(name):
            with suppress(ValueError):
                return int(text)
            raise ValueError(f"{name} must be an integer; got {text!r:.100}")
    return None


def _read_argument(value: object, name: str) -> int:
    """Takes digits too, since programs often pass on their own arguments."""
    if not isinstance(value, str):
        return read_integer(value, name)
    with suppress(ValueError):
        return int(value)
    raise TypeError(f"{name} must be an integer; got {value!r:.100}")

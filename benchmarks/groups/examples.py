"""The six examples, each beside what it would replace."""

from benchmarks.examples import cameras, halo, inference, kv, loader, weights
from benchmarks.harness.peers import (
    GLOO,
    ICEORYX2,
    MPICH,
    NIXL,
    OPEN_MPI,
    PINWIRE,
    PINWIRE_TORCH,
    PLAIN,
    PYZMQ,
    Peer,
)
from benchmarks.harness.rows import GIB, MIB, Entry, Group, Row, Target, at_most

BOTH_CORES = ((0, 1),)  # one process, whose children do the work

# Spares libzmq the page faults of a new mapping for each frame.
KEEP_FREED_MEMORY = ("MALLOC_MMAP_THRESHOLD_", str(32 * MIB)), ("MALLOC_TRIM_THRESHOLD_", str(GIB))

# These make their own connections.
DATA_LOADER = Peer("DataLoader", "base:Link", ("torch",))
PLAIN_ZMQ = Peer("pyzmq", "base:Link", PYZMQ.packages, variables=KEEP_FREED_MEMORY)
PLAIN_ICEORYX2 = Peer("iceoryx2", "base:Link", ICEORYX2.packages, ICEORYX2.environment)


def loader_row(side=256):
    return Row(
        "data-loader",
        "36 MiB batches from 8 workers",
        Entry(PLAIN, loader.load_pinwire, side=side),
        at_most(0.5),
        {
            f"DataLoader, prefetch {prefetch}": Entry(
                DATA_LOADER, loader.load_torch, side=side, prefetch=prefetch
            )
            for prefetch in (1, 2)
        },
        placement=BOTH_CORES,
        count=64,
        rounds=3,
    )


def weights_row(size="FULL"):
    return Row(
        "weight-sync",
        "100 million float32 parameters",
        Entry(PINWIRE_TORCH, weights.sync_pinwire, size=size),
        at_most(0.5),
        {
            f"gloo, {limit} MiB buckets": Entry(
                GLOO, weights.sync_gloo, size=size, limit=limit * MIB
            )
            for limit in (1, 25)
        },
        count=3,
        rounds=5,
    )


def kv_row(blocks=1024):
    return Row(
        "kv-cache",
        "32 layers, 32,768 shuffled blocks of 32 KiB",
        Entry(PINWIRE, kv.read_pinwire, blocks=blocks),
        Target("ratio ≤ 1/3", lambda figure, ratio: ratio <= 1 / 3),
        {"NIXL": Entry(NIXL, kv.read_nixl, blocks=blocks)},
        count=2,
        rounds=3,
    )


def cameras_row(shape=(1080, 1920, 3)):
    def entry(peer, library):
        return Entry(peer, cameras.film, library=library, shape=shape)

    return Row(
        "cameras",
        "Four 1080p cameras, three readers",
        entry(PLAIN, cameras.Pinwire),
        at_most(1.0),
        {
            "pyzmq": entry(PLAIN_ZMQ, cameras.Zmq),
            "iceoryx2": entry(PLAIN_ICEORYX2, cameras.Iceoryx),
        },
        placement=BOTH_CORES,
        count=30,
        rounds=5,
    )


def halo_row(size=256):
    return Row(
        "halo",
        "Two strided faces each way",
        Entry(PINWIRE, halo.halo_pinwire, size=size),
        at_most(0.9),
        {
            f"{peer.name}, {idiom}": Entry(peer, work, size=size)
            for peer in (OPEN_MPI, MPICH)
            for idiom, work in (("datatypes", halo.halo_datatypes), ("packed", halo.halo_packed))
        },
        count=5,
        rounds=5,
    )


def inference_row(loops):
    return Row(
        f"inference-{loops}",
        f"On {loops}",
        Entry(PLAIN, inference.infer_pinwire, loops=loops),
        at_most(0.5),
        {"zmq.asyncio": Entry(PLAIN_ZMQ, inference.infer_zmq, loops=loops)},
        count=100,
        rounds=7,
    )


# A table each, since they share no rival. The one name selects them all.
GROUPS = [
    Group("examples", "The data loader: time for a batch", [loader_row()]),
    Group("examples", "Weight sync: time for a step's update", [weights_row()]),
    Group("examples", "The KV cache: time to hand it over", [kv_row()]),
    Group("examples", "The cameras: CPU time of all processes for a frame", [cameras_row()]),
    Group("examples", "The heat equation on 256³ blocks: time for an exchange", [halo_row()]),
    Group(
        "examples",
        "The inference server with 64 clients: time for a request",
        [inference_row("asyncio"), inference_row("uvloop")],
    ),
]

"""libfabric's software providers, on loopback."""

from benchmarks.groups.arrays import echo
from benchmarks.harness.peers import Peer
from benchmarks.harness.rows import MIB, Entry, Group, Row, at_most, size_text, slug, up_to

LINKS = {"tcp": "Native", "tcp;ofi_rxm": "Rxm"}
LONGER = 10  # fi_pingpong connects on the clock, so its turns are this many times as long
TOOL = Peer("fi_pingpong", "base:Link")


def pinwire_on(provider):
    return Peer("pinwire", f"fabric:{LINKS[provider]}", ("pinwire",))


def tool(link, count, provider, size):
    from benchmarks.links.fabric import fi_pingpong

    seconds = fi_pingpong(link, provider, size, LONGER * count)
    return {"seconds": seconds, "elapsed": 2 * count * seconds}


def registrations(link, count):
    """Of one array that is sent and received again and again."""
    before = link.conn.stats()["registration_cache"]["misses"]
    figures = echo(link, count, MIB)
    return figures | {"count": link.conn.stats()["registration_cache"]["misses"] - before}


GROUPS = [
    Group(
        "fabric",
        "libfabric on loopback: one way, echoed",
        [
            *(
                Row(
                    f"{LINKS[provider].lower()}-{slug(size)}",
                    f"{size_text(size)}, {provider}",
                    Entry(pinwire_on(provider), echo, size=size),
                    at_most(1.25),
                    {TOOL.name: Entry(TOOL, tool, provider=provider, size=size)},
                    rounds=5,
                )
                for provider in LINKS
                for size in (8, MIB)
            ),
            Row(
                "registrations",
                "Registrations of a reused 1 MiB array",
                Entry(pinwire_on("tcp"), registrations),
                up_to(1, "1"),
                figure="count",
                count=100,
                new_processes=True,  # or the array could lie where an earlier one was registered
                rounds=1,
            ),
        ],
    )
]

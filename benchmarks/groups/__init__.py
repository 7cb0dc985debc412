"""The tables. Peers' environments import these too, so only NumPy is imported at the top."""

from benchmarks.groups import (
    arrays,
    calls,
    crowds,
    doubles,
    examples,
    fabric,
    network,
    queues,
    registration,
    shared,
    structures,
    windows,
)

GROUPS = [
    group
    for module in (
        arrays,
        queues,
        crowds,
        structures,
        calls,
        shared,
        windows,
        network,
        fabric,
        registration,
        examples,
        doubles,
    )
    for group in module.GROUPS
]

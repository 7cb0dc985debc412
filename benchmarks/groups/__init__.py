"""The tables. Peers' environments import these too, so only NumPy is imported at the top."""

from benchmarks.groups import (
    arrays,
    calls,
    collectives,
    crowds,
    dask_cluster,
    doubles,
    examples,
    fabric,
    growth,
    network,
    overheads,
    pytorch,
    queues,
    registration,
    replacements,
    shared,
    structures,
    values,
    windows,
)

GROUPS = [
    group
    for module in (
        arrays,
        queues,
        growth,
        crowds,
        structures,
        values,
        calls,
        overheads,
        shared,
        windows,
        network,
        fabric,
        collectives,
        registration,
        replacements,
        pytorch,
        dask_cluster,
        examples,
        doubles,
    )
    for group in module.GROUPS
]

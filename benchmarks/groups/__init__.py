"""The tables. Peers' environments import these too, so only NumPy is imported at the top."""

from benchmarks.groups import arrays, calls, queues, registration, shared, structures

GROUPS = [
    group
    for module in (arrays, queues, structures, calls, shared, registration)
    for group in module.GROUPS
]

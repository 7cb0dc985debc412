"""Queues in shared memory for any number of processes. docs/multiprocessing.md has the design."""

"""The shared memory of a queue, and who owns each part of it."""

"""The libfabric transport. Only `providers` can be imported where the build had no headers."""

"""The libfabric transport. In a build without its headers, only `providers` can be imported."""

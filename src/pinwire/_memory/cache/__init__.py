"""The index of address ranges, and the cache of a peer's mappings."""

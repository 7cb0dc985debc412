"""Workarounds for defects of libfabric's TCP providers."""

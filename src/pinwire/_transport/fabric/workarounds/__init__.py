"""Workarounds for defects of libfabric's providers."""

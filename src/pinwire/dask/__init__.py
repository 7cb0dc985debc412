"""Dask on pinwire: the comm back end for `pinwire://` addresses.

Dask finds it by its entry point, so there is nothing to import.
"""

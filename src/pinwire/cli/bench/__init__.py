"""`pinwire bench`."""

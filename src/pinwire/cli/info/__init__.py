"""`pinwire info`."""

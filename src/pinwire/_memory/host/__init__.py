"""The shared heap, and host memory for received arrays."""

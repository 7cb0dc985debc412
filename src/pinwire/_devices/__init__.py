"""The interface to host and device memory, by plain addresses, and its back ends."""

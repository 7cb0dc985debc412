"""Frames on a byte stream, for the TCP and libfabric transports."""

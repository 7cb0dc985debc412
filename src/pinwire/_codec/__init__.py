"""Converts a Python object to a header and a payload, and back."""

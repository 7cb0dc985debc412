"""Remote calls and their handlers."""

"""Transports carry frames to one peer. They report events and never call the layers above."""

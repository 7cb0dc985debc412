"""Starts the peers, gives them turns, and judges the figures."""

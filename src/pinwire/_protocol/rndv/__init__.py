"""Rendezvous: a driver for each side, and one file for each method of moving a payload."""

"""Collectives: their arguments, their algorithms, and the thread that runs the posted ones."""

"""The algorithms among the ranks of one host."""

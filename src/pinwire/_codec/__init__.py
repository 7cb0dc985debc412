"""Python objects to and from a table of arrays and a run of bytes."""

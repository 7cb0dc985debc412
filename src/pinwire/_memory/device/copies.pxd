cdef enum:
    # The limits of one step of a copy. Signals such as Ctrl-C are checked between steps.
    MAX_RUNS = 1 << 16
    MAX_BYTES = 64 << 20

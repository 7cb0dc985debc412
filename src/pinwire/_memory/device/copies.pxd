cdef enum:
    # In one step, after which Ctrl-C is heard.
    MAX_RUNS = 1 << 16
    MAX_BYTES = 64 << 20

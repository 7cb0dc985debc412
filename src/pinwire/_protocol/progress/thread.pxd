cdef enum:
    TICK_MS = 200   # how often the peers' liveness pages are checked
    TURN = 1000000  # ns on one channel before the others get theirs
    LINGER = 50000  # ns to wait for the next part of a transfer
    IDLE_BLOCK_SECONDS = 2

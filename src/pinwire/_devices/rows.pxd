# What the engines need to know about the shape of a strided copy.

from libc.stdint cimport int64_t

from pinwire._devices.engine cimport Rows


cdef inline void simplify(Rows* rows) noexcept nogil:
    # Makes the steps positive if both are negative, and merges contiguous runs into one.
    cdef int64_t run = <int64_t>rows.run, last = <int64_t>rows.count - 1
    if rows.target_step < 0 and rows.source_step < 0:
        rows.target += last * rows.target_step
        rows.source += last * rows.source_step
        rows.target_step, rows.source_step = -rows.target_step, -rows.source_step
    if rows.target_step == run and rows.source_step == run:
        rows.run, rows.count = rows.run * rows.count, 1


cdef inline bint has_pitches(Rows* rows, int64_t max_pitch) noexcept nogil:
    # Whether a driver's 2-D copy can describe the rows.
    return (
        <int64_t>rows.run <= min(rows.target_step, rows.source_step)
        and max(rows.target_step, rows.source_step) <= max_pitch
    )

from libc.stdint cimport uint64_t

cdef uint64_t PAGE       # 4 KiB on x86-64, and 4, 16 or 64 KiB on aarch64
cdef uint64_t HUGE_PAGE  # with those, 2, 32 or 512 MiB

cdef extern from "pinwire/_coll/clones.h" nogil:
    int best_level "pw_best_level"()
    void reduce "pw_reduce"(
        int level, int type, int op, char* out, char** sources, int count, size_t size, int divisor
    )

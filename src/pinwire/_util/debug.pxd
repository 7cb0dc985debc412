# Assertions for code that runs without the GIL. They are checked only in a build with
# -DPINWIRE_DEBUG, which the sanitizer runs use, and otherwise cost nothing.

cdef extern from * nogil:
    """
    #include <stdio.h>
    #include <stdlib.h>
    #ifdef PINWIRE_DEBUG
    #define pw_check(holds, claim) \\
        ((holds) ? (void)0 : (fprintf(stderr, "pinwire: not true: %s\\n", claim), abort()))
    #else
    #define pw_check(holds, claim) ((void)0)
    #endif
    """
    void check "pw_check"(bint holds, const char* claim)

/* Copy routines for the shared-memory rings. Non-temporal stores bypass this core's caches. */
#pragma once
#include <stdint.h>
#include <string.h>

#include "atomics.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

__attribute__((target("avx"))) static inline void pw_lines_avx(char *to, const char *from, size_t n) {
    for (size_t i = 0; i < n; i += 64) {
        __m256i a = _mm256_loadu_si256((const __m256i *)(from + i));
        __m256i b = _mm256_loadu_si256((const __m256i *)(from + i + 32));
        _mm256_stream_si256((__m256i *)(to + i), a);
        _mm256_stream_si256((__m256i *)(to + i + 32), b);
    }
}

static inline void pw_lines(char *to, const char *from, size_t n) {
    if (__builtin_cpu_supports("avx"))
        pw_lines_avx(to, from, n);
    else
        for (size_t i = 0; i < n; i += 16)
            _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
    _mm_sfence(); /* a release store does not order these stores */
}

__attribute__((target("avx"))) static inline void pw_copy_avx(char *to, const char *from, size_t n) {
    size_t i = -(uintptr_t)to & 31;
    memcpy(to, from, 32);
    for (; i + 128 <= n; i += 128) {
        if (i + 1152 <= n) { /* never prefetch past the end, where a reader may be polling */
            pw_prefetch_for_write(to + i + 1024);
            pw_prefetch_for_write(to + i + 1088);
        }
#pragma GCC unroll 4
        for (int j = 0; j < 128; j += 32)
            _mm256_store_si256((__m256i *)(to + i + j),
                               _mm256_loadu_si256((const __m256i *)(from + i + j)));
    }
    memcpy(to + n - 128, from + n - 128, 128);
}

/* True on Zen 5 and later. */
static inline int pw_copies_by_movsb(void) {
    static uint32_t family; /* kept, since a virtual machine traps `cpuid` */
    if (!pw_load(&family)) {
        unsigned signature, unused[3];
        __cpuid(1, signature, unused[0], unused[1], unused[2]);
        pw_store(&family, (signature >> 8 & 0xF) + (signature >> 20 & 0xFF));
    }
    return pw_load(&family) >= 0x1A;
}

/* On AMD, glibc's choice between `rep movsb` and a loop depends on its version and not on the
   processor. Before Zen 5 the instruction is slower than a loop, and many times slower at some
   alignments. On Zen 5 it is up to three times faster where another core has the target cached. */
static inline void pw_copy(char *to, const char *from, size_t n) {
    if (n < 2048 || n > 1 << 20 || !__builtin_cpu_is("amd") || !__builtin_cpu_supports("avx"))
        memcpy(to, from, n);
    else if (pw_copies_by_movsb())
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(n) : : "memory");
    else
        pw_copy_avx(to, from, n);
}
#elif defined(__aarch64__)
#define pw_copy memcpy
#define pw_copies_by_movsb() 0

static inline void pw_lines(char *to, const char *from, size_t n) {
    for (size_t i = 0; i < n; i += 32)
        __asm__ volatile("ldp q0, q1, [%1]\n\tstnp q0, q1, [%0]"
                         : : "r"(to + i), "r"(from + i) : "v0", "v1", "memory");
}
#else
#define pw_copy memcpy
#define pw_copies_by_movsb() 0
#define pw_lines memcpy
#endif

/* The second-level cache can wait for more lines at once than the first. */
static inline void pw_prefetch_to_l2(const char *address) { __builtin_prefetch(address, 0, 1); }

static inline void pw_copy_nontemporal(char *to, const char *from, size_t n) {
    if (n < 1024) {
        memcpy(to, from, n);
        return;
    }
    size_t head = -(uintptr_t)to & 63, body = (n - head) & ~(size_t)63;
    memcpy(to, from, head);
    pw_lines(to + head, from + head, body);
    memcpy(to + head + body, from + head + body, n - head - body);
}

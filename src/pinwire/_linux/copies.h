/* A copy with non-temporal stores, which go to memory and bypass this core's caches. */
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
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
#elif defined(__aarch64__)
static inline void pw_lines(char *to, const char *from, size_t n) {
    for (size_t i = 0; i < n; i += 32)
        __asm__ volatile("ldp q0, q1, [%1]\n\tstnp q0, q1, [%0]"
                         : : "r"(to + i), "r"(from + i) : "v0", "v1", "memory");
}
#else
#define pw_lines memcpy
#endif

static inline void pw_copy_past_cache(char *to, const char *from, size_t n) {
    if (n < 1024) {
        memcpy(to, from, n);
        return;
    }
    size_t head = -(uintptr_t)to & 63, body = (n - head) & ~(size_t)63;
    memcpy(to, from, head);
    pw_lines(to + head, from + head, body);
    memcpy(to + head + body, from + head + body, n - head - body);
}

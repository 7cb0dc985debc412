/* The arithmetic of reductions: plain loops, compiled once for each vector instruction set. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The order is that of `dtypes.CODED`, from 1. */
enum { PW_BOOL = 1, PW_I8, PW_U8, PW_I16, PW_U16, PW_I32, PW_U32, PW_I64, PW_U64, PW_F16, PW_F32,
       PW_F64, PW_C64, PW_C128, PW_BF16, PW_LONG_DOUBLE, PW_LONG_COMPLEX };
enum { PW_SUM, PW_AVG, PW_PROD, PW_MIN, PW_MAX, PW_BAND, PW_BOR, PW_BXOR };

#define PW_BLOCK 4096 /* bytes of partial results, few enough to stay in the first-level cache */
#define PW_INLINE static inline __attribute__((always_inline))
#define PW_SIMD _Pragma("omp simd")

/* An array need not be aligned. `out` may be exactly `left` or `right`. */
#define PW_EACH(type, result)                                                                      \
    {                                                                                              \
        typedef type __attribute__((aligned(1))) item;                                             \
        PW_SIMD for (size_t i = 0; i < size / sizeof(type); i++) {                                 \
            type a = ((const item *)left)[i], b = ((const item *)right)[i];                        \
            (void)b;                                                                               \
            ((item *)out)[i] = result;                                                             \
        }                                                                                          \
        return;                                                                                    \
    }

/* As in NumPy, a NaN wins every comparison. */
#define PW_ORDER(type)                                                                             \
    if (op == PW_MIN)                                                                              \
        PW_EACH(type, (a < b) | (a != a) ? a : b)                                                  \
    if (op == PW_MAX)                                                                              \
        PW_EACH(type, (a > b) | (a != a) ? a : b)

/* Signed and unsigned integers have the same sums and products, which wrap. */
#define PW_INTEGERS(is_signed, signed_type, type)                                                  \
    if (op == PW_SUM)                                                                              \
        PW_EACH(type, a + b)                                                                       \
    if (op == PW_PROD)                                                                             \
        PW_EACH(type, 1u * a * b)                                                                  \
    if (is_signed) {                                                                               \
        PW_ORDER(signed_type)                                                                      \
    }                                                                                              \
    PW_ORDER(type)                                                                                 \
    return;

#define PW_FLOATS(is_complex, type)                                                                \
    if (op == PW_PROD && is_complex) {                                                             \
        typedef type __attribute__((aligned(1))) item;                                             \
        for (size_t at = 0; at < size; at += 2 * sizeof(type)) {                                   \
            type a[2], b[2];                                                                       \
            memcpy(a, left + at, sizeof a);                                                        \
            memcpy(b, right + at, sizeof b);                                                       \
            ((item *)(out + at))[0] = a[0] * b[0] - a[1] * b[1];                              \
            ((item *)(out + at))[1] = a[0] * b[1] + a[1] * b[0];                              \
        }                                                                                          \
        return;                                                                                    \
    }                                                                                              \
    if (op == PW_PROD)                                                                             \
        PW_EACH(type, a * b)                                                                       \
    PW_ORDER(type)                                                                                 \
    PW_EACH(type, a + b)

PW_INLINE void pw_combine(int type, int op, char *out, const char *left, const char *right,
                          size_t size) {
    if (op == PW_BAND)
        PW_EACH(uint8_t, a & b)
    if (op == PW_BOR)
        PW_EACH(uint8_t, a | b)
    if (op == PW_BXOR)
        PW_EACH(uint8_t, a ^ b)
    switch (type) {
    case PW_BOOL: case PW_I8: case PW_U8: PW_INTEGERS(type == PW_I8, int8_t, uint8_t)
    case PW_I16: case PW_U16: PW_INTEGERS(type == PW_I16, int16_t, uint16_t)
    case PW_I32: case PW_U32: PW_INTEGERS(type == PW_I32, int32_t, uint32_t)
    case PW_I64: case PW_U64: PW_INTEGERS(type == PW_I64, int64_t, uint64_t)
    case PW_F32: case PW_C64: PW_FLOATS(type == PW_C64, float)
    case PW_F64: case PW_C128: PW_FLOATS(type == PW_C128, double)
    default: PW_FLOATS(type == PW_LONG_COMPLEX, long double)
    }
}

/* Multiplying is faster than dividing, and for a power of two it gives the same result. */
#define PW_DIVIDE(type)                                                                            \
    {                                                                                              \
        type whole = divisor, inverse = 1 / whole;                                                 \
        if (divisor & (divisor - 1))                                                               \
            PW_EACH(type, a / whole)                                                               \
        PW_EACH(type, a * inverse)                                                                 \
    }

PW_INLINE void pw_divide(int type, char *out, const char *left, size_t size, int divisor) {
    const char *right = left;
    if (type == PW_F32 || type == PW_C64)
        PW_DIVIDE(float)
    if (type == PW_F64 || type == PW_C128)
        PW_DIVIDE(double)
    PW_DIVIDE(long double)
}

typedef uint16_t __attribute__((aligned(1))) pw_half;
typedef union { uint32_t bits; float value; } pw_single;

PW_INLINE uint32_t pw_bits_of(float value) { return (pw_single){.value = value}.bits; }
PW_INLINE float pw_float_of(uint32_t bits) { return (pw_single){.bits = bits}.value; }

/* Selects with masks, since the compiler does not vectorise a branch around float arithmetic. */
PW_INLINE uint32_t pw_select(int test, uint32_t yes, uint32_t no) {
    return (yes & -(uint32_t)test) | (no & ((uint32_t)test - 1));
}

PW_INLINE void pw_widen(int type, char *out, const char *from, size_t count) {
    const pw_half *in = (const pw_half *)from;
    if (type == PW_BF16) {
        PW_SIMD for (size_t i = 0; i < count; i++)
            ((uint32_t *)out)[i] = (uint32_t)in[i] << 16;
        return;
    }
    PW_SIMD for (size_t i = 0; i < count; i++) {
        int32_t magnitude = in[i] & 0x7FFF;
        uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224u : 112u) << 23);
        uint32_t subnormal = pw_bits_of((float)magnitude * 0x1p-24f);
        ((uint32_t *)out)[i] =
            (uint32_t)(in[i] & 0x8000) << 16 | pw_select(magnitude < 0x400, subnormal, normal);
    }
}

/* Rounds to the nearest value, and a tie to the even one. */
PW_INLINE void pw_narrow(int type, char *to, const char *from, size_t count) {
    const uint32_t *in = (const uint32_t *)from;
    pw_half *out = (pw_half *)to;
    if (type == PW_BF16) {
        PW_SIMD for (size_t i = 0; i < count; i++) {
            uint32_t rounded = (in[i] + 0x7FFF + (in[i] >> 16 & 1)) >> 16;
            out[i] = pw_select((in[i] & 0x7FFFFFFF) > 0x7F800000, in[i] >> 16 | 0x40, rounded);
        }
        return;
    }
    PW_SIMD for (size_t i = 0; i < count; i++) {
        uint32_t magnitude = in[i] & 0x7FFFFFFF;
        uint32_t normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
        /* Floats near 0.5 are 2**-24 apart, as the subnormal halves are, so adding it rounds. */
        uint32_t subnormal = pw_bits_of(pw_float_of(magnitude) + 0.5f) - pw_bits_of(0.5f);
        uint32_t beyond = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
        uint32_t finite = pw_select(magnitude < 113u << 23, subnormal, normal);
        out[i] = (in[i] >> 16 & 0x8000) | pw_select(magnitude >= 143u << 23, beyond, finite);
    }
}

PW_INLINE void pw_reduce_body(int type, int op, char *out, char **sources, int count, size_t size,
                              int divisor) {
    char partial[PW_BLOCK] __attribute__((aligned(64))), next[PW_BLOCK] __attribute__((aligned(64)));
    int is_half = type == PW_F16 || type == PW_BF16, wide = is_half ? PW_F32 : type;
    size_t step = count == 2 && !is_half && divisor == 1 ? size : PW_BLOCK >> is_half;
    for (size_t at = 0; at < size; at += step) {
        size_t part = size - at < step ? size - at : step;
        const char *left = partial;
        for (int number = 0; number < count; number++) {
            const char *right = sources[number] + at;
            if (is_half) {
                pw_widen(type, number ? next : partial, right, part / 2);
                right = number ? next : partial;
            }
            char *to = number == count - 1 && !is_half && divisor == 1 ? out + at : partial;
            if (number)
                pw_combine(wide, op, to, left, right, part << is_half);
            left = number ? to : right;
        }
        if (divisor != 1)
            pw_divide(wide, is_half ? partial : out + at, left, part << is_half, divisor);
        if (is_half)
            pw_narrow(type, out + at, partial, part / 2);
    }
}

#define PW_CLONE(name, attributes)                                                                 \
    attributes static void name(int type, int op, char *out, char **sources, int count,            \
                                size_t size, int divisor) {                                        \
        pw_reduce_body(type, op, out, sources, count, size, divisor);                              \
    }

PW_CLONE(pw_reduce_plain, __attribute__((noinline)))

#if defined(__x86_64__)
PW_CLONE(pw_reduce_avx2, __attribute__((target("avx2"))))
PW_CLONE(pw_reduce_avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))))

/* 0 for any processor, 1 with AVX2, and 2 with AVX-512. */
static inline int pw_best_level(void) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return 2;
    return __builtin_cpu_supports("avx2") != 0;
}

static inline void pw_reduce(int level, int type, int op, char *out, char **sources, int count,
                             size_t size, int divisor) {
    /* A rank that flushes subnormals to zero, or rounds in another way, would get other bits. */
    unsigned usual = 0x1F80, mode = __builtin_ia32_stmxcsr();
    if ((mode & ~0x3F) != usual)
        __builtin_ia32_ldmxcsr(usual);
    (level == 2 ? pw_reduce_avx512 : level ? pw_reduce_avx2 : pw_reduce_plain)(
        type, op, out, sources, count, size, divisor);
    if ((mode & ~0x3F) != usual)
        __builtin_ia32_ldmxcsr(mode);
}
#else
#define pw_best_level() 0
#define pw_reduce(level, ...) pw_reduce_plain(__VA_ARGS__)
#endif

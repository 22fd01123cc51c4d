// Vector arithmetic for every kernel, over the primitives of the instruction set being built.
#pragma once
#include <math.h>

#if defined(ISA_avx512)
#include "isa/avx512.h"
#elif defined(ISA_avx2)
#include "isa/avx2.h"
#elif defined(ISA_neon)
#include "isa/neon.h"
#else
#include "isa/portable.h"
#endif

INLINE long smaller(long a, long b) { return a < b ? a : b; }
INLINE long larger(long a, long b) { return a > b ? a : b; }
INLINE long divide_up(long a, long b) { return (a + b - 1) / b; }
INLINE long round_up(long a, long b) { return divide_up(a, b) * b; }

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

INLINE Floats choose(Ints condition, Floats yes, Floats no) {
    return (Floats)(((Ints)yes & condition) | ((Ints)no & ~condition));
}

INLINE Ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes;
}

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

// For the end of a row, where only `left` values remain. Missing lanes load as zero.
INLINE Floats load_some(const float *from, long left) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float padded[LANES] = {0};
    if (left > 0) memcpy(padded, from, left * sizeof(float));
    return load(padded);
}

INLINE void store_some(float *to, Floats x, long left) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(to, x);
    } else {
        float all[LANES];
        store(all, x);
        memcpy(to, all, left * sizeof(float));
    }
}

// Lane i of the result is lane from[i] of [a | b]. Constant indices make this one instruction.
INLINE Floats shuffle(Floats a, Floats b, Ints from) {
#ifdef __clang__
    Floats x;
    UNROLL
    for (int i = 0; i < LANES; i++) x[i] = from[i] < LANES ? a[from[i]] : b[from[i] - LANES];
    return x;
#else
    return __builtin_shuffle(a, b, from);
#endif
}

#define LANE_BITS __builtin_ctz(LANES)

INLINE float sum_lanes(Floats x) {
    UNROLL
    for (int bit = 0; bit < LANE_BITS; bit++) x += shuffle(x, x, lane_numbers() ^ 1 << bit);
    return x[0];
}

INLINE float max_lanes(Floats x) {
    UNROLL
    for (int bit = 0; bit < LANE_BITS; bit++)
        x = maximum(x, shuffle(x, x, lane_numbers() ^ 1 << bit));
    return x[0];
}

// Each round swaps one bit of the row number with that bit of the lane number.
INLINE void transpose(Floats rows[LANES]) {
    UNROLL
    for (int bit = 0; bit < LANE_BITS; bit++) {
        int step = 1 << bit;
        Ints low = lane_numbers() + (((lane_numbers() & step) != 0) & (LANES - step));
        UNROLL
        for (int i = 0; i < LANES; i++) {
            if (i & step) continue;
            Floats a = rows[i], b = rows[i + step];
            rows[i] = shuffle(a, b, low);
            rows[i + step] = shuffle(a, b, low + step);
        }
    }
}

// Adding this leaves the nearest integer in a float's low bits.
#define ROUNDER 0x1.8p23f

// e^x for x <= 0, within 3e-7 of it. It is exactly 1 at 0 and 0 below -87, and keeps a NaN.
INLINE Floats exp_negative(Floats x) {
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
    Floats r = multiply_add(n, splat(-0.693359375f), x); // ln 2 in two parts, the first exact
    r = multiply_add(n, splat(2.12194440e-4f), r);
    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    Floats series = splat(1.0f / 720);
    UNROLL
    for (int i = 0; i < 6; i++) series = multiply_add(series, r, splat(taylor[i]));
    Floats power = (Floats)(((Words)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0), series * power);
}

INLINE Floats sigmoid(Floats x) {
    Floats e = exp_negative(-magnitude(x));
    return choose(x < 0.0f, e, splat(1)) / (e + 1);
}

INLINE Floats silu(Floats x) { return x * sigmoid(x); }

INLINE float sum_squares(const float *x, long count) {
    Floats sum = {0};
    for (long i = 0; i < count; i += LANES) {
        Floats some = load_some(x + i, count - i);
        sum = multiply_add(some, some, sum);
    }
    return sum_lanes(sum);
}

// to += factor * x
INLINE void add_scaled(float *to, const float *x, float factor, long count) {
    for (long i = 0; i < count; i += LANES) {
        long left = count - i;
        Floats sum = multiply_add(load_some(x + i, left), splat(factor), load_some(to + i, left));
        store_some(to + i, sum, left);
    }
}

// to = factor * x
INLINE void copy_scaled(float *to, const float *x, float factor, long count) {
    for (long i = 0; i < count; i += LANES)
        store_some(to + i, load_some(x + i, count - i) * factor, count - i);
}

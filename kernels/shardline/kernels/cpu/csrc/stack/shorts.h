// A part's product in 16-bit integers, which x86 multiplies up to twice as fast as floats. Rows are
// scaled and rounded as the weights are. In 8 bits they would move a tower's result by 1.5%.
#pragma once
#include "stack.h"

// Of a band. On AVX2 an addition takes one cycle, and a product needs a register of its own.
#define SHORT_ROWS (LANES == 8 ? 4 : BAND_ROWS)

typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));

typedef struct {
    _Alignas(64) int16_t rows[HEIGHT][DEPTH_AT_ONCE + 32];
    float row_scales[HEIGHT];
} Stretch;

INLINE Ints add_twos(Ints sum, Ints a, Ints b) {
#if defined(ISA_avx512)
    return (Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
    // Left to itself, GCC moves sums between registers until they spill.
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16((__m256i)a, (__m256i)b)));
    return sum;
#endif
}

INLINE void take_row(Stretch *s, long row, const float *x, long depth) {
    Floats squares[4] = {{0}};
    for (long k = 0; k < depth; k += 4 * LANES) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            Floats some = load_some(x + k + i * LANES, depth - k - i * LANES);
            squares[i] = multiply_add(some, some, squares[i]);
        }
    }
    s->row_scales[row] = scale_for(sum_lanes(squares[0] + squares[1] + squares[2] + squares[3]));
    Floats inverse = splat(1 / s->row_scales[row]);
    for (long k = 0; k < depth; k += LANES)
        *(Shorts *)&s->rows[row][k] =
            __builtin_convertvector(rounded(load_some(x + k, depth - k), inverse), Shorts);
}

INLINE void add_band(Pair c, const Stretch *s, const StackPart *part, long first, int rows,
                     long depth, long pace) {
    Ints sums[SHORT_ROWS][PAIR_VECTORS] = {{{0}}};
    const char *next = (const char *)part->twos[depth / 2] + first / SHORT_ROWS * depth / 2 * pace;
    for (long k = 0; k < depth / 2; k++, next += pace) {
        __builtin_prefetch(next, 0, 2);
        UNROLL
        for (int i = 0; i < rows; i++) {
            Ints two = (Ints){0} + read_int(&s->rows[first + i][2 * k]);
            UNROLL
            for (int v = 0; v < PAIR_VECTORS; v++)
                sums[i][v] = add_twos(sums[i][v], two, part->twos[k][v]);
        }
    }
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int v = 0; v < PAIR_VECTORS; v++) {
            Floats *to = vector_at(c, first + i, v), own = to_floats(sums[i][v]);
            *to = multiply_add(own * part->scales[v], splat(s->row_scales[first + i]), *to);
        }
    }
}

// Inlined, it would lose registers to its caller. The bands ask L2 for the next part at an even
// pace, which matters where they are few.
__attribute__((noinline)) static void add_part(Pair c, const Stretch *s, const StackPart *part,
                                               long rows, long depth) {
    long pace = divide_up(sizeof part->twos[0], divide_up(rows, SHORT_ROWS)), i = 0;
    for (; i + SHORT_ROWS <= rows; i += SHORT_ROWS)
        add_band(c, s, part, i, SHORT_ROWS, depth, pace);
    for (; i + 2 <= rows; i += 2) add_band(c, s, part, i, 2, depth, pace);
    if (i < rows) add_band(c, s, part, i, 1, depth, pace);
}

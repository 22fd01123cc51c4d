// A part's product in floats, where integers of 16 bits would be no faster.
#pragma once
#include "stack.h"

typedef struct {
    _Alignas(64) float weights[2][DEPTH_AT_ONCE][TILE];
    float rows[HEIGHT][DEPTH_AT_ONCE + 16]; // a power of two would crowd a set of the cache
} Stretch;

INLINE void take_row(Stretch *s, long row, const float *x, long depth) {
    memcpy(s->rows[row], x, depth * sizeof(float));
}

static void add_part(Pair c, Stretch *s, const StackPart *part, long rows, long depth) {
    Pair weights = {s->weights[0][0], DEPTH_AT_ONCE * TILE};
    for (long k = 0; k < depth; k += 2) {
        UNROLL
        for (int v = 0; v < PAIR_VECTORS; v++) {
            Ints high = part->twos[k / 2][v], low = (Ints)((Words)high << 16);
            *vector_at(weights, k, v) = to_floats(low >> 16) * part->scales[v];
            *vector_at(weights, k + 1, v) = to_floats(high >> 16) * part->scales[v];
        }
    }
    multiply_pair(c, (Factors){s->rows[0], DEPTH_AT_ONCE + 16, 1}, weights, rows, depth, true);
}

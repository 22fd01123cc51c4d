// What the ops of a stack share: the job, and the float product that binds their speed.
// Of their Step, only the team is set. `stack.py` fills the structs, in fields of 8 bytes.
#pragma once
#include "../weights/matrix.h"

typedef struct {
    long rows, outputs, num_tiles;
    const int32_t *ids;  // [tables, rows]
    const float *shares; // [tables, rows]
    const int32_t (*spans)[2], (*tiles)[3], (*places)[2];
    const uint8_t *patches;
    long slice, slices; // a long op is called once for each share of its tasks
} StackJob;

INLINE long job_rows(const StackJob *job, const Tensor *x) {
    return x->per_output ? job->outputs : job->rows;
}

typedef struct {
    Task *task;
    const void *args;
    long first;
} Slice;

static void slice_task(const Step *step, const void *args, long index, int thread) {
    const Slice *slice = args;
    slice->task(step, slice->args, slice->first + index, thread);
}

static void run_slice(const Step *step, const StackJob *job, Task *task, const void *args,
                      long count) {
    long first = count * job->slice / job->slices, end = count * (job->slice + 1) / job->slices;
    parallel(step, slice_task, &(Slice){task, args, first}, end - first, 1);
}

// Two tiles of columns. With 6 rows their sums take three quarters of the registers, which is
// enough to hide the latency of two FMA units.
#define PAIR (2 * TILE)
#define PAIR_VECTORS (2 * TILE_VECTORS)
#define BAND_ROWS 6

// [rows, PAIR], as two tiles of [rows, TILE] that start `apart` floats from each other.
typedef struct {
    float *values;
    long apart;
} Pair;

INLINE Floats *vector_at(Pair pair, long row, int v) {
    return (Floats *)(pair.values + v / TILE_VECTORS * pair.apart + row * TILE) + v % TILE_VECTORS;
}

// Factors that are read one at a time, so they may lie either way round.
typedef struct {
    const float *values;
    long down, along;
} Factors;

INLINE void multiply_band(Pair c, Factors a, Pair b, long first, int rows, long depth, bool adds) {
    Floats sums[BAND_ROWS][PAIR_VECTORS];
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int v = 0; v < PAIR_VECTORS; v++)
            sums[i][v] = adds ? *vector_at(c, first + i, v) : splat(0);
    }
    const float *factors = a.values + first * a.down;
    _Pragma("GCC unroll 2") for (long k = 0; k < depth; k++, factors += a.along) {
        Floats columns[PAIR_VECTORS];
        UNROLL
        for (int v = 0; v < PAIR_VECTORS; v++) columns[v] = *vector_at(b, k, v);
        UNROLL
        for (int i = 0; i < rows; i++) {
            Floats factor = splat(factors[i * a.down]);
            UNROLL
            for (int v = 0; v < PAIR_VECTORS; v++)
                sums[i][v] = multiply_add(factor, columns[v], sums[i][v]);
        }
    }
    UNROLL
    for (int i = 0; i < rows; i++) {
        UNROLL
        for (int v = 0; v < PAIR_VECTORS; v++) *vector_at(c, first + i, v) = sums[i][v];
    }
}

// c [rows, PAIR] = a [rows, depth] * b [depth, PAIR], plus the old c if it `adds`.
INLINE void multiply_pair(Pair c, Factors a, Pair b, long rows, long depth, bool adds) {
    long i = 0;
    for (; rows - i >= BAND_ROWS && rows - i != 8; i += BAND_ROWS)
        multiply_band(c, a, b, i, BAND_ROWS, depth, adds);
    for (; rows - i >= 4; i += 4) multiply_band(c, a, b, i, 4, depth, adds);
    if (rows - i >= 2) multiply_band(c, a, b, i, 2, depth, adds), i += 2;
    if (i < rows) multiply_band(c, a, b, i, 1, depth, adds);
}

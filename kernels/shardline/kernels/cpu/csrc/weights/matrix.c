// Packing rows into tiles, and looking a token's row up in them.
#include "matrix.h"

EXPORT const long tile_rows = TILE;

// Interleaves the fields in bytes `begin` .. `end` - 1 of `count` rows, which are `stride` apart.
INLINE void interleave(uint8_t *to, const uint8_t *from, long stride, long count, int begin,
                       int end, int size) {
    for (int at = begin; at < end; at += size)
        for (long row = 0; row < count; row++)
            memcpy(to + at * TILE + row * size, from + row * stride + at, size);
}

static void pack(const Matrix *matrix, uint8_t *tile, const uint8_t *rows, long count) {
    const Format f = *matrix->format;
    long stride = row_bytes(matrix);
    int narrow_end = f.narrow_at + f.narrow_bytes;
    if (count < TILE) memset(tile, 0, TILE * stride);
    for (long at = 0; at < stride; at += f.bytes) {
        uint8_t *to = tile + at * TILE;
        interleave(to, rows + at, stride, count, 0, f.narrow_at, 4);
        if (f.narrow_bytes == 1)
            interleave(to, rows + at, stride, count, f.narrow_at, narrow_end, 1);
        else
            interleave(to, rows + at, stride, count, f.narrow_at, narrow_end, 2);
        interleave(to, rows + at, stride, count, narrow_end, f.bytes, 4);
    }
}

typedef struct {
    Matrix matrix;
    const uint8_t *source;
    long group_stride;
} Pack;

static void pack_task(const Step *step, const void *args, long index, int thread) {
    const Pack *a = args;
    const Matrix *m = &a->matrix;
    long group = index / tiles_of(m), tile = index % tiles_of(m);
    const uint8_t *rows = a->source + group * a->group_stride + tile * TILE * row_bytes(m);
    pack(m, tile_of(m, group, tile), rows, smaller(TILE, m->rows - tile * TILE));
}

EXPORT void op_pack(const Step *step, const void *args) {
    const Matrix *m = &((const Pack *)args)->matrix;
    parallel(step, pack_task, args, m->groups * tiles_of(m), 1);
}

typedef struct {
    Tensor hidden;
    Matrix table;
} LookUp;

static void look_up_task(const Step *step, const void *args, long row, int thread) {
    const LookUp *a = args;
    const Matrix *m = &a->table;
    long token = token_of(step, row), lane = token % TILE;
    const uint8_t *tile = tile_of(m, 0, token / TILE);
    float weights[BLOCK * TILE], *to = row_of(&a->hidden, row);
    for (long k = 0; k < m->width; k += BLOCK) {
        long count = smaller(BLOCK, m->width - k);
        m->format->widen(m, tile, k, count, weights);
        for (long i = 0; i < count; i++) to[k + i] = weights[i * TILE + lane];
    }
}

EXPORT void op_look_up(const Step *step, const void *args) {
    parallel(step, look_up_task, args, step->rows, 1);
}

// A stack's matrices, which have one form whatever the file's type: integers of 16 bits.
//
// A part is PAIR rows by a stretch of up to DEPTH_AT_ONCE columns, and parts lie stretch by
// stretch. Each row of a part is scaled to a length of LENGTH. So no value passes 16 bits, no
// product of two such rows passes 32, and rounding costs less than it would in F16.
#include "stack.h"

#define DEPTH_AT_ONCE (PAIR > 16 ? 128 : 256) // a part takes up to half of L1
#define LENGTH 32000.0f

EXPORT const long stack_depth = DEPTH_AT_ONCE;

typedef struct {
    Floats scales[PAIR_VECTORS];
    Ints twos[][PAIR_VECTORS]; // a lane is a row, and has two adjacent weights
} StackPart;

typedef struct {
    char *data;
    long rows, width;
} StackMatrix;

INLINE long depth_from(const StackMatrix *m, long k) {
    return smaller(DEPTH_AT_ONCE, m->width - k);
}

INLINE StackPart *part_of(const StackMatrix *m, long pair, long k) {
    long before = divide_up(m->rows, PAIR) * (2 * k + 4 * (k / DEPTH_AT_ONCE));
    return (StackPart *)(m->data + PAIR * (before + pair * (2 * depth_from(m, k) + 4)));
}

// It is not finite if a value is not, and then neither are the products.
INLINE float scale_for(float squares) { return sqrtf(squares + 1e-30f) / LENGTH; }

// The low 16 bits of each lane are the nearest integer.
INLINE Words rounded(Floats x, Floats inverse) {
    return (Words)multiply_add(x, inverse, splat(ROUNDER));
}

typedef struct {
    StackMatrix to;
    Matrix from;
} StackPack;

static void stack_pack_task(const Step *step, const void *args, long tile, int thread) {
    const StackPack *a = args;
    // An odd last tile is its own partner.
    const uint8_t *from = tile_of(&a->from, 0, smaller(tile, tiles_of(&a->from) - 1));
    Floats wide[DEPTH_AT_ONCE][TILE_VECTORS];
    for (long first = 0; first < a->to.width; first += DEPTH_AT_ONCE) {
        long depth = depth_from(&a->to, first);
        StackPart *part = part_of(&a->to, tile / 2, first);
        a->from.format->widen(&a->from, from, first, depth, (float *)wide);
        for (int v = 0, to = tile % 2 * TILE_VECTORS; v < TILE_VECTORS; v++, to++) {
            Floats squares = {0};
            for (long k = 0; k < depth; k++) squares += wide[k][v] * wide[k][v];
            for (int i = 0; i < LANES; i++) part->scales[to][i] = scale_for(squares[i]);
            Floats inverse = 1 / part->scales[to];
            for (long k = 0; k < depth; k += 2)
                part->twos[k / 2][to] = (Ints)((rounded(wide[k][v], inverse) & 0xffff) |
                                               rounded(wide[k + 1][v], inverse) << 16);
        }
    }
}

EXPORT void op_stack_pack(const Step *step, const void *args) {
    const StackPack *a = args;
    parallel(step, stack_pack_task, a, round_up(tiles_of(&a->from), 2), 1);
}

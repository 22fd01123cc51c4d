// The product of a tile with some tokens, built around each type's decoder.
//
// A part of the tile (TILE rows by 32 weights) is unpacked into registers once, and every token
// streams past it: four activations are broadcast against four weights of each row. Sums live in
// L1. One token is bound by memory bandwidth, and many by the integer dot product. A token's result
// does not depend on what else is in the batch.
#include "decoders.h"

#define PREFETCH_BYTES 16384 // past the largest block, whose fields are read out of order

// How to read a decoder's Part. All of it is constant wherever it is used.
typedef struct {
    void (*decode)(Fields b, long p, Part *out);
    int weights, bytes; // of a block
    int bits;           // of a code; codes of 8 bits are signed
    int offset;
    int scales; // for each part: 1 or 2
    bool mins;
} Coding;

// Into L2. A burst of requests for L1 stalls the arithmetic, and halves the speed of small batches.
INLINE void prefetch(const uint8_t *at, int bytes) {
    UNROLL
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch(at + PREFETCH_BYTES + i, 0, 2);
}

// The part's dot products with a block's codes.
INLINE Floats multiply_part(Coding c, const Part *part, const Block *x) {
    uint32_t offset = c.bits == 8 ? SIGNED_OFFSET : c.offset;
    int words = 8 / c.scales;
    Floats sum = {0};
    UNROLL
    for (int h = 0; h < c.scales; h++) {
        Ints minus_sum = (Ints){0} + (c.scales == 1 ? x->minus_sum : x->minus_half_sums[h]);
        Ints start = (Ints)((Words)minus_sum * offset);
        Floats dots =
            to_floats(dot(start, part->codes + h * words, x->codes + 16 * h, words, c.bits));
        sum = h ? multiply_add(dots, part->scale[h], sum) : dots * part->scale[h];
        if (c.mins) sum = multiply_add(to_floats(minus_sum), part->min[h], sum);
    }
    return sum;
}

INLINE void multiply_codes(Coding c, const Matrix *matrix, const uint8_t *tile, Input x,
                           float *sums) {
    const int parts = c.weights / BLOCK, part_bytes = divide_up(c.bytes * TILE, parts);
    const int8_t *code_book = matrix->code_book;
    for (long left = matrix->width; left > 0; left -= c.weights, tile += c.bytes * TILE) {
        for (long p = 0; p < parts; p++, x.blocks += x.height) {
            prefetch(tile + p * part_bytes, part_bytes);
            Part part[TILE_VECTORS];
            UNROLL
            for (int v = 0; v < TILE_VECTORS; v++) {
                c.decode((Fields){tile, v * LANES, code_book}, p, &part[v]);
                if (c.bits == 8) EACH_WORD(i) part[v].codes[i] ^= EACH_BYTE(SIGNED_OFFSET);
            }
            long t = 0;
            do {
                Floats scale = splat(x.blocks[t].scale);
                Floats *to = (Floats *)sums + t * TILE_VECTORS, products[TILE_VECTORS];
                UNROLL
                for (int v = 0; v < TILE_VECTORS; v++)
                    products[v] = multiply_part(c, &part[v], &x.blocks[t]);
                UNROLL
                for (int v = 0; v < TILE_VECTORS; v++)
                    to[v] = multiply_add(products[v], scale, to[v]);
            } while (++t < x.count);
        }
    }
}

INLINE void widen_codes(Coding c, const Matrix *matrix, const uint8_t *tile, long first, long count,
                        float *to) {
    for (long k = first; k < first + count; k += BLOCK, to += BLOCK * TILE) {
        for (int row = 0; row < TILE; row += LANES) {
            Part part;
            Fields b = {tile + k / c.weights * c.bytes * TILE, row, matrix->code_book};
            c.decode(b, k % c.weights / BLOCK, &part);
            for (int i = 0; i < BLOCK; i++) {
                int h = i * c.scales / BLOCK;
                Ints code = (Ints)(part.codes[i / 4] << (24 - i % 4 * 8)) >> 24;
                Floats weight = part.scale[h] * to_floats(code - c.offset);
                store(to + i * TILE + row, c.mins ? weight - part.min[h] : weight);
            }
        }
    }
}

#define QUANTIZED(NAME, WEIGHTS, BYTES, NARROW_AT, NARROW_BYTES, ...)                              \
    static const Coding coding_##NAME = {decode_##NAME, WEIGHTS, BYTES, __VA_ARGS__};              \
    static void multiply_##NAME(const Matrix *m, const uint8_t *tile, const Input *x,              \
                                float *sums) {                                                     \
        multiply_codes(coding_##NAME, m, tile, *x, sums);                                          \
    }                                                                                              \
    static void widen_##NAME(const Matrix *m, const uint8_t *tile, long first, long count,         \
                             float *to) {                                                          \
        widen_codes(coding_##NAME, m, tile, first, count, to);                                     \
    }                                                                                              \
    EXPORT const Format format_##NAME = {WEIGHTS,      BYTES,           NARROW_AT,                 \
                                         NARROW_BYTES, multiply_##NAME, widen_##NAME};

// clang-format off
//                 block           narrow fields  codes
//        type     weights  bytes  at    bytes    bits  offset  scales  mins
QUANTIZED(Q4_0,    32,      18,    0,    2,       4,    8,      1,      false)
QUANTIZED(Q4_1,    32,      20,    0,    4,       4,    0,      1,      true)
QUANTIZED(Q5_0,    32,      22,    0,    2,       5,    16,     1,      false)
QUANTIZED(Q5_1,    32,      24,    0,    4,       5,    0,      1,      true)
QUANTIZED(Q8_0,    32,      34,    0,    2,       8,    0,      1,      false)
QUANTIZED(Q2_K,    256,     84,    80,   4,       2,    0,      2,      true)
QUANTIZED(Q3_K,    256,     110,   108,  2,       3,    4,      2,      false)
QUANTIZED(Q4_K,    256,     144,   0,    4,       4,    0,      1,      true)
QUANTIZED(Q5_K,    256,     176,   0,    4,       5,    0,      1,      true)
QUANTIZED(Q6_K,    256,     210,   208,  2,       6,    32,     2,      false)
QUANTIZED(IQ4_NL,  32,      18,    0,    2,       8,    0,      1,      false)
QUANTIZED(IQ4_XS,  256,     136,   0,    4,       8,    0,      1,      false)
QUANTIZED(MXFP4,   32,      17,    0,    1,       8,    0,      1,      false)
QUANTIZED(IQ2_XXS, 256,     66,    0,    2,       8,    0,      1,      false)
QUANTIZED(IQ2_XS,  256,     74,    0,    2,       8,    0,      2,      false)
QUANTIZED(IQ2_S,   256,     82,    0,    2,       8,    0,      2,      false)
QUANTIZED(IQ3_XXS, 256,     98,    0,    2,       8,    0,      1,      false)
QUANTIZED(IQ3_S,   256,     110,   0,    2,       8,    0,      1,      false)
// clang-format on

// Float weights meet float activations, a few columns at a time.
static void multiply_floats(const Matrix *matrix, const uint8_t *tile, const Input *x,
                            float *sums) {
    enum { DEPTH = 32 };
    _Alignas(64) float weights[DEPTH * TILE];
    for (long k = 0; k < matrix->width; k += DEPTH) {
        long depth = smaller(DEPTH, matrix->width - k);
        matrix->format->widen(matrix, tile, k, depth, weights);
        Panel tokens = {(float *)x->values + k, x->width};
        add_product((Panel){sums, TILE}, tokens, (Panel){weights, TILE}, x->count, TILE, depth);
    }
}

#define FLOATING(NAME, BYTES)                                                                      \
    static void widen_##NAME(const Matrix *m, const uint8_t *tile, long first, long count,         \
                             float *to) {                                                          \
        for (long k = first; k < first + count; k++, to += TILE) {                                 \
            const uint8_t *column = tile + k * BYTES * TILE;                                       \
            prefetch(column, BYTES *TILE);                                                         \
            for (int row = 0; row < TILE; row += LANES)                                            \
                store(to + row, decode_##NAME((Fields){column, row, NULL}));                       \
        }                                                                                          \
    }                                                                                              \
    EXPORT const Format format_##NAME = {1, BYTES, 0, BYTES % 4, multiply_floats, widen_##NAME};

FLOATING(F32, 4)
FLOATING(F16, 2)
FLOATING(BF16, 2)

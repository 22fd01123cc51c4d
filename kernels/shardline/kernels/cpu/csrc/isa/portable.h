// The primitives that an instruction set supplies, in plain C. Pointers need no alignment.
#define LANES 4
#define TILE_VECTORS 1  // of weight rows, held in registers while tokens stream past
#define PANEL_VECTORS 2 // of columns in a float product's block of sums
#include "types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// Where either is a NaN, the result is unspecified.
INLINE Floats maximum(Floats a, Floats b) {
    Ints greater = a > b;
    return (Floats)(((Ints)a & greater) | ((Ints)b & ~greater));
}

// LANES unsigned 16-bit integers.
INLINE Words load_shorts(const void *from) {
    uint16_t x[LANES];
    memcpy(x, from, sizeof x);
    return (Words){x[0], x[1], x[2], x[3]};
}

INLINE Floats load_halves(const void *from) {
    Words bits = load_shorts(from), magnitude = (bits & 0x7fff) << 13;
    // The product moves the exponent's bias from 15 to 127, and normalizes a subnormal.
    Words finite = (Words)((Floats)magnitude * 0x1p112f);
    Words special = (Words)((Ints)magnitude >= 0x7c00 << 13) & 0x7f800000;
    return (Floats)(finite | special | (bits & 0x8000) << 16);
}

// Rounds to the nearest, ties to even.
INLINE void store_halves(void *to, Floats x) {
    Words bits = (Words)x & 0x7fffffff;
    Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    Words subnormal = (Words)((Floats)bits + 0.5f) & 0x7ff; // floats near 0.5 are 2^-24 apart
    Half halves[LANES];
    for (int i = 0; i < LANES; i++) {
        uint32_t exponent = bits[i] >> 23, too_large = bits[i] > 0x7f800000 ? 0x7e00 : 0x7c00;
        uint32_t magnitude = exponent < 113 ? subnormal[i] : exponent < 143 ? normal[i] : too_large;
        halves[i] = (Half)(magnitude | (((Words)x)[i] >> 16 & 0x8000));
    }
    memcpy(to, halves, sizeof halves);
}

// LANES signed bytes.
INLINE Ints load_bytes(const void *from) {
    const int8_t *x = from;
    return (Ints){x[0], x[1], x[2], x[3]};
}

INLINE void store_bytes(void *to, Ints x) {
    for (int i = 0; i < LANES; i++) ((int8_t *)to)[i] = (int8_t)x[i];
}

// Replaces each byte of `codes`, which is below 16, with that entry of the table.
INLINE Words look_up(const int8_t table[16], Words codes) {
    int8_t bytes __attribute__((vector_size(4 * LANES))) = (__typeof__(bytes))codes;
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = table[bytes[i]];
    return (Words)bytes;
}

// What `dot` wants added to signed 8-bit codes: 0, or 128 if it reads all codes as unsigned.
#define SIGNED_OFFSET 0

// Adds to each lane the dot product of its 4 * `words` codes with the same values of `x`, which
// are within +-127. Codes of fewer than 8 `bits` are unsigned. `words` is 4 or 8.
INLINE Ints dot(Ints sum, const Words *codes, const int8_t *x, int words, int bits) {
    typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
    (void)bits;
    UNROLL
    for (int i = 0; i < words; i++) {
        Words four = (Words){0} + (uint32_t)read_int(x + 4 * i);
        Shorts even = ((Shorts)(codes[i] << 8) >> 8) * ((Shorts)(four << 8) >> 8);
        Shorts pairs = even + ((Shorts)codes[i] >> 8) * ((Shorts)four >> 8);
        sum += ((Ints)((Words)pairs << 16) >> 16) + ((Ints)pairs >> 16);
    }
    return sum;
}

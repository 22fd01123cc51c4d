// One decoder for each quantized type: it reads part `p` of a block, which is weights 32p to
// 32p + 31, for LANES rows at once. Numbers passed to `word` and `half` are byte offsets in the
// GGUF block.
#pragma once
#include "matrix.h"

#define EACH_BYTE(x) (0x01010101u * (x))
#define EACH_PAIR(i)                                                                               \
    UNROLL                                                                                         \
    for (int i = 0; i < 4; i++) // of words
#define EACH_WORD(i)                                                                               \
    UNROLL                                                                                         \
    for (int i = 0; i < 8; i++)

// `count` bits from bit `shift` up, of each byte or of the whole word.
INLINE Words byte_bits(Words x, int shift, int count) {
    return x >> shift & EACH_BYTE((1 << count) - 1);
}
INLINE Words bits(Words x, int shift, int count) { return x >> shift & ((1 << count) - 1); }

// Entry `index` of an array at byte `at` whose entries are `size` bits wide.
INLINE Words entry(Fields b, long at, int size, int index) {
    return bits(word(b, at + index * size / 32 * 4), index * size & 31, size);
}

INLINE Floats number(Words x) { return to_floats((Ints)x); }

// Moves bit i of each lane's four to the bottom of byte i.
INLINE Words spread(Words four) {
    Words pairs = four | four << 14;
    return (pairs | pairs << 7) & EACH_BYTE(1);
}

// Word i of 32 codes that are stored as 16 low nibbles, then as the same bytes' high nibbles.
INLINE Words nibbles(Fields b, long at, long i) {
    return byte_bits(word(b, at + i % 4 * 4), i / 4 * 4, 4);
}

INLINE Words five_bits(Fields b, long at, long i) {
    return nibbles(b, at + 4, i) | spread(bits(word(b, at), 4 * i, 4)) << 4;
}

INLINE void decode_Q4_0(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = nibbles(b, 2, i);
    out->scale[0] = half(b, 0);
}

INLINE void decode_Q4_1(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = nibbles(b, 4, i);
    out->scale[0] = half(b, 0);
    out->min[0] = -half(b, 2);
}

INLINE void decode_Q5_0(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = five_bits(b, 2, i);
    out->scale[0] = half(b, 0);
}

INLINE void decode_Q5_1(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = five_bits(b, 4, i);
    out->scale[0] = half(b, 0);
    out->min[0] = -half(b, 2);
}

INLINE void decode_Q8_0(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = word(b, 2 + 4 * i);
    out->scale[0] = half(b, 0);
}

// Word i of part p, where 32 bytes hold two bits for each of four parts.
INLINE Words two_bits(Fields b, long at, long p, long i) {
    return byte_bits(word(b, at + p / 4 * 32 + 4 * i), p % 4 * 2, 2);
}

INLINE void decode_Q2_K(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = two_bits(b, 16, p, i);
    for (int h = 0; h < 2; h++) {
        out->scale[h] = half(b, 80) * number(entry(b, 0, 4, 4 * p + 2 * h));
        out->min[h] = half(b, 82) * number(entry(b, 0, 4, 4 * p + 2 * h + 1));
    }
}

INLINE void decode_Q3_K(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = two_bits(b, 32, p, i) | byte_bits(word(b, 4 * i), p, 1) << 2;
    for (int h = 0; h < 2; h++) {
        int s = 2 * p + h;
        Words low = entry(b, 96, 4, s % 8 * 2 + s / 8), high = entry(b, 104, 2, s % 4 * 4 + s / 4);
        out->scale[h] = half(b, 108) * number((low | high << 4) - 32);
    }
}

// A 6-bit scale (`which` 0) or min (1) of Q4_K and Q5_K. The last four borrow the top bits of the
// first four's bytes.
INLINE Floats six_bit_scale(Fields b, long p, int which) {
    Words first = word(b, 4 + 4 * which);
    int byte = p % 4 * 8;
    if (p < 4) return number(bits(first, byte, 6));
    return number(bits(word(b, 12), byte + 4 * which, 4) | (first >> (byte + 2) & 0x30));
}

INLINE void decode_Q4_K(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = byte_bits(word(b, 16 + p / 2 * 32 + 4 * i), p % 2 * 4, 4);
    out->scale[0] = half(b, 0) * six_bit_scale(b, p, 0);
    out->min[0] = half(b, 2) * six_bit_scale(b, p, 1);
}

INLINE void decode_Q5_K(Fields b, long p, Part *out) {
    EACH_WORD(i) {
        Words low = byte_bits(word(b, 48 + p / 2 * 32 + 4 * i), p % 2 * 4, 4);
        out->codes[i] = low | byte_bits(word(b, 16 + 4 * i), p, 1) << 4;
    }
    out->scale[0] = half(b, 0) * six_bit_scale(b, p, 0);
    out->min[0] = half(b, 2) * six_bit_scale(b, p, 1);
}

INLINE void decode_Q6_K(Fields b, long p, Part *out) {
    EACH_WORD(i) {
        Words low = byte_bits(word(b, p / 4 * 64 + p % 2 * 32 + 4 * i), p % 4 / 2 * 4, 4);
        out->codes[i] = low | two_bits(b, 128, p, i) << 4;
    }
    for (int h = 0; h < 2; h++) {
        Ints top = (Ints)(word(b, 192 + p / 2 * 4) << (24 - p % 2 * 16 - 8 * h));
        out->scale[h] = half(b, 208) * to_floats(top >> 24);
    }
}

INLINE void decode_IQ4_NL(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = look_up(b.code_book, nibbles(b, 2, i));
    out->scale[0] = half(b, 0);
}

INLINE void decode_IQ4_XS(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = look_up(b.code_book, nibbles(b, 8 + 16 * p, i));
    Words high = bits(load_shorts(field(b, 2, 2)), 2 * p, 2);
    out->scale[0] = half(b, 0) * number((entry(b, 4, 4, p) | high << 4) - 32);
}

INLINE void decode_MXFP4(Fields b, long p, Part *out) {
    EACH_WORD(i) out->codes[i] = look_up(b.code_book, nibbles(b, 1, i));
    // The scale is 2^(e - 128), which is subnormal for e below 2.
    Ints e = load_bytes(field(b, 0, 1)) & 255;
    out->scale[0] = choose(e < 2, (Floats)(((Words)e + 1) << 21), (Floats)(((Words)e - 1) << 23));
}

// An IQ2 or IQ3 code book opens with 16 values: eight magnitudes, then their negatives. A word for
// each entry follows, whose nibbles choose magnitudes: the low ones its first four, and in IQ2, the
// high ones its last four. This replaces indices with their entries. Scalar loads beat x86's
// gathers.
INLINE void fetch_entries(Fields b, Words *indices, int count) {
    const uint32_t *entries = (const uint32_t *)(b.code_book + 16);
    volatile uint32_t *lanes = (uint32_t *)indices;
    UNROLL
    for (int i = 0; i < count * LANES; i++) lanes[i] = entries[lanes[i]];
}

// Word i of a part, negated where its four of the eight `signs` say so.
INLINE Words signed_word(Fields b, Words magnitudes, Words signs, long i) {
    return look_up(b.code_book, magnitudes | spread(bits(signs, i % 2 * 4, 4)) << 3);
}

INLINE void iq2_codes(Fields b, Words indices[4], const Words signs[4], Part *out) {
    fetch_entries(b, indices, 4);
    EACH_WORD(i)
    out->codes[i] = signed_word(b, byte_bits(indices[i / 2], i % 2 * 4, 4), signs[i / 2], i);
}

INLINE void iq3_codes(Fields b, Words indices[8], const Words signs[4], Part *out) {
    fetch_entries(b, indices, 8);
    EACH_WORD(i) out->codes[i] = signed_word(b, indices[i], signs[i / 2], i);
}

// Seven signs imply the eighth, which makes the number of negatives even.
INLINE Words with_parity(Words seven) {
    Words parity = seven ^ seven << 4;
    parity ^= parity << 2;
    return seven | ((parity ^ parity << 1) & 128);
}

INLINE Floats odd_scale(Fields b, Words scale, float unit) {
    return half(b, 0) * number(2 * scale + 1) * unit;
}

INLINE void decode_IQ2_XXS(Fields b, long p, Part *out) {
    Words indices[4], signs[4], rest = word(b, 6 + 8 * p);
    EACH_PAIR(i) indices[i] = entry(b, 2 + 8 * p, 8, i);
    EACH_PAIR(i) signs[i] = with_parity(bits(rest, 7 * i, 7));
    iq2_codes(b, indices, signs, out);
    out->scale[0] = odd_scale(b, rest >> 28, 0.125f);
}

INLINE void decode_IQ2_XS(Fields b, long p, Part *out) {
    Words indices[4], signs[4];
    EACH_PAIR(i) indices[i] = entry(b, 2 + 8 * p, 16, i) & 511;
    EACH_PAIR(i) signs[i] = with_parity(entry(b, 2 + 8 * p, 16, i) >> 9);
    iq2_codes(b, indices, signs, out);
    for (int h = 0; h < 2; h++) out->scale[h] = odd_scale(b, entry(b, 66, 4, 2 * p + h), 0.125f);
}

INLINE void decode_IQ2_S(Fields b, long p, Part *out) {
    Words indices[4], signs[4], high = entry(b, 66, 8, p);
    EACH_PAIR(i) indices[i] = entry(b, 2 + 4 * p, 8, i) | bits(high, 2 * i, 2) << 8;
    EACH_PAIR(i) signs[i] = entry(b, 34 + 4 * p, 8, i);
    iq2_codes(b, indices, signs, out);
    for (int h = 0; h < 2; h++) out->scale[h] = odd_scale(b, entry(b, 74, 4, 2 * p + h), 0.125f);
}

INLINE void decode_IQ3_XXS(Fields b, long p, Part *out) {
    Words indices[8], signs[4], rest = word(b, 66 + 4 * p);
    EACH_WORD(i) indices[i] = entry(b, 2 + 8 * p, 8, i);
    EACH_PAIR(i) signs[i] = with_parity(bits(rest, 7 * i, 7));
    iq3_codes(b, indices, signs, out);
    out->scale[0] = odd_scale(b, rest >> 28, 0.25f);
}

INLINE void decode_IQ3_S(Fields b, long p, Part *out) {
    Words indices[8], signs[4], high = entry(b, 66, 8, p);
    EACH_WORD(i) indices[i] = entry(b, 2 + 8 * p, 8, i) | bits(high, i, 1) << 8;
    EACH_PAIR(i) signs[i] = entry(b, 74 + 4 * p, 8, i);
    iq3_codes(b, indices, signs, out);
    out->scale[0] = odd_scale(b, entry(b, 106, 4, p), 1);
}

INLINE Floats decode_F32(Fields b) { return (Floats)word(b, 0); }
INLINE Floats decode_F16(Fields b) { return half(b, 0); }
INLINE Floats decode_BF16(Fields b) { return (Floats)(load_shorts(field(b, 0, 2)) << 16); }

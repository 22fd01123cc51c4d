// AVX2 with FMA and F16C. portable.h says what each primitive computes.
#include <immintrin.h>

#define LANES 8
#define TILE_VECTORS 1
#define PANEL_VECTORS 2
#include "types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE void store_halves(void *to, Floats x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words load_shorts(const void *from) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}

INLINE Ints load_bytes(const void *from) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}

INLINE void store_bytes(void *to, Ints x) {
    __m128i high = _mm256_extracti128_si256((__m256i)x, 1);
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), high);
    _mm_storel_epi64(to, _mm_packs_epi16(shorts, shorts));
}

INLINE Words look_up(const int8_t table[16], Words codes) {
    __m256i values = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (Words)_mm256_shuffle_epi8(values, (__m256i)codes);
}

#define SIGNED_OFFSET 0

// vpmaddubsw sums two products in 16 bits, which have room for 2^(7 - bits) such sums. Its
// weights are unsigned, so a signed weight hands its sign to the activation.
INLINE Ints dot(Ints sum, const Words *codes, const int8_t *x, int words, int bits) {
    int run = bits == 8 ? 1 : 128 >> bits;
    __m256i pairs = _mm256_setzero_si256();
    UNROLL
    for (int i = 0; i < words; i++) {
        __m256i w = (__m256i)codes[i], four = _mm256_set1_epi32(read_int(x + 4 * i));
        if (bits == 8) four = _mm256_sign_epi8(four, w), w = _mm256_abs_epi8(w);
        pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(w, four));
        if ((i + 1) % run == 0 || i + 1 == words) {
            sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
            pairs = _mm256_setzero_si256();
        }
    }
    return sum;
}

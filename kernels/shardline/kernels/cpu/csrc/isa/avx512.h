// AVX-512 with VNNI. portable.h says what each primitive computes.
#include <immintrin.h>

#define LANES 16
#define TILE_VECTORS 2
#define PANEL_VECTORS 4
#include "types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE void store_halves(void *to, Floats x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Words load_shorts(const void *from) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}

INLINE Ints load_bytes(const void *from) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

INLINE void store_bytes(void *to, Ints x) {
    _mm_storeu_si128(to, _mm512_cvtsepi32_epi8((__m512i)x));
}

INLINE Words look_up(const int8_t table[16], Words codes) {
    __m512i values = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (Words)_mm512_shuffle_epi8(values, (__m512i)codes);
}

// vpdpbusd wants its weights unsigned.
#define SIGNED_OFFSET 128

INLINE Ints dot(Ints sum, const Words *codes, const int8_t *x, int words, int bits) {
    (void)bits;
    UNROLL
    for (int i = 0; i < words; i++) {
        __m512i four = _mm512_set1_epi32(read_int(x + 4 * i));
        sum = (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)codes[i], four);
    }
    return sum;
}

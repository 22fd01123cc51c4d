// NEON with the dot product extension. portable.h says what each primitive computes.
#include <arm_neon.h>

#define LANES 4
#define TILE_VECTORS 2
#define PANEL_VECTORS 4
#include "types.h"

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }

INLINE Floats load_halves(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}

INLINE void store_halves(void *to, Floats x) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x))); }
INLINE Words load_shorts(const void *from) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }

INLINE Ints load_bytes(const void *from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(read_int(from))))));
}

INLINE void store_bytes(void *to, Ints x) {
    int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
    memcpy(to, &bytes, LANES);
}

INLINE Words look_up(const int8_t table[16], Words codes) {
    return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
}

#define SIGNED_OFFSET 0

INLINE Ints dot(Ints sum, const Words *codes, const int8_t *x, int words, int bits) {
    (void)bits;
    UNROLL
    for (int i = 0; i < words; i += 4) {
        int8x16_t sixteen = vld1q_s8(x + 4 * i);
        sum = vdotq_laneq_s32(sum, (int8x16_t)codes[i], sixteen, 0);
        sum = vdotq_laneq_s32(sum, (int8x16_t)codes[i + 1], sixteen, 1);
        sum = vdotq_laneq_s32(sum, (int8x16_t)codes[i + 2], sixteen, 2);
        sum = vdotq_laneq_s32(sum, (int8x16_t)codes[i + 3], sixteen, 3);
    }
    return sum;
}

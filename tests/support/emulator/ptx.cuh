// Stands in for the kernels' own ptx.cuh: the same functions, as the PTX manual defines them.
#pragma once

#define INLINE inline

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

INLINE void let_next_kernel_start() {}
INLINE void wait_for_inputs() {}
template <int BYTES>
INLINE void prefetch(const u8*) {}
INLINE void prefetch(const void*) {}

INLINE float to_float(u16 h) { return _cvtsh_ss(h); }
INLINE u32 rounded(float a, float b) { return _cvtss_sh(a, 0) | (u32)_cvtss_sh(b, 0) << 16; }
INLINE float saturated(float x) { return x != x ? NAN : x > 65504 ? 65504 : x < -65504 ? -65504 : x; }
INLINE u32 to_half2(float a, float b) { return rounded(saturated(a), saturated(b)); }
INLINE u32 fma2(u32 a, u32 b, u32 c) {
  auto one = [&](int by) { return to_float(a >> by) * to_float(b >> by) + to_float(c >> by); };
  return rounded(one(0), one(16));
}
INLINE u32 sub2(u32 a, u32 b) { return fma2(b, 0xbc00bc00, a); }
INLINE u32 mul2(u32 a, u32 b) { return fma2(a, b, 0x80008000); }
INLINE u32 first2(u32 a) { return (a & 0xffff) * 0x10001; }
INLINE u32 second2(u32 a) { return (a >> 16) * 0x10001; }
INLINE u32 masked_or(u32 a, u32 mask, u32 bits) { return a & mask | bits; }
INLINE float fast_exp2(float x) { return exp2f(x); }

INLINE u32 pick_bytes(u32 a, u32 b, u32 picks) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, picks >>= 4) {
    u8 byte = ((uint64_t)b << 32 | a) >> 8 * (picks & 7);
    result |= (u32)(picks & 8 ? byte / 128 * 255 : byte) << 8 * i;
  }
  return result;
}

INLINE uint4 stream16(const void* p) { return *(const uint4*)p; }
INLINE uint4 stream16_once(const void* p) { return *(const uint4*)p; }
INLINE u8* dynamic_shared() { return shared_memory; }
INLINE u32 shared_address(const void* p) { return (const u8*)p - shared_memory + 128; }
INLINE void copy16(void* to, const void* from, int valid = 16) { queue_copy(to, from, valid); }
INLINE void copy16_once(void* to, const void* from, int valid) { copy16(to, from, valid); }
INLINE void commit_copies() { close_copy_group(); }
template <int PENDING>
INLINE void wait_for_copies() {
  finish_copies(PENDING);
}

static void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  struct Fragments {
    u32 top[2], bottom[2], b[2];
  };
  Lanes<Fragments> all({{a0, a2}, {a1, a3}, {b0, b1}});
  auto widen = [](const u32* four) { return _mm_cvtph_ps(_mm_loadl_epi64((const __m128i*)four)); };
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; i++) {
    __m128 sum = {};
    for (int k = 0; k < 4; k++) {
      const Fragments& row = all[4 * g + k];
      sum += widen(i < 2 ? row.top : row.bottom) * widen(all[4 * (2 * t + i % 2) + k].b);
    }
    c[i] += sum[0] + sum[1] + sum[2] + sum[3];
  }
}

static uint4 load_matrices(const void* row, bool transposed = false) {
  struct Halves {
    u16 at[8];
  };
  Lanes<Halves> rows(*(const Halves*)row);
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  auto one = [&](int m, int i) -> u32 {
    return transposed ? rows[8 * m + i].at[g] : rows[8 * m + g].at[i];
  };
  auto two = [&](int m) { return one(m, 2 * t) | one(m, 2 * t + 1) << 16; };
  return {two(0), two(1), two(2), two(3)};
}

INLINE uint4 load_transposed(const void* row) { return load_matrices(row, true); }

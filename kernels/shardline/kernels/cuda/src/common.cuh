// Activation formats, reductions and small functions that most kernels share.
// A struct that is a kernel's argument has only 8-byte fields: see `launch.py`.
#pragma once
#include "ptx.cuh"
#include "records.h"

#define KERNEL extern "C" __global__ void
#define UNROLL _Pragma("unroll")

constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LOWEST = -3.402823466e38f;

INLINE int lane_id() { return threadIdx.x % 32; }
INLINE int warp_id() { return threadIdx.x / 32; }
// Through a shuffle the compiler learns that all lanes agree, and keeps addresses in scalar
// registers.
INLINE int uniform_warp_id() { return __shfl_sync(ALL_LANES, warp_id(), 0); }

// The place of a half in a tile that `wgmma` can read. It is made of pieces of 8 rows by 64 columns,
// in which each row permutes its eights by its number, so that no column lies in one bank.
template <int WIDTH>
INLINE u32 swizzled(u32 row, u32 column) {
  return row / 8 * 8 * WIDTH + column / 64 * 512 + row % 8 * 64 + (column % 64 ^ row % 8 * 8);
}

INLINE float4 operator*(float4 a, float b) {
  return make_float4(a.x * b, a.y * b, a.z * b, a.w * b);
}
INLINE float4 operator*(float4 a, float4 b) {
  return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w);
}
INLINE float4 operator+(float4 a, float4 b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

// What a product leaves: float32 rows, as the partial sums of however many blocks shared the work.
// The reader adds them, in a fixed order, which saves a pass and keeps results reproducible.
struct Floats {
  const float* data;
  i64 stride, parts, part_stride;
  const float* bias;

  INLINE float at(int row, int column) const {
    const float* p = data + row * stride + column;
    float sum = *p + (bias ? bias[column] : 0.f);
#pragma unroll 4
    for (int i = 1; i < (int)parts; i++) sum += p[i * part_stride];
    return sum;
  }

  // Two values from each of N eights of columns. All loads of a part are in flight together.
  template <int N>
  INLINE void twos_at(float2 (&sums)[N], int row, int column) const {
    const float* p = data + row * stride + column;
    UNROLL for (int n = 0; n < N; n++)
      sums[n] = bias ? *(const float2*)(bias + column + 8 * n) : float2{};
#pragma unroll 1
    for (int i = 0; i < (int)parts; i++, p += part_stride) {
      UNROLL for (int n = 0; n < N; n++) {
        float2 part = *(const float2*)(p + 8 * n);
        sums[n].x += part.x, sums[n].y += part.y;
      }
    }
  }

  // The loads of the first AT_ONCE parts are in flight together.
  template <int AT_ONCE = 4>
  INLINE float4 four_at(int row, int column) const {
    const float* p = data + row * stride + column;
    float4 sum = bias ? *(const float4*)(bias + column) : float4{}, first[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      first[i] = i == 0 || i < (int)parts ? *(const float4*)(p + i * part_stride) : float4{};
    UNROLL for (int i = 0; i < AT_ONCE; i++)
      sum = sum + first[i];
#pragma unroll 4
    for (int i = AT_ONCE; i < (int)parts; i++) sum = sum + *(const float4*)(p + i * part_stride);
    return sum;
  }
};

// What a product reads: rows of halves, padded to spans of 128. In a span, the lane with t = 0..3
// multiplies columns 32t..32t + 31, eight at a time; its eights are stored between those of the
// other three lanes, so that the four read 64 adjacent bytes.
//
// A `wide` one is for `wgmma`, which takes the lanes' columns in turns of two. Each span of all its
// rows is one `swizzled` tile, which the copy engine can bring as it is. `stride` is between those.
struct Operand {
  u16* data;
  i64 stride, wide;

  INLINE u16* at(int row, int column) const {
    int eight = column & 1 | (column & 0x18) << 2;
    if (!wide)
      return data + row * stride + (column & ~0x7f | eight | column & 6 | (column & 0x60) >> 2);
    u32 place = eight | (column & 6) << 2 | (column & 0x60) >> 4;
    return data + (column >> 7) * stride + (swizzled<128>(row, 0) ^ swizzled<128>(0, place));
  }

  INLINE void set_four(int row, int column, float4 v) const {
    u32 *first = (u32*)at(row, column), a = to_half2(v.x, v.y), b = to_half2(v.z, v.w);
    if (wide)
      *first = a, *(u32*)((i64)first ^ 16) = b;
    else
      *(uint2*)first = make_uint2(a, b);
  }
};

// Rows that go to one expert: `count` entries, from `start`, of the list that `route` sorts.
struct ExpertTile {
  int expert, start, count;
};

INLINE u16 to_half(float x) { return (u16)to_half2(x, 0.f); }
// Two neighbouring results of `mma`, as its first operand.
INLINE uint4 to_fragment(const float (&a)[4], const float (&b)[4]) {
  return make_uint4(to_half2(a[0], a[1]), to_half2(a[2], a[3]), to_half2(b[0], b[1]),
                    to_half2(b[2], b[3]));
}
INLINE float sigmoid(float x) {
  return __fdividef(1.f, 1.f + fast_exp2(fminf(-1.44269504f * x, 115.f)));
}
INLINE float silu(float x) { return x * sigmoid(x); }

INLINE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
INLINE float4 silu(float4 a) { return make_float4(silu(a.x), silu(a.y), silu(a.z), silu(a.w)); }

// As `Activation` in records.py has them. (1 + tanh x) / 2 is sigmoid(2x).
INLINE float activate(int activation, float gate, float up) {
  if (activation == ACTIVATION_SILU) return silu(gate) * up;
  if (activation == ACTIVATION_RELU) return fmaxf(gate, 0.f) * up;
  if (activation == ACTIVATION_GELU)
    return gate * sigmoid(gate * (1.5957691f + 0.07135482f * gate * gate)) * up;
  gate = fminf(gate, 7.f);
  return gate * sigmoid(1.702f * gate) * (fmaxf(fminf(up, 7.f), -7.f) + 1);
}
INLINE float2 activate(int activation, float2 gate, float2 up) {
  return make_float2(activate(activation, gate.x, up.x), activate(activation, gate.y, up.y));
}
INLINE float4 activate(int activation, float4 gate, float4 up) {
  return make_float4(activate(activation, gate.x, up.x), activate(activation, gate.y, up.y),
                     activate(activation, gate.z, up.z), activate(activation, gate.w, up.w));
}

struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  template <class T>
  INLINE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Over each aligned group of LANES lanes; all of them get the result.
template <int LANES = 32, class T, class Op>
INLINE T warp_reduce(T x, Op op) {
  UNROLL for (int step = LANES / 2; step; step /= 2)
    x = op(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

// The sum over this lane and those before it.
template <class T>
INLINE T warp_scan(T x) {
  UNROLL for (int step = 1; step < 32; step *= 2) {
    T before = __shfl_up_sync(ALL_LANES, x, step);
    if (lane_id() >= step) x += before;
  }
  return x;
}

template <class T, class Op>
INLINE T block_reduce(T x, Op op, T neutral) {
  __shared__ T of_warp[32];
  x = warp_reduce(x, op);
  __syncthreads();
  if (lane_id() == 0) of_warp[warp_id()] = x;
  __syncthreads();
  return warp_reduce(lane_id() < blockDim.x / 32 ? of_warp[lane_id()] : neutral, op);
}

// An integer with the order of the float, and back.
INLINE u32 ordered(float x) {
  u32 bits = __float_as_uint(x + 0.f);  // -0 becomes +0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}
INLINE float unordered(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

// Every PTX instruction that the kernels use, each behind a name. No CUDA header is needed: a half
// is a u16, and a pair of halves is a u32 with the first in its low bits.
#pragma once

#define INLINE __device__ __forceinline__

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

// Dependent launch. A kernel may start while the one before it still runs. Until it has called
// wait_for_inputs it may read weights and the step's tables, and must touch nothing else.
INLINE void let_next_kernel_start() {
#if HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_inputs() {
#if HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Halves

INLINE float to_float(u16 h) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
}

// Too large a value becomes the largest half; a NaN stays one.
INLINE u32 to_half2(float first, float second) {
  u32 r;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(second), "f"(first));
  return r;
}

INLINE u32 sub2(u32 a, u32 b) {
  u32 r;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}

INLINE u32 mul2(u32 a, u32 b) {
  u32 r;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));
  return r;
}

INLINE u32 fma2(u32 a, u32 b, u32 c) {
  u32 r;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c));
  return r;
}

// One half of a pair, twice. The assembler folds these into the instruction that uses them.
INLINE u32 first2(u32 a) {
  u32 r;
  asm("{ .reg .b16 x, y; mov.b32 {x, y}, %1; mov.b32 %0, {x, x}; }" : "=r"(r) : "r"(a));
  return r;
}

INLINE u32 second2(u32 a) {
  u32 r;
  asm("{ .reg .b16 x, y; mov.b32 {x, y}, %1; mov.b32 %0, {y, y}; }" : "=r"(r) : "r"(a));
  return r;
}

// Byte i of the result is the byte of b:a that nibble i of `picks` names, from 0 to 7. If the
// nibble's fourth bit is set, it is that byte's top bit, eight times.
INLINE u32 pick_bytes(u32 a, u32 b, u32 picks) {
  u32 r;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(picks));
  return r;
}

// a & mask | bits. With two constants, the compiler would take two instructions.
INLINE u32 masked_or(u32 a, u32 mask, u32 bits) {
  u32 r;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(r) : "r"(a), "r"(mask), "r"(bits));
  return r;
}

INLINE float fast_exp2(float x) {
  float r;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(x));
  return r;
}

// Memory

// Weights are read once per step, so they pass by L1 and leave it to the activations.
INLINE uint4 stream16(const void* p) {
  uint4 r;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(p));
  return r;
}

// For bytes that are read once, and should be the first to leave L2.
INLINE i64 leave_first() {
  i64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

INLINE uint4 stream16_once(const void* p) {
  uint4 r;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(p), "l"(leave_first()));
  return r;
}

// Ask L2 for the 64 bytes there.
INLINE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// For a range. The whole warp calls this. Hopper's bulk prefetch is slower.
template <int BYTES>
INLINE void prefetch(const u8* p) {
#pragma unroll
  for (int base = 0; base < BYTES; base += 32 * 64)
    if (u32 at = base + threadIdx.x % 32 * 64; at < BYTES) prefetch(p + at);
}

INLINE u8* dynamic_shared() {
  extern __shared__ __align__(128) u8 bytes[];
  return bytes;
}

INLINE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

// Start to copy 16 bytes from global to shared memory. All but the first `valid` become zeros.
INLINE void copy16(void* to, const void* from, int valid = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid)
               : "memory");
}

INLINE void copy16_once(void* to, const void* from, int valid) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(
                   shared_address(to)), "l"(from), "r"(valid), "l"(leave_first())
               : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for all but this thread's latest PENDING committed groups.
template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Tensor cores. Lane 4g + t holds:
//   of A (16 x 16): a0 = row g, columns 2t and 2t + 1; a1 = row g + 8; a2, a3 = 8 columns further;
//   of B (16 x 8):  b0 = column g, rows 2t and 2t + 1; b1 = 8 rows further;
//   of C (16 x 8):  c[0], c[1] = row g, columns 2t and 2t + 1; c[2], c[3] = row g + 8.
INLINE void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of halves. Lane 8m + r points at row r of matrix m in shared memory, and lane
// 4g + t gets from each matrix columns 2t and 2t + 1 of row g.
INLINE uint4 load_matrices(const void* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

INLINE uint4 load_transposed(const void* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

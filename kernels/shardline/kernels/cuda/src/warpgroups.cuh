// What the sm_90a kernels share. A block has three warpgroups of 128 threads. The first fills rings
// in shared memory, and the other two multiply what is there. Blocks stay, and take items of work
// in turn, so the first runs ahead into the next item.
#pragma once
#include "common.cuh"
#include "hopper.cuh"

// For a lambda. In a kernel that has any call, the assembler runs products one by one.
#define INLINED __attribute__((always_inline))

constexpr int GROUP = 128, THREADS = 3 * GROUP, CONSUMER_WARPS = 8;

INLINE int consumer_warp() { return uniform_warp_id() - GROUP / 32; }

template <class T, int N>
INLINE void pin(T (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++)
    pin(values[i]);
}
INLINE void pin(uint4& v) { pin(v.x), pin(v.y), pin(v.z), pin(v.w); }

// Dynamic shared memory from its first multiple of 1,024 bytes, where a swizzle starts.
INLINE u8* aligned_shared() {
  return dynamic_shared() + (0 - shared_address(dynamic_shared())) % 1024;
}

// How `Wgmma` finds a `swizzled` tile of halves. Sums run along its rows, or down its columns if the
// product is TRANSPOSED.
template <int WIDTH>
struct Descriptor {
  u32 low;

  INLINE Descriptor(const void* tile) : low(shared_address(tile) >> 4 | (1024 >> 4) << 16) {}

  // `row` is a multiple of 8, and `column` of 16.
  INLINE i64 at(int row, int column) const {
    return (i64)(WIDTH | 1 << 30) << 32 | low + swizzled<WIDTH>(row, column) / 8;
  }
};

// A place in a ring, and how often it has been passed.
template <int SIZE>
struct Cursor {
  u32 stage = 0, parity = 0;

  INLINE void advance() {
    if (++stage == SIZE) stage = 0, parity ^= 1;
  }
};

template <int SIZE>
struct Ring {
  Barrier full[SIZE], empty[SIZE];

  INLINE void init(int fillers) {
    for (int s = 0; s < SIZE; s++)
      full[s].init(fillers), empty[s].init(32 * CONSUMER_WARPS);
    publish_shared();
  }

  // Waits until the stage is free. The result is where its fillers arrive.
  INLINE Barrier& claim(Cursor<SIZE> at) {
    empty[at.stage].wait(at.parity ^ 1);
    return full[at.stage];
  }

  INLINE void await(Cursor<SIZE> at) { full[at.stage].wait(at.parity); }

  // Every lane arrives. That costs no more than one for its warp, and racecheck can follow it.
  INLINE void release(u32 stage) { empty[stage].arrive(); }
};

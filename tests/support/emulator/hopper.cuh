// Stands in for the kernels' own hopper.cuh and wgmma.cuh. A product runs only when it is waited
// for, so a stage that was released too early shows.
#pragma once
#include <deque>
#include <functional>

#include "ptx.cuh"

struct Barrier {
  u16 count, missing;
  u32 phase : 1, bytes : 31;

  void init(int arrivals) { count = missing = arrivals, phase = bytes = 0; }
  void settle() {
    if (!missing && !bytes) missing = count, phase ^= 1, give_way(true);
  }
  void arrive() { missing--, settle(); }
  void arrive_for(u32 more) { bytes += more, arrive(); }
  void arrive_after_copies() { close_copy_group(), finish_copies(0), arrive(); }
  void copy(void* to, const void* from, u32 size, bool = false) {
    if (((uintptr_t)to | (uintptr_t)from | size) % 16) fputs("a copy is misaligned\n", stderr), abort();
    memcpy(to, from, size), bytes -= size, settle();
  }
  void arrive_with(void* to, const void* from, u32 size, bool = false) {
    arrive_for(size), copy(to, from, size);
  }
  void wait(u32 parity) {
    while (((volatile Barrier*)this)->phase == parity) give_way(false);
  }
};

INLINE bool is_elected() { return threadIdx.x % 32 == 0; }
INLINE uint4 load_global(const uint4* p) { return *p; }
INLINE void add_floats(void* p, uint4 bits) {
  for (int i = 0; i < 4; i++) ((float*)p)[i] += __uint_as_float((&bits.x)[i]);
}
template <class T>
INLINE T load_latest(const T* p) {
  return *p;
}
template <class T>
INLINE void send(T* p, T v) {
  *p = v, give_way(true);
}
INLINE void pause() { await_other_blocks(); }
INLINE void publish_shared() {}
INLINE void meet(int id, int threads) { named_barrier(id, threads, true); }
INLINE void signal(int id, int threads) { named_barrier(id, threads, false); }
template <int COUNT>
INLINE void shrink_registers() {}
template <int COUNT>
INLINE void grow_registers() {}
INLINE void pin(float&) {}
INLINE void pin(u32&) {}

// Each thread's products that have not run. An empty one ends a group.
static std::deque<std::function<void()>> products[1024];
static int product_groups[1024];

INLINE void begin_products() {}
INLINE void commit_products() { products[threadIdx.x].push_back({}), product_groups[threadIdx.x]++; }
template <int PENDING>
INLINE void wait_for_products() {
  for (auto& own = products[threadIdx.x]; product_groups[threadIdx.x] > PENDING; own.pop_front())
    own[0] ? own[0]() : (void)product_groups[threadIdx.x]--;
}

// Element (outer, k) of a descriptor's operand, which has a swizzle of 128 bytes.
static float element(i64 descriptor, int outer, int k, bool transposed) {
  u32 leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  u32 at = (descriptor & 0x3fff) * 16;
  if (transposed)
    at += outer / 64 * leading + outer % 64 * 2 + k / 8 * stride + k % 8 * 128;
  else
    at += outer / 8 * stride + outer % 8 * 128 + k * 2;
  return to_float(*(u16*)(shared_memory + (at ^ at >> 3 & 0x70) - shared_address(shared_memory)));
}

template <int N>
struct Wgmma {
  struct Rows {
    float at[2][16];
  };

  static void multiply(float* sums, const Rows& a, i64 b, bool add, bool transposed) {
    for (int i = 0; i < N / 4; i++) {
      float *own = sums + i / 2 * 4 + i % 2, upper = add ? own[0] : 0, lower = add ? own[2] : 0;
      for (int k = 0; k < 16; k++) {
        float value = element(b, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2, k, transposed);
        upper += a.at[0][k] * value, lower += a.at[1][k] * value;
      }
      own[0] = upper, own[2] = lower;
    }
  }

  static void run(float* sums, i64 a, i64 b, bool add) {
    products[threadIdx.x].push_back([=] {
      Rows rows;
      int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
      for (int i = 0; i < 32; i++) rows.at[i / 16][i % 16] = element(a, row + i / 16 * 8, i % 16, false);
      multiply(sums, rows, b, add, false);
    });
  }

  template <bool TRANSPOSED>
  static void run(float* sums, uint4 a, i64 b, bool add) {
    Lanes<uint4> all(a);
    Rows rows;
    for (int i = 0; i < 32; i++) {
      const u32* words = &all[threadIdx.x % 32 / 4 * 4 + i % 8 / 2].x;
      rows.at[i / 16][i % 16] = to_float(words[i / 16 + i % 16 / 8 * 2] >> i % 2 * 16);
    }
    products[threadIdx.x].push_back([=] { multiply(sums, rows, b, add, TRANSPOSED); });
  }
};

// Enough of CUDA C++ to run the kernels on an x86-64 CPU, a block at a time. Each thread is a fiber
// that runs until it meets a barrier or a warp-wide instruction.
#include <immintrin.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(...)
#define __grid_constant__

struct __align__(8) uint2 {
  unsigned x, y;
};
struct __align__(16) uint4 {
  unsigned x, y, z, w;
};
struct __align__(8) float2 {
  float x, y;
};
struct __align__(16) float4 {
  float x, y, z, w;
};
struct dim3 {
  unsigned x, y, z;
};
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

// scheduler.cpp
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char shared_memory[];
bool __syncthreads_or(bool vote);
// Publishes this lane's value, and returns all 32 lanes' values, 32 bytes apart.
const char* exchange(const void* value, int size);
// Asynchronous copies land only when they are waited for, so a missing wait shows.
void queue_copy(void* to, const void* from, int valid);
void close_copy_group();
void finish_copies(int pending_groups);
// Lets other threads run. `changed` tells that this one did what another may wait for.
void give_way(bool changed);
// Lets other blocks run, once this one has got as far as it can.
void await_other_blocks();
void named_barrier(int id, int threads, bool waits);
void run_grid(const unsigned* shape, void (*thread)(void**), void** parameters);

template <class T>
struct Lanes {
  const char* values;
  Lanes(const T& own) : values(exchange(&own, sizeof own)) { static_assert(sizeof own <= 32); }
  const T& operator[](int lane) const { return *(const T*)(values + 32 * lane); }
};

inline void __syncthreads() { __syncthreads_or(false); }
inline void __syncwarp() { Lanes<int> all(0); }
inline void __threadfence() {}
inline void __threadfence_system() { __sync_synchronize(); }
template <class T>
T __shfl_sync(unsigned, T x, int lane) {
  return Lanes<T>(x)[lane % 32];
}
template <class T>
T __shfl_xor_sync(unsigned, T x, int mask) {
  return Lanes<T>(x)[threadIdx.x % 32 ^ mask];
}
template <class T>
T __shfl_up_sync(unsigned, T x, unsigned by) {
  unsigned lane = threadIdx.x % 32;
  return Lanes<T>(x)[lane < by ? lane : lane - by];
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  Lanes<bool> all(vote);
  unsigned bits = 0;
  for (int i = 0; i < 32; i++) bits |= all[i] << i;
  return bits;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline unsigned __reduce_max_sync(unsigned, unsigned x) {
  Lanes<unsigned> all(x);
  for (int i = 0; i < 32; i++) x = all[i] > x ? all[i] : x;
  return x;
}
inline unsigned __reduce_min_sync(unsigned mask, unsigned x) {
  return ~__reduce_max_sync(mask, ~x);
}

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
T __ldg(const T* p) {
  return *p;
}
template <class T>
T __ldcg(const T* p) {
  return *p;
}
template <class T>
T atomicAdd(T* p, T x) {
  return std::exchange(*p, *p + x);
}
inline unsigned atomicOr(unsigned* p, unsigned x) { return std::exchange(*p, *p | x); }
inline unsigned atomicInc(unsigned* p, unsigned last) {
  return std::exchange(*p, *p >= last ? 0 : *p + 1);
}
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __expf expf
#define __sinf sinf
#define __cosf cosf

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** values, std::index_sequence<I...>) {
  kernel(*(Parameters*)values[I]...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** values) {
  call(kernel, values, std::index_sequence_for<Parameters...>());
}

#define EXPORT(kernel)                                                    \
  extern "C" void launch_##kernel(const unsigned* shape, void** values) { \
    run_grid(shape, [](void** values) { call(kernel, values); }, values); \
  }

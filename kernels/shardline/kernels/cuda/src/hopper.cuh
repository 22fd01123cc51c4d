// The PTX that only sm_90a has, or that only its kernels use: warpgroup products, bulk copies, and
// the barriers that join them.
#pragma once
#include "ptx.cuh"
#include "wgmma.cuh"

// It passes from one phase to the next once `count` arrivals and all expected bytes are in.
struct Barrier {
  i64 word;

  INLINE void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count));
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives when this thread's `copy16`s so far have landed.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Arrives, and has the phase last until the copy engine has brought so many bytes.
  INLINE void arrive_for(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Some of those bytes. Those that are read `once` are the first to leave L2.
  INLINE void copy(void* to, const void* from, u32 bytes, bool once = false) {
    i64 policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    if (once) policy = leave_first();
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%1], [%2], %3, [%0], %4;" ::"r"(shared_address(this)), "r"(shared_address(to)), "l"(from),
        "r"(bytes), "l"(policy)
        : "memory");
  }

  INLINE void arrive_with(void* to, const void* from, u32 bytes, bool once = false) {
    arrive_for(bytes), copy(to, from, bytes, once);
  }

  // Until the phase of this parity is over.
  INLINE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred over;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra again; }" ::"r"(shared_address(this)), "r"(parity)
        : "memory");
  }
};

// True in one lane of a whole warp. The assembler then needs no loop over the lanes for a bulk copy.
INLINE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred own; elect.sync _|own, 0xffffffff; selp.b32 %0, 1, 0, own; }"
               : "=r"(elected));
  return elected;
}

INLINE uint4 load_global(const uint4* p) {
  uint4 r;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(p)
               : "memory");
  return r;
}

// Words that blocks exchange while they run, through L2.
INLINE uint4 load_latest(const uint4* p) {
  uint4 r;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "l"(p)
               : "memory");
  return r;
}
INLINE float load_latest(const float* p) {
  float r;
  asm volatile("ld.relaxed.gpu.global.f32 %0, [%1];" : "=f"(r) : "l"(p) : "memory");
  return r;
}
INLINE void send(u32* p, u32 v) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
}
INLINE void send(float2* p, float2 v) {
  asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(p), "f"(v.x), "f"(v.y)
               : "memory");
}

// Between two looks at such a word. The trip to L2 is long enough.
INLINE void pause() {}

INLINE void add_floats(void* p, uint4 bits) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(bits.x), "r"(bits.y),
               "r"(bits.z), "r"(bits.w)
               : "memory");
}

// Between ordinary writes to shared memory, and the tensor cores' or the copy engine's use of it.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barrier `id`, from 1, opens when `threads` have come to either of these.
INLINE void meet(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
INLINE void signal(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int COUNT>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Products run beside the code that starts them. `begin_products` comes after the last change to
// their registers, and `pin` keeps the compiler from moving such a change, or a use, across.
INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
INLINE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// What the kernels ask of the machine: its instruction sets, and memory.
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "step.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

// How many of this platform's builds, in the order of build.py, the processor can run.
EXPORT int usable_builds(void) {
#if defined(__x86_64__)
    // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    return avx512 ? 3 : 2;
#elif defined(__aarch64__) && defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? 2 : 1;
#elif defined(__ARM_FEATURE_DOTPROD)
    return 2;
#else
    return 1;
#endif
}

// Uninitialized memory, committed only as it is touched. Huge pages spare a `dense` buffer, such as
// weights, most TLB misses. They would commit too much of any other.
EXPORT void *reserve(long bytes, bool dense) {
    const long huge_page = 2 << 20;
    void *memory;
    if (posix_memalign(&memory, dense && bytes >= huge_page ? huge_page : getpagesize(), bytes))
        return NULL;
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
    return memory;
}

EXPORT void unreserve(void *memory) { free(memory); }

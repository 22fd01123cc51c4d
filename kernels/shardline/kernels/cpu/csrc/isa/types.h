// Vectors of LANES values, in the vector extension that GCC and Clang share.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
// For loops whose counts are constant once inlined, so that their arrays live in registers.
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Half; // the bits of an IEEE binary16

INLINE int32_t read_int(const void *from) {
    int32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

// The rows that a lane of `wide_product.cu` multiplies, and the way out for their sums.
//
// The tensor cores idle while sums are stored. Any lane can read any row from shared memory, so
// lanes take the rows that make their stores whole: four adjacent columns, or if GATED two whose
// neighbours in a wide Operand belong to the same warp.
#pragma once
#include "wide_items.cuh"

constexpr int ROUNDS = TOKENS / 32;

// Where the lane finds the two rows of its `t`th product, and which two of that row tile they are.
INLINE int own_slot(int t) {
  return GATED ? 8 * t + consumer_warp() / 4 * 4 + lane_id() / 8
               : 2 * consumer_warp() + lane_id() / 4 % 2;
}
INLINE int own_pair(int t) {
  return GATED ? consumer_warp() % 4 * 2 + lane_id() / 4 % 2 : lane_id() / 8 * 2 + t;
}

// A lane knows these of every 32nd token.
struct Targets {
  u32 rows[ROUNDS];
  float weights[ROUNDS];
};

// An expert's last halves are in plain order, and all others wide.
INLINE void* result_at(const Arguments& a, int part, u32 row, int column) {
  if (HALVES && (GATED || !ROUTED)) return Operand{(u16*)a.out, a.out_stride, 1}.at(row, column);
  i64 place = part * a.part_stride + column + (i64)row * (u32)a.out_stride;
  return (u8*)a.out + place * (HALVES ? 2 : 4);
}

// As bits. Halves fill only the first words.
INLINE uint4 results(const Sums& sums, const Biases& biases, int n, float factor) {
  auto value = [&](int t, int half) { return finished(sums, biases, t, n, half) * factor; };
  if (HALVES)
    return {to_half2(value(0, 0), value(0, 1)), GATED ? 0 : to_half2(value(1, 0), value(1, 1))};
  auto bits = [&](int t, int half) { return __float_as_uint(value(t, half)); };
  return {bits(0, 0), bits(0, 1), bits(1, 0), bits(1, 1)};
}

INLINE void put(void* place, uint4 bits) {
  if (ADDS)  // each sum has one addend, so their order is fixed
    add_floats(place, bits);
  else if (!HALVES)
    *(uint4*)place = bits;
  else if (GATED)
    *(u32*)place = bits.x;
  else if (ROUTED)
    *(uint2*)place = {bits.x, bits.y};
  else
    *(u32*)place = bits.x, *(u32*)((i64)place ^ 16) = bits.y;
}

INLINE void store_sums(const Sums& sums, const Arguments& a, const Item& item,
                       const Targets& targets, float scale, const BiasTables& tables) {
  int row_tiles = item.segment.row_tiles, tile = item.row_tile(own_slot(0));
  int among_all = item.tokens.group * row_tiles + min(tile, row_tiles - 1);
  int column = item.segment.first_column + 16 * (ROUTED ? tile : among_all) + 2 * own_pair(0);
  int count = item.tokens.count, own_count = tile < row_tiles ? count : 0;
  Biases biases(tables, 8 * among_all + own_pair(0), 8 * among_all + own_pair(1));
  UNROLL for (int round = 0; round < ROUNDS; round++) {
    if (32 * round >= count) break;
    uint4 bits[8];
    u32 rows[8];
    UNROLL for (int i = 0; i < 8; i++) {
      float factor = scale;
      if (ROUTED && !GATED) factor *= __shfl_sync(ALL_LANES, targets.weights[round], own_token(i));
      rows[i] = __shfl_sync(ALL_LANES, targets.rows[round], own_token(i));
      bits[i] = results(sums, biases, 8 * round + i, factor);
    }
    // Or else each token's arithmetic moves into its branch, where it waits for the one before.
    UNROLL for (int i = 0; i < 8; i++)
      HALVES ? pin(bits[i].x) : pin(bits[i]);
    UNROLL for (int i = 0; i < 8; i++)
      if (32 * round + own_token(i) < own_count)
        put(result_at(a, item.part, rows[i], column), bits[i]);
  }
}

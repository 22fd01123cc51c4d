// One layer's KV pool: [page][head], each [keys | values], each PAGE_TOKENS rows. A LATENT pool has
// keys only. A row is halves, or if QUANTIZED bytes (value + 128); those rows are followed by a
// half per 32 values, their scale.
#pragma once
#include "common.cuh"
#include "records.h"

template <int WIDTH>
struct Rows {
  static constexpr int BYTES = PAGE_TOKENS * (QUANTIZED ? WIDTH / 32 * 34 : WIDTH * 2);
  u8* base;

  INLINE u16* halves(int token) const { return (u16*)base + token * WIDTH; }
  INLINE u8* bytes(int token) const { return base + token * WIDTH; }
  INLINE u16* scales(int token) const { return (u16*)bytes(PAGE_TOKENS) + token * (WIDTH / 32); }
};

struct Pool {
  static constexpr int HEAD_BYTES =
      Rows<KEY_WIDTH>::BYTES + (LATENT ? 0 : Rows<VALUE_WIDTH>::BYTES);
  u8* data;
  i64 heads;

  INLINE Rows<KEY_WIDTH> keys(int page, int head) const {
    return {data + (page * heads + head) * HEAD_BYTES};
  }
  INLINE Rows<VALUE_WIDTH> values(int page, int head) const {
    return {keys(page, head).base + Rows<KEY_WIDTH>::BYTES};
  }
};

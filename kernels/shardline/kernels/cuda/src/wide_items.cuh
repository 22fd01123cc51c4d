// How `wide_product.cu` cuts a product into items of work, and which of them a block takes.
#pragma once
#include "product.cuh"
#include "warpgroups.cuh"

constexpr int SLOTS = 2 * CONSUMER_WARPS;  // row tiles in an item

struct Shape {
  i64 tiles, blocks, splits;  // of tokens, along the rows, and along a row's length
  i64 band;                   // tiles that run together
  i64 read_once;              // whether items seldom have the same weights
  const Step* step;           // unless null, the tokens are only its kept rows
};

struct Item {
  Tokens tokens;
  Segment segment;
  int block, part;
  u32 begin, end;  // slabs

  // If GATED, the up matrix has the later half of the slots, and each half its even tiles first.
  INLINE int row_tile(int slot) const {
    return GATED ? block * SLOTS / 2 + slot % 4 * 2 + slot / 4 % 2 : block * SLOTS + slot;
  }
};

// Items that run together are a band of tiles by as many blocks as that leaves room for, so that L2
// holds what they share. An expert's tile is on its way while the item before it runs.
template <bool FIRST_ONLY = false, class Visit>
INLINE void for_own_items(const Arguments& a, const Segments& segments, Shape shape, Visit visit) {
  u32 tiles = shape.tiles, blocks = shape.blocks, splits = shape.splits, band = shape.band;
  u32 slabs = ((u32)a.units + 3) / 4, items = tiles * blocks * splits;
  ExpertTile coming = ROUTED ? expert_tile(a, blockIdx.x / blocks) : ExpertTile{};
#pragma unroll 1
  for (u32 index = blockIdx.x; index < items; index += gridDim.x) {
    u32 block = index % blocks, part = 0;
    Tokens tokens;
    if (ROUTED) {
      tokens = routed_tokens(a, coming);
      coming = expert_tile(a, min(index + gridDim.x, items - 1) / blocks);
    } else {
      part = index / (tiles * blocks);
      u32 own = index % (tiles * blocks), first = own / (band * blocks) * band;
      u32 inside = own - first * blocks, width = min(band, tiles - first);
      block = inside / width, tokens = dense_tokens(a, first + inside % width);
      if (shape.step) {
        tokens.pairs = shape.step->kept;
        tokens.count = min(tokens.count, (int)shape.step->num_kept - tokens.start);
      }
    }
    Segment segment = find_segment(segments, block);
    if (tokens.count > 0)
      visit(Item{tokens, segment, (int)(block - segment.first_block), (int)part,
                 slabs * part / splits, slabs * (part + 1) / splits});
    if (FIRST_ONLY) break;
  }
}

// The warp of `chain.cu` that fills the ring with weights.
#pragma once
#include "chain.cuh"

class Loader {
  // One of the row tiles at hand. With ALL_EXPERTS, it is the first expert's.
  struct Source {
    const u8* tiles;
    u32 tile_bytes, format;
  };

  Shared& shared;
  u32 issued = 0, landed = 0, freed = 0;  // chunks
  int experts = 0;                        // that were chosen
  bool hurries;                           // with experts, which lie far apart and take longer
  u32 turn = 0, head = 0;                 // where the ring's turn began, and the place in it

  INLINE Source find(const Phase& p, const Share& share, u32 tile) const {
    const Matrix* matrix = p.matrices;
    u32 row_tile = tile;
    if ((int)p.gated) {
      matrix += tile % 2, row_tile = tile / 2;
      if (u32 each = matrix->row_tiles; has_layout(p, EACH_EXPERT))
        row_tile = shared.chosen.experts[row_tile / each] * each + row_tile % each;
    } else {
#pragma unroll 1
      for (; tile >= (u32)matrix->end_tile; matrix++)
        row_tile = tile - (u32)matrix->end_tile;
    }
    u32 format = matrix->format, tile_bytes = tile_bytes_of<FORMATS>(format);
    return {matrix->tiles + (i64)row_tile * (share.length * tile_bytes), tile_bytes, format};
  }

  INLINE void make_room(u32 bytes) {
    if (head + bytes > RING_BYTES) turn += RING_BYTES, head = 0;
#pragma unroll 1
    for (; freed < issued; freed++) {
      u32 held = turn + head + bytes - shared.starts[freed % SLOTS];
      if (held <= RING_BYTES && issued - freed < SLOTS) break;
      shared.empty[freed % SLOTS].wait(parity_of(freed));
    }
  }

  // More would only queue, and delay the mail.
  INLINE void limit_flight(u32 end) {
#pragma unroll 1
    for (landed = max(landed, freed); landed < issued; landed++) {
      if (end - shared.starts[landed % SLOTS] <= FLIGHT_BYTES) break;
      shared.full[landed % SLOTS].wait(parity_of(landed));
    }
  }

  // A lane has one of the chunk's tiles, and copies a `run` of none or more from there on.
  INLINE void load(const Source& source, u32 tiles, u32 own_tile, u32 run) {
    u32 slot = issued % SLOTS, bytes = tiles * source.tile_bytes, end = turn + head;
    make_room(bytes);
    __syncwarp();
    if (lane_id() == 0)
      shared.starts[slot] = turn + head, shared.chunks[slot] = make_uint2(head, 1 << source.format);
    u8* target = shared.ring() + head + lane_id() * source.tile_bytes;
    const u8* from = source.tiles + (i64)own_tile * source.tile_bytes;
    if (!hurries) limit_flight(end);
    if (run)
      shared.full[slot].arrive_with(target, from, run * source.tile_bytes, true);
    else if (lane_id() < CHUNK_TILES)
      shared.full[slot].arrive();
    issued++, head += bytes;
    __syncwarp();
  }

  INLINE void list_experts() {
    Chosen& chosen = shared.chosen;
    meet(ROWS_ROUTED, 32 * FIRST_WRITER);
    experts = 0;
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      u32 mask = chosen.takers[32 * i + lane_id()], taken = __ballot_sync(ALL_LANES, mask);
      int place = experts + __popc(taken & (1u << lane_id()) - 1);
      if (mask) chosen.experts[place] = 32 * i + lane_id(), chosen.masks[place] = mask;
      experts += __popc(taken);
    }
    if (lane_id() == 0) chosen.count = experts;
    __syncwarp();
    shared.listed.arrive();
  }

 public:
  INLINE Loader(Shared& shared) : shared(shared) {
    if (const float* bias = shared.chain.routing.router.bias)
      prefetch<4 * EXPERTS>((const u8*)bias);
  }

  INLINE void run(const Phase& p) {
    if (has_layout(p, EACH_EXPERT)) list_experts();
    Share share(p, experts);
    bool all_experts = has_layout(p, ALL_EXPERTS);
    u32 length = share.length * share.groups;
    hurries = all_experts || has_layout(p, EACH_EXPERT);
#pragma unroll 1
    for (int tile = share.first; tile < share.end; tile += share.stride) {
      int count = tile + share.apart < share.end ? 2 : 1;
      Source own = find(p, share, tile), other = own;
      if (count == 2) other = find(p, share, tile + share.apart);
      UNROLL for (int t = 0, column = 16 * tile; t < 2; t++, column += 16 * share.apart)
        if (p.gain && column < (int)p.halves_width) prefetch<64>((const u8*)(p.gain + column));
#pragma unroll 1
      for (u32 done = 0; done < length; done += CHUNK_TILES) {
        u32 tiles = min(length - done, (u32)CHUNK_TILES), own_tile = done,
            run = lane_id() ? 0 : tiles;
        if (all_experts && lane_id() < tiles) {
          u32 listed = (done + lane_id()) / share.length,
              along = done + lane_id() - listed * share.length;
          own_tile = shared.chosen.experts[listed] * (u32)p.row_tiles * share.length + along;
          run = lane_id() && along ? 0 : min(tiles - lane_id(), share.length - along);
        }
#pragma unroll 1
        for (int t = 0; t < count; t++) {
          Source next = other;
          load(own, tiles, own_tile, run);
          other = own, own = next;
        }
      }
    }
  }
};

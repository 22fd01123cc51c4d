// How matrices lie in device memory. They are repacked at load, without loss, for the tensor cores.
//
// A unit is 32 adjacent weights of one row. A slab is 16 rows by 4 units, and is what one warp
// loads at once: lane 4g + t gets unit t of rows 2g and 2g + 1, so it can decode with no help from
// other lanes. A slab holds, each indexed by lane: the two units' code words, 16 bytes at a time;
// then their scales. A tile is 16 rows by 256 weights: [slab | a header per row | slab].
// Tiles follow each other along the row.
#pragma once
#include "common.cuh"

// Bytes of scales per unit may be 0, 1, 2 or 4, and bytes of header per row of a tile 0, 2 or 4.
template <int WORDS_, int SCALE_BYTES_, int HEADER_BYTES_>
struct Format {
  static constexpr int WORDS = WORDS_, SCALE_BYTES = SCALE_BYTES_, HEADER_BYTES = HEADER_BYTES_;
  static constexpr int CODES = 32 * 8 * WORDS, SLAB = CODES + 32 * 2 * SCALE_BYTES;
  static constexpr int HEADERS = 16 * HEADER_BYTES, TILE = 2 * SLAB + HEADERS;

  struct Unit {
    u32 code[WORDS];
    u32 scale, header;  // bits past their declared bytes are arbitrary
  };

  static INLINE u32 slab_offset(u32 slab) { return slab / 2 * TILE + slab % 2 * (SLAB + HEADERS); }
  static INLINE u32 header_offset(u32 slab) { return slab / 2 * TILE + SLAB; }
  // Of the SLAB + HEADERS bytes that hold all of a slab.
  static INLINE u32 range_offset(u32 slab) { return slab / 2 * TILE + slab % 2 * SLAB; }
  static INLINE i64 row_tile_bytes(u32 units) { return (units + 7) / 8 * TILE; }
};

// Where weights are. If only one block reads them, L2 had better keep other things.
enum Source { GLOBAL, GLOBAL_ONCE, SHARED };

template <class T, Source FROM>
INLINE T load_weights(const u8* p) {
  if constexpr (FROM == SHARED)
    return *(const T*)p;
  else if constexpr (sizeof(T) == 16)
    return FROM == GLOBAL_ONCE ? stream16_once(p) : stream16(p);
  else
    return __ldg((const T*)p);
}

// Two values of BYTES bytes each, side by side. They are parted only when used: an instruction
// right after the load would stall the warp for the whole trip to memory.
template <int BYTES>
struct Two {
  uint2 bits;

  template <Source FROM>
  INLINE void load(const u8* p) {
    if constexpr (BYTES == 4) bits = load_weights<uint2, FROM>(p);
    if constexpr (BYTES == 2) bits.x = load_weights<u32, FROM>(p);
    if constexpr (BYTES == 1) bits.x = load_weights<u16, FROM>(p);
  }

  INLINE u32 operator[](int i) const {
    return !i ? bits.x : BYTES == 4 ? bits.y : bits.x >> 8 * BYTES % 32;
  }

  static INLINE void store(u8* p, u32 first, u32 second) {
    for (int i = 0; i < BYTES; i++) p[i] = first >> 8 * i, p[BYTES + i] = second >> 8 * i;
  }
};

// One lane's share of a slab.
template <class F>
struct Slab {
  u32 words[2 * F::WORDS];
  Two<F::SCALE_BYTES> scales;
  Two<F::HEADER_BYTES> headers;

  // The unit of row 2g + half.
  INLINE typename F::Unit unit(int half) const {
    typename F::Unit u;
    UNROLL for (int i = 0; i < F::WORDS; i++)
      u.code[i] = words[half * F::WORDS + i];
    u.scale = scales[half], u.header = headers[half];
    return u;
  }

  template <Source FROM = GLOBAL>
  INLINE void load(const u8* row_tile, u32 slab, u32 lane) {
    u32 at = F::slab_offset(slab);
    const u8* p = row_tile + (at + 16 * lane);
    UNROLL for (int i = 0; i < F::WORDS / 2; i++) {
      uint4 v = load_weights<uint4, FROM>(p + 512 * i);
      words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
    }
    if constexpr (F::WORDS % 2) {
      uint2 v = load_weights<uint2, FROM>(row_tile + (at + F::CODES - 256 + 8 * lane));
      words[2 * F::WORDS - 2] = v.x, words[2 * F::WORDS - 1] = v.y;
    }
    scales.template load<FROM>(row_tile + (at + F::CODES + 2 * F::SCALE_BYTES * lane));
    u32 header = F::header_offset(slab) + 2 * F::HEADER_BYTES * (lane / 4);
    headers.template load<FROM>(row_tile + header);
  }

  static INLINE void store(const typename F::Unit (&units)[2], u8* row_tile, u32 slab, u32 lane) {
    auto word = [&](int i) { return units[i / F::WORDS].code[i % F::WORDS]; };
    u8* p = row_tile + F::slab_offset(slab);
    UNROLL for (int i = 0; i < F::WORDS / 2; i++)
      *(uint4*)(p + 512 * i + 16 * lane) =
          make_uint4(word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3));
    if constexpr (F::WORDS % 2)
      *(uint2*)(p + F::CODES - 256 + 8 * lane) =
          make_uint2(word(2 * F::WORDS - 2), word(2 * F::WORDS - 1));
    Two<F::SCALE_BYTES>::store(p + F::CODES + 2 * F::SCALE_BYTES * lane, units[0].scale,
                               units[1].scale);
    u8* header = row_tile + F::header_offset(slab) + 2 * F::HEADER_BYTES * (lane / 4);
    if (slab % 2 == 0 && lane % 4 == 0)
      Two<F::HEADER_BYTES>::store(header, units[0].header, units[1].header);
  }

  static INLINE void fetch_ahead(const u8* row_tile, u32 slab) {
    prefetch<F::SLAB + F::HEADERS>(row_tile + F::range_offset(slab));
  }
};

// A warp per slab, blockIdx.y the row tile and blockIdx.z the group. `block_of(row, unit)` is the
// GGUF block that holds a unit, among `block_units`.
template <class F, class Blocks>
INLINE void pack_slabs(u8* tiles, int rows, int units, int block_units, Blocks block_of) {
  int slab = blockIdx.x * (blockDim.x / 32) + warp_id(), unit = 4 * slab + lane_id() % 4;
  if (slab >= (units + 7) / 8 * 2) return;
  typename F::Unit packed[2] = {};
  UNROLL for (int half = 0; half < 2; half++) {
    int row = 16 * blockIdx.y + lane_id() / 4 * 2 + half;
    if (row < rows && unit < units) F::pack(packed[half], block_of(row, unit), unit % block_units);
  }
  i64 row_tile = blockIdx.z * gridDim.y + blockIdx.y;
  Slab<F>::store(packed, tiles + row_tile * F::row_tile_bytes(units), slab, lane_id());
}

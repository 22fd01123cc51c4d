// How matrices lie in device memory. They are repacked at load, without loss, for the tensor cores.
//
// A unit is 32 adjacent weights of one row. A slab is 16 rows by 4 units, and is what one warp
// loads at once: lane 4g + t gets unit t of rows g and g + 8, so it can decode with no help from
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

  static INLINE int slab_offset(int slab) { return slab / 2 * TILE + slab % 2 * (SLAB + HEADERS); }
  static INLINE int header_offset(int slab) { return slab / 2 * TILE + SLAB; }
  static INLINE i64 row_tile_bytes(int units) { return (i64)((units + 7) / 8) * TILE; }
};

// Two values of BYTES bytes each, side by side.
template <int BYTES>
INLINE void load_two(const u8* array, int index, u32& first, u32& second) {
  if constexpr (BYTES == 4) {
    uint2 both = __ldg((const uint2*)array + index);
    first = both.x, second = both.y;
  } else if constexpr (BYTES > 0) {
    first = BYTES == 2 ? __ldg((const u32*)array + index) : __ldg((const u16*)array + index);
    second = first >> 8 * BYTES;
  }
}

template <int BYTES>
INLINE void store_two(u8* array, int index, u32 first, u32 second) {
  for (int i = 0; i < BYTES; i++) {
    array[2 * BYTES * index + i] = first >> 8 * i;
    array[2 * BYTES * index + BYTES + i] = second >> 8 * i;
  }
}

// One lane's share of a slab.
template <class F>
struct Slab {
  typename F::Unit unit[2];

  INLINE u32& word(int i) { return unit[i / F::WORDS].code[i % F::WORDS]; }

  INLINE void load(const u8* row_tile, int slab, int lane) {
    const u8* p = row_tile + F::slab_offset(slab);
    UNROLL for (int i = 0; i < F::WORDS / 2; i++) {
      uint4 v = stream16(p + 512 * i + 16 * lane);
      word(4 * i) = v.x, word(4 * i + 1) = v.y, word(4 * i + 2) = v.z, word(4 * i + 3) = v.w;
    }
    if constexpr (F::WORDS % 2)
      load_two<4>(p + F::CODES - 256, lane, word(2 * F::WORDS - 2), word(2 * F::WORDS - 1));
    load_two<F::SCALE_BYTES>(p + F::CODES, lane, unit[0].scale, unit[1].scale);
    const u8* headers = row_tile + F::header_offset(slab);
    load_two<F::HEADER_BYTES>(headers, lane / 4, unit[0].header, unit[1].header);
  }

  INLINE void store(u8* row_tile, int slab, int lane) {
    u8* p = row_tile + F::slab_offset(slab);
    UNROLL for (int i = 0; i < F::WORDS / 2; i++)
      *(uint4*)(p + 512 * i + 16 * lane) =
          make_uint4(word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3));
    if constexpr (F::WORDS % 2)
      store_two<4>(p + F::CODES - 256, lane, word(2 * F::WORDS - 2), word(2 * F::WORDS - 1));
    store_two<F::SCALE_BYTES>(p + F::CODES, lane, unit[0].scale, unit[1].scale);
    if (slab % 2 == 0 && lane % 4 == 0)
      store_two<F::HEADER_BYTES>(row_tile + F::header_offset(slab), lane / 4, unit[0].header,
                                 unit[1].header);
  }

  static INLINE void fetch_ahead(const u8* row_tile, int slab) {
    prefetch(row_tile + slab / 2 * F::TILE + slab % 2 * F::SLAB, F::SLAB + F::HEADERS);
  }
};

// What the three kinds of warp in `chain.cu` share: the phases, a block's share of each, and the
// block's memory.
#pragma once
#include "formats.cuh"
#include "hopper.cuh"
#include "route.cuh"

constexpr int WARPS = 16;  // that multiply; the next loads, and up to two more write
constexpr int FIRST_WRITER = WARPS + 1, THREADS = 32 * (FIRST_WRITER + 2);
constexpr int MOST_ROWS = 8, MOST_MATRICES = 4, SLOTS = 16;
constexpr int CHUNK_TILES = WARPS / 2;  // so that each warp has a slab

// Which weights meet which columns of x.
enum Layout {
  PLAIN,
  BY_HEAD,      // group g of the matrix has spans of x to itself
  EACH_EXPERT,  // each chosen expert reads x, and writes whole tiles' columns of its own
  ALL_EXPERTS,  // those are x, and the chosen experts side by side are the matrix
};

struct Matrix {
  const u8* tiles;
  i64 row_tiles;  // per group
  i64 end_tile;   // among those of the phase
  i64 format;     // which of FORMATS
};

// One product. Its row tiles count through its matrices, or if `gated` take turns between the two.
struct Phase {
  const u16* x;
  i64 x_stride, x_is_mail;
  i64 x_is_unfinished;  // as the halves of a phase with `gain` are
  i64 units, layout, row_tiles, gated, activation;
  i64 routes;  // before it multiplies
  __align__(8) float scale;
  const float* biases[2];  // [group][row]
  Floats gate;
  float* floats;
  i64 floats_stride, adds;
  // The first `halves_width` results. Unless it is 0, each `halves_head` of them take a step.
  u16* halves;
  i64 halves_stride, halves_width, halves_head, halves_step;
  __align__(8) float halves_scale;
  // For their norm. Their mean square is not known yet, so one that `adds` goes by its last
  // norm's.
  const float* gain;
  float* squares;  // mail: [row][block]
  __align__(8) float epsilon;
  Matrix matrices[MOST_MATRICES];
};

struct Routing {
  Floats logits;
  Router router;
  __align__(8) float scale;
  const Step* step;
};

// What lasts from one launch to the next.
struct State {
  float units[MOST_ROWS];        // one over each row's RMS, at the stream's last norm
  float corrections[MOST_ROWS];  // that finish the last one that a phase began
};

struct Chain {
  i64 count, rows;
  State* state;
  uint4* next_mail;  // for the next chain
  i64 next_mail_bytes;
  Routing routing;
  Phase phases[MOST_PHASES];
};

struct Chosen {
  u32 takers[32 * PER_LANE];  // by expert, a bit for each row
  u16 experts[MOST_ROWS * 32];
  u8 masks[MOST_ROWS * 32];  // the takers of those
  int count;
  Choice choices[MOST_ROWS][32];  // with weights as shares of `largest`
  __align__(8) float largest[MOST_ROWS];
};

// The ring of weights follows it. A chunk is up to CHUNK_TILES tiles along one row tile.
struct __align__(128) Shared {
  float4 sums[WARPS][8 * MOST_ROWS];  // two columns of both row tiles, by `sum_place`
  Barrier full[SLOTS], empty[SLOTS], taken;
  Barrier listed;       // once `chosen` is complete
  u32 starts[SLOTS];    // counted through every turn of the ring
  uint2 chunks[SLOTS];  // its place in the ring, and the bit of its format
  Chain chain;
  Chosen chosen;

  INLINE u8* ring() { return (u8*)(this + 1); }
};

constexpr u32 RING_BYTES = (SHARED_BYTES - sizeof(Shared)) / 128 * 128;
constexpr int ROWS_ROUTED = 1, SUMMED = 2;  // named barriers

template <class... Formats>
INLINE u32 tile_bytes_of(u32 format) {
  u32 bytes = 0, number = 0;
  return ((bytes = number++ == format ? Formats::TILE : bytes), ...);
}

INLINE u32 parity_of(u32 chunk) { return chunk / SLOTS % 2; }

INLINE int writers(const Chain& chain) { return ((int)chain.rows + 3) / 4; }

// Returns how many there are.
INLINE int await_experts(Shared& shared) {
  shared.listed.wait(0);
  return shared.chosen.count;
}

// In this order, neither the warps that multiply nor those that write meet in a bank.
INLINE int sum_place(int row, int pair) { return 8 * row + (pair ^ row & 6); }

INLINE bool has_layout(const Phase& p, Layout layout) {
  return (EXPERTS > 1 || layout < EACH_EXPERT) && (int)p.layout == layout;
}

// A block's row tiles. It takes two at a time, `apart` from each other, and all blocks begin with
// the first columns, so that the next phase can. BY_HEAD, a block rather stays with one head's x.
struct Share {
  int first, apart, stride = 2 * BLOCKS, end;
  u32 length, groups;  // a row tile is `groups` times `length` tiles long

  INLINE Share(const Phase& p, int experts) {
    first = blockIdx.x << (int)p.gated, apart = (int)p.gated ? 1 : BLOCKS;
    end = (int)p.row_tiles * (has_layout(p, EACH_EXPERT) ? experts : 1);
    if (u32 pairs = end / 2; has_layout(p, BY_HEAD)) {
      first = pairs * blockIdx.x / BLOCKS * 2, end = pairs * (blockIdx.x + 1) / BLOCKS * 2;
      apart = 1, stride = 2;
    }
    length = ((u32)p.units + 7) / 8, groups = has_layout(p, ALL_EXPERTS) ? experts : 1;
  }
};

// Mail is what one phase leaves for another. It is filled with a NaN that no arithmetic gives, and
// a reader asks again until it sees something else. That takes one trip to L2, where a barrier
// before the load would add two.
constexpr u32 NO_MAIL = ~0u;

template <class T>
INLINE bool is_missing(const T& mail) {
  u32 largest = 0;
  UNROLL for (int i = 0; i < sizeof(T) / 4; i++)
    largest = max(largest, ((const u32*)&mail)[i]);
  return largest == NO_MAIL;
}

// Asks for values[i] at place(i) for as long as it is missing.
template <class T, int N, class Place>
INLINE void receive(T (&values)[N], Place place) {
  while (true) {
    UNROLL for (int i = 0; i < N; i++)
      if (is_missing(values[i])) values[i] = load_latest(place(i));
    if (!is_missing(values)) return;
    pause();
  }
}

INLINE float missing_if(bool wanted) { return __uint_as_float(wanted ? NO_MAIL : 0); }

// What the kernels for products share: their arguments, and what becomes of their sums.
//
// Weights are the 16-row side of the tensor cores, and tokens the other. A warp takes two row
// tiles: 32 adjacent rows, or when GATED the same 16 rows of the gate and of the up matrix.
#pragma once
#include "formats.cuh"

constexpr int EIGHTS = TOKENS / 8;
constexpr int MAX_SEGMENTS = 4;

// One of the matrices that share a launch. Their results lie side by side.
struct Segment {
  const u8* tiles;
  i64 row_tiles;  // per group; even
  i64 format;     // which of FORMATS
  i64 first_block, first_column;
};

struct Segments {
  Segment of[MAX_SEGMENTS];
};

// A pair is choice * rows + row. A product over pairs writes row `pair`.
struct Picks {
  const ExpertTile* tiles;
  const int* pairs;
  const float* weights;           // by pair, or null
  i64 first_expert, end_expert;  // the tiles of others are skipped
  i64 max_tiles;
};

struct Arguments {
  Operand x;
  i64 x_rows, units;
  i64 tile_tokens;
  i64 token_tiles;  // per group; group g reads x from column g * 32 * units, rounded up to a span
  void* out;        // an Operand's data, or that of Floats
  i64 out_stride, part_stride;
  Picks picks;
};

// The tokens of a tile.
struct Tokens {
  int group, start, count;
  const int* pairs;  // their rows, unless those follow each other

  INLINE int out_row(int i) const { return ROUTED || pairs ? pairs[start + i] : start + i; }

  // In x, which has a row per token or per pair. Past `count`, the last token's.
  INLINE u32 x_row(const Arguments& a, int i) const {
    u32 row = out_row(min(i, count - 1));
    return ROUTED ? row % (u32)a.x_rows : row;
  }

  INLINE u32 first_span(const Arguments& a) const {
    return ROUTED ? 0 : group * (((u32)a.units + 3) / 4);
  }
};

INLINE ExpertTile expert_tile(const Arguments& a, u32 index) {
  const ExpertTile* own = a.picks.tiles + index;
  return {__ldcg(&own->expert), __ldcg(&own->start), __ldcg(&own->count)};
}

INLINE Tokens routed_tokens(const Arguments& a, ExpertTile tile) {
  bool due = tile.expert >= (int)a.picks.first_expert && tile.expert < (int)a.picks.end_expert;
  return {tile.expert, tile.start, due ? tile.count : 0, a.picks.pairs};
}

INLINE Tokens dense_tokens(const Arguments& a, u32 index) {
  int size = a.tile_tokens, start = index % (u32)a.token_tiles * size;
  return {(int)(index / (u32)a.token_tiles), start, min(size, (int)a.x_rows - start)};
}

INLINE Segment find_segment(const Segments& segments, int block) {
  Segment segment = segments.of[0];
  UNROLL for (int s = 1; s < MAX_SEGMENTS; s++)
    if (!GATED && segments.of[s].tiles && block >= segments.of[s].first_block)
      segment = segments.of[s];
  return segment;
}

// Calls `visit` with a value of each row tile's format.
template <class First, class... Rest, class Visit>
INLINE void with_formats(int format, Visit visit) {
  if constexpr (GATED) {
    visit(First(), Rest()...);
  } else {
    if constexpr (sizeof...(Rest) > 0)
      if (format > 0) return with_formats<Rest...>(format - 1, visit);
    visit(First(), First());
  }
}

typedef float Sums[2][EIGHTS][4];

// A lane has sums for two tokens of every eight. This is the place of its nth in the tile.
INLINE int own_token(int n) { return n / 2 * 8 + lane_id() % 4 * 2 + n % 2; }

INLINE float weight_of(const Arguments& a, int row) {
  return ROUTED && !GATED && a.picks.weights ? a.picks.weights[row] : 1;
}

// If BIASED: [group][row], for each of a warp's two row tiles.
struct BiasTables {
  const float2* of[2];
  __align__(8) float factor;  // to the units of the sums
};

// A lane's biases, in the units of its sums. Only experts have them, and those are never split.
struct Biases {
  float2 of[2];

  // The lane's two pairs of rows, counted through all groups.
  INLINE Biases(const BiasTables& tables, i64 first, i64 second) {
    UNROLL for (int t = 0; BIASED && t < 2; t++) {
      of[t] = __ldg(tables.of[t] + (t ? second : first));
      if (!GATED) of[t].x *= tables.factor, of[t].y *= tables.factor;
    }
  }
};

// For the lane's nth token, and one `half` of its `t`th pair of rows. If GATED, the two make one.
INLINE float finished(const Sums& sums, const Biases& biases, int t, int n, int half) {
  auto sum = [&](int tile) {
    float own = sums[tile][n / 2][2 * half + n % 2];
    return BIASED ? own + (half ? biases.of[tile].y : biases.of[tile].x) : own;
  };
  return GATED ? activate(ACTIVATION, sum(0), sum(1)) : sum(t);
}

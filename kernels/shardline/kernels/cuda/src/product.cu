// Quantized matrices times up to TOKENS rows of an Operand, on the tensor cores.
//
// Weights go from global memory straight to registers, are decoded there once, and are the 16-row
// side of `mma`; tokens are its 8-wide side. A warp streams two row tiles: 32 adjacent rows, or
// when GATED the same 16 rows of the gate and of the up matrix.
//
// With 8 tokens the limit is memory bandwidth. A block's warps then share their two row tiles and
// take turns along the row, and read activations through L1. With more tokens the limit moves to
// the tensor cores. Each warp then has row tiles of its own, and the block stages activations in
// shared memory for all of them.
//
// blockIdx.x is the tile of tokens (of each group, or of the routed experts), blockIdx.y the rows,
// and blockIdx.z a share of the row's length, whose partial sums the reader of `Floats` adds.
#include "formats.cuh"

constexpr bool STAGED = TOKENS > 8;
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
struct Routes {
  const ExpertTile* tiles;
  const int* pairs;
  const float* weights;  // by pair, or null
};

struct Arguments {
  Operand x;
  i64 x_rows, units;
  i64 token_tiles;  // per group; group g reads x from column g * 32 * units, rounded up to a span
  void* out;        // an Operand's data, or that of Floats
  i64 out_stride, part_stride;
  Routes routes;
};

// The tokens of this block.
struct Tokens {
  int group, start, count;
  const int* pairs;

  INLINE int out_row(int i) const { return ROUTED ? pairs[start + i] : start + i; }

  INLINE const u16* x(const Arguments& a, int i) const {
    if (ROUTED) return a.x.data + out_row(i) % (int)a.x_rows * a.x.stride;
    return a.x.data + out_row(i) * a.x.stride + group * (((int)a.units + 3) / 4 * 128);
  }
};

INLINE Tokens find_tokens(const Arguments& a) {
  if (ROUTED) {
    ExpertTile tile = a.routes.tiles[blockIdx.x];
    return {tile.expert, tile.start, tile.count, a.routes.pairs};
  }
  int start = blockIdx.x % (u32)a.token_tiles * TOKENS;
  return {(int)(blockIdx.x / (u32)a.token_tiles), start, min(TOKENS, (int)a.x_rows - start)};
}

// Activations for 8 tokens: each lane reads its own, a slab at a time.
struct Direct {
  const uint4* own;
  int own_slabs;  // past these, the lane's unit is padding or it has no token
  uint4 held[4];

  INLINE Direct(const Arguments& a, const Tokens& tokens, int, int) {
    int token = lane_id() / 4, unit = lane_id() % 4;
    own = (const uint4*)tokens.x(a, min(token, tokens.count - 1)) + unit;
    own_slabs = token < tokens.count ? ((int)a.units - unit + 3) / 4 : 0;
  }

  INLINE void enter(int slab) {
    UNROLL for (int i = 0; i < 4; i++)
      held[i] = slab < own_slabs ? own[16 * slab + 4 * i] : make_uint4(0, 0, 0, 0);
  }

  INLINE uint4 fragment(int, int i) const { return held[i]; }
};

// Activations for more tokens: a ring of STAGES slabs, each [TOKENS][16] pieces of 16 bytes. Odd
// tokens swap the halves of every 128 bytes, so that no two lanes meet in a bank.
struct Staged {
  static constexpr int AT_ONCE = 2 * WARPS, ROUNDS = (TOKENS + AT_ONCE - 1) / AT_ONCE;
  const uint4* sources[ROUNDS];
  const uint4* current;
  int count, own_slabs, end;

  INLINE Staged(const Arguments& a, const Tokens& tokens, int begin, int end) : end(end) {
    count = tokens.count, own_slabs = ((int)a.units - threadIdx.x % 4 + 3) / 4;
    UNROLL for (int r = 0; r < ROUNDS; r++)
      sources[r] = (const uint4*)tokens.x(a, min(token(r), count - 1)) + threadIdx.x % 16;
    UNROLL for (int s = 0; s < STAGES - 1; s++) fetch(begin + s);
  }

  static INLINE int token(int round) { return round * AT_ONCE + threadIdx.x / 16; }
  static INLINE uint4* stage(int slab) {
    return (uint4*)dynamic_shared() + (u32)slab % STAGES * TOKENS * 16;
  }

  INLINE void fetch(int slab) {
    uint4* to = stage(slab) + (threadIdx.x ^ threadIdx.x / 16 % 2 * 4);
    UNROLL for (int r = 0; r < ROUNDS; r++)
      if (slab < end && token(r) < count)
        copy16(to + r * AT_ONCE * 16, sources[r] + 16 * slab, slab < own_slabs);
    commit_copies();
  }

  INLINE void enter(int slab) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(slab + STAGES - 1);
    current = stage(slab) + lane_id() / 4 * 16 + lane_id() % 4;
  }

  INLINE uint4 fragment(int eight, int i) const {
    return current[eight * 128 + (i ^ lane_id() / 4 % 2) * 4];
  }
};

#if TOKENS > 8
typedef Staged Activations;
#else
typedef Direct Activations;
#endif

typedef float Sums[2][EIGHTS][4];

// Only the first USED eights of tokens take part.
template <int USED, class A, class B>
INLINE void multiply_slab(Sums& sums, const Slab<A>& a, const Slab<B>& b, const Activations& x) {
  UNROLL for (int i = 0; i < 4; i++) {
    uint4 a0 = A::decode(a.unit[0], i), a1 = A::decode(a.unit[1], i);
    uint4 b0 = B::decode(b.unit[0], i), b1 = B::decode(b.unit[1], i);
    UNROLL for (int e = 0; e < USED; e++) {
      uint4 v = x.fragment(e, i);
      mma(sums[0][e], a0.x, a1.x, a0.y, a1.y, v.x, v.y);
      mma(sums[1][e], b0.x, b1.x, b0.y, b1.y, v.x, v.y);
      mma(sums[0][e], a0.z, a1.z, a0.w, a1.w, v.z, v.w);
      mma(sums[1][e], b0.z, b1.z, b0.w, b1.w, v.z, v.w);
    }
  }
}

// Weights run DEPTH slabs ahead in registers, and AHEAD more in L2.
template <class A, class B>
INLINE void multiply(Sums& sums, const Arguments& args, const Tokens& tokens, const u8* a_tiles,
                     i64 a_tile, const u8* b_tiles, i64 b_tile) {
  const u8* a = a_tiles + a_tile * A::row_tile_bytes(args.units);
  const u8* b = b_tiles + b_tile * B::row_tile_bytes(args.units);
  u32 slabs = ((u32)args.units + 3) / 4;
  int stride = STAGED ? 1 : blockDim.x / 32, end = slabs * (blockIdx.z + 1) / gridDim.z;
  int begin = slabs * blockIdx.z / gridDim.z + (STAGED ? 0 : warp_id());

  Slab<A> a_ring[DEPTH];
  Slab<B> b_ring[DEPTH];
  auto load = [&](int d, int slab) {
    if (slab < end) a_ring[d].load(a, slab, lane_id()), b_ring[d].load(b, slab, lane_id());
  };
  auto fetch_ahead = [&](int slab) {
    if (slab < end) Slab<A>::fetch_ahead(a, slab), Slab<B>::fetch_ahead(b, slab);
  };
  UNROLL for (int d = 0; d < DEPTH; d++) load(d, begin + d * stride);
  for (int d = DEPTH; d < DEPTH + AHEAD; d++) fetch_ahead(begin + d * stride);
  if (!ROUTED) wait_for_inputs();

  Activations x(args, tokens, begin, end);
  for (int base = begin; base < end; base += DEPTH * stride) {
    UNROLL for (int d = 0; d < DEPTH; d++) {
      int slab = base + d * stride;
      if (slab >= end) break;
      x.enter(slab);
      if (AHEAD) fetch_ahead(slab + (DEPTH + AHEAD) * stride);
      // An expert's last tile is half empty on average.
      if (ROUTED && STAGED && tokens.count <= TOKENS / 2)
        multiply_slab<(EIGHTS + 1) / 2>(sums, a_ring[d], b_ring[d], x);
      else
        multiply_slab<EIGHTS>(sums, a_ring[d], b_ring[d], x);
      load(d, slab + DEPTH * stride);
    }
  }
}

// Run `multiply` in the format that a segment names.
template <class First, class... Rest, class... Values>
INLINE void multiply_as(int format, Values&... values) {
  if constexpr (sizeof...(Rest) > 0)
    if (format > 0) return multiply_as<Rest...>(format - 1, values...);
  multiply<First, First>(values...);
}

// Add the sums of warps that shared their rows into the first of them.
INLINE void gather(Sums& sums) {
  __shared__ float4 of_warp[WARPS][2][32];
  UNROLL for (int t = 0; t < 2; t++)
    of_warp[warp_id()][t][lane_id()] =
        make_float4(sums[t][0][0], sums[t][0][1], sums[t][0][2], sums[t][0][3]);
  __syncthreads();
  if (warp_id() > 0) return;
  for (int w = 1; w < blockDim.x / 32; w++) {
    UNROLL for (int t = 0; t < 2; t++) {
      float4 v = of_warp[w][t][lane_id()];
      sums[t][0][0] += v.x, sums[t][0][1] += v.y, sums[t][0][2] += v.z, sums[t][0][3] += v.w;
    }
  }
}

INLINE void store(const Sums& sums, const Arguments& a, const Tokens& tokens, int first_column,
                  float scale) {
  UNROLL for (int n = 0; n < 2 * EIGHTS; n++) {
    int token = n / 2 * 8 + lane_id() % 4 * 2 + n % 2;
    if (token >= tokens.count) continue;
    int row = tokens.out_row(token);
    float factor = ROUTED && !GATED ? scale * a.routes.weights[row] : scale;
    UNROLL for (int r = 0; r < (GATED ? 2 : 4); r++) {
      int column = first_column + 8 * r + lane_id() / 4, c = r % 2 * 2 + n % 2;
      float value = GATED ? silu(sums[0][n / 2][c]) * sums[1][n / 2][c] : sums[r / 2][n / 2][c];
      if (HALVES)
        *Operand{(u16*)a.out, a.out_stride}.at(row, column) = to_half(value * factor);
      else
        ((float*)a.out)[blockIdx.z * a.part_stride + row * a.out_stride + column] = value * factor;
    }
  }
}

KERNEL __launch_bounds__(32 * WARPS, BLOCKS) product(Arguments args, Segments segments, float scale) {
  if (EARLY) let_next_kernel_start();
  if (ROUTED) wait_for_inputs();
  Tokens tokens = find_tokens(args);
  if (tokens.count <= 0) return;

  Segment segment = segments.of[0];
  UNROLL for (int s = 1; s < MAX_SEGMENTS; s++)
    if (!GATED && segments.of[s].tiles && blockIdx.y >= segments.of[s].first_block)
      segment = segments.of[s];
  int block = blockIdx.y - segment.first_block;
  int own_tile = (STAGED ? block * WARPS + warp_id() : block) * (GATED ? 1 : 2);
  // A warp past the last row still helps to stage activations.
  bool spare = own_tile >= segment.row_tiles;
  i64 tile = tokens.group * segment.row_tiles + (spare ? 0 : own_tile);

  Sums sums = {};
#if GATED
  multiply<FORMATS>(sums, args, tokens, segment.tiles, tile, segments.of[1].tiles, tile);
#else
  i64 next_tile = tile + 1;
  multiply_as<FORMATS>(segment.format, sums, args, tokens, segment.tiles, tile, segment.tiles,
                       next_tile);
#endif
  if (!EARLY) let_next_kernel_start();
  if constexpr (!STAGED) gather(sums);
  if (spare || (!STAGED && warp_id() > 0)) return;
  store(sums, args, tokens, segment.first_column + 16 * (ROUTED ? own_tile : tile), scale);
}

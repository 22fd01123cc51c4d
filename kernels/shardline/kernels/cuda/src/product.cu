// Quantized matrices times up to TOKENS rows of an Operand, with `mma`.
//
// Weights go from global memory straight to registers, and are decoded there once.
//
// With 8 tokens the limit is memory bandwidth. A block's warps then share their two row tiles and
// take turns along the row, and read activations through L1. With more tokens the limit moves to
// the tensor cores. Each warp then has row tiles of its own, and the block stages activations in
// shared memory for all of them.
//
// blockIdx.x is the tile of tokens (of each group, or of the routed experts), blockIdx.y the rows,
// and blockIdx.z a share of the row's length, whose partial sums the reader of `Floats` adds.
#include "product.cuh"

constexpr bool STAGED = TOKENS > 8;
constexpr Source SOURCE = READ_ONCE ? GLOBAL_ONCE : GLOBAL;

// Where token i's activations start, in pieces of 16 bytes.
INLINE u32 x_piece(const Arguments& a, const Tokens& tokens, int i) {
  return tokens.x_row(a, i) * ((u32)a.x.stride / 8) + 16 * tokens.first_span(a);
}

#if TOKENS == 8
// Activations for 8 tokens: each lane reads its own, a slab at a time.
struct Activations {
  const uint4* own;
  u32 own_slabs;  // past these, the lane's unit is padding or it has no token
  uint4 held[4], coming[4];

  INLINE Activations(const Arguments& a, const Tokens& tokens, u32 begin, u32 end) {
    int token = lane_id() / 4, unit = lane_id() % 4;
    own = (const uint4*)a.x.data + x_piece(a, tokens, token) + unit;
    own_slabs = token < tokens.count ? min(((u32)a.units - unit + 3) / 4, end) : 0;
    expect(begin);
  }

  INLINE void expect(u32 slab) {
    UNROLL for (int i = 0; i < 4; i++)
      coming[i] = slab < own_slabs ? (own + 16 * slab)[4 * i] : make_uint4(0, 0, 0, 0);
  }

  INLINE void enter(u32) {
    UNROLL for (int i = 0; i < 4; i++)
      held[i] = coming[i];
  }

  INLINE uint4 fragment(int, int i) const { return held[i]; }
};
#else
// Activations for more tokens: a ring of STAGES slabs, each [TOKENS][16] pieces of 16 bytes. Odd
// tokens swap the halves of every 128 bytes, so that no two lanes meet in a bank.
struct Activations {
  static constexpr int AT_ONCE = 2 * WARPS, ROUNDS = TOKENS / AT_ONCE;
  const uint4 *x, *current;
  u32 sources[ROUNDS], own_slabs, end;

  INLINE Activations(const Arguments& a, const Tokens& tokens, u32 begin, u32 end) : end(end) {
    x = (const uint4*)a.x.data + threadIdx.x % 16;
    own_slabs = ((u32)a.units - threadIdx.x % 4 + 3) / 4;
    UNROLL for (int r = 0; r < ROUNDS; r++)
      sources[r] = x_piece(a, tokens, r * AT_ONCE + threadIdx.x / 16);
    UNROLL for (int s = 0; s < STAGES - 1; s++)
      fetch(begin + s);
  }

  static INLINE uint4* stage(u32 slab) {
    return (uint4*)dynamic_shared() + slab % STAGES * TOKENS * 16;
  }

  INLINE void fetch(u32 slab) {
    uint4* to = stage(slab) + (threadIdx.x ^ threadIdx.x / 16 % 2 * 4);
    if (slab < end) {
      UNROLL for (int r = 0; r < ROUNDS; r++)
        copy16(to + r * AT_ONCE * 16, x + 16 * slab + sources[r], slab < own_slabs ? 16 : 0);
    }
    commit_copies();
  }

  INLINE void expect(u32) {}

  INLINE void enter(u32 slab) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(slab + STAGES - 1);
    current = stage(slab) + lane_id() / 4 * 16 + lane_id() % 4;
  }

  INLINE uint4 fragment(int eight, int i) const {
    return current[eight * 128 + (i ^ lane_id() / 4 % 2) * 4];
  }
};
#endif

// Only the first USED eights of tokens take part.
template <int USED, class A, class B>
INLINE void multiply_slab(Sums& sums, const Slab<A>& a, const Slab<B>& b, const Activations& x) {
  UNROLL for (int i = 0; i < 4; i++) {
    uint4 a0 = A::decode(a.unit(0), i), a1 = A::decode(a.unit(1), i);
    uint4 b0 = B::decode(b.unit(0), i), b1 = B::decode(b.unit(1), i);
    UNROLL for (int e = 0; e < USED; e++) {
      uint4 v = x.fragment(e, i);
      mma(sums[0][e], a0.x, a1.x, a0.y, a1.y, v.x, v.y);
      mma(sums[1][e], b0.x, b1.x, b0.y, b1.y, v.x, v.y);
      mma(sums[0][e], a0.z, a1.z, a0.w, a1.w, v.z, v.w);
      mma(sums[1][e], b0.z, b1.z, b0.w, b1.w, v.z, v.w);
    }
  }
}

// Weights run one slab ahead in registers, and AHEAD more in L2. A deeper ring of registers gains
// nothing: the assembler gives all loads one scoreboard, so a wait for the oldest waits for all.
template <class A, class B>
INLINE void multiply(Sums& sums, const Arguments& args, const Tokens& tokens, const u8* a_tiles,
                     i64 a_tile, const u8* b_tiles, i64 b_tile) {
  const u8* a = a_tiles + a_tile * A::row_tile_bytes(args.units);
  const u8* b = b_tiles + b_tile * B::row_tile_bytes(args.units);
  u32 slabs = ((u32)args.units + 3) / 4;
  u32 stride = STAGED ? 1 : blockDim.x / 32, end = slabs * (blockIdx.z + 1) / gridDim.z;
  u32 begin = slabs * blockIdx.z / gridDim.z + (STAGED ? 0 : uniform_warp_id());

  Slab<A> next_a;
  Slab<B> next_b;
  auto fetch_ahead = [&](u32 slab) {
    if (slab < end) Slab<A>::fetch_ahead(a, slab), Slab<B>::fetch_ahead(b, slab);
  };
  auto load = [&](u32 slab) {
    next_a.template load<SOURCE>(a, slab, lane_id());
    next_b.template load<SOURCE>(b, slab, lane_id());
  };
  if (begin < end) load(begin);
  for (int d = 1; d <= AHEAD; d++) fetch_ahead(begin + d * stride);
  if (!ROUTED || FORETOLD) wait_for_inputs();

  Activations x(args, tokens, begin, end);
#pragma unroll 1
  for (u32 slab = begin; slab < end; slab += stride) {
    Slab<A> own_a = next_a;
    Slab<B> own_b = next_b;
    x.enter(slab);
    if (u32 next = slab + stride; next < end) {
      x.expect(next);
      load(next);
      if (AHEAD) fetch_ahead(next + AHEAD * stride);
    }
    // An expert's last tile is half empty on average.
    if (ROUTED && STAGED && tokens.count <= TOKENS / 2)
      multiply_slab<(EIGHTS + 1) / 2>(sums, own_a, own_b, x);
    else
      multiply_slab<EIGHTS>(sums, own_a, own_b, x);
  }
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

INLINE void store(const Sums& sums, const Biases& biases, const Arguments& a, const Tokens& tokens,
                  int first_column, float scale) {
  float* part = (float*)a.out + blockIdx.z * a.part_stride;
  UNROLL for (int n = 0; n < 2 * EIGHTS; n++) {
    if (own_token(n) >= tokens.count) continue;
    int row = tokens.out_row(own_token(n));
    float factor = scale * weight_of(a, row);
    UNROLL for (int t = 0; t < (GATED ? 1 : 2); t++) {
      int column = first_column + 16 * t + lane_id() / 4 * 2;
      float x = finished(sums, biases, t, n, 0) * factor;
      float y = finished(sums, biases, t, n, 1) * factor;
      if (HALVES)
        *(u32*)Operand{(u16*)a.out, a.out_stride}.at(row, column) = to_half2(x, y);
      else
        *(float2*)(part + row * a.out_stride + column) = make_float2(x, y);
    }
  }
}

INLINE void multiply_tile(const Arguments& args, const Segments& segments, const Tokens& tokens,
                          float scale, const BiasTables& tables) {
  if (tokens.count <= 0) return wait_for_inputs();
  Segment segment = find_segment(segments, blockIdx.y);
  int block = blockIdx.y - segment.first_block;
  int own_tile = (STAGED ? block * WARPS + uniform_warp_id() : block) * (GATED ? 1 : 2);
  // A warp past the last row still helps to stage activations.
  bool spare = own_tile >= segment.row_tiles;
  i64 tile = tokens.group * segment.row_tiles + (spare ? 0 : own_tile);

  Biases biases(tables, 8 * tile + lane_id() / 4, 8 * (tile + !GATED) + lane_id() / 4);
  Sums sums = {};
  with_formats<FORMATS>(segment.format, [&](auto a, auto b) {
    const u8* second = GATED ? segments.of[1].tiles : segment.tiles;
    multiply<decltype(a), decltype(b)>(sums, args, tokens, segment.tiles, tile, second,
                                       tile + !GATED);
  });
  if constexpr (!STAGED) gather(sums);
  if (spare || (!STAGED && warp_id() > 0)) return;
  store(sums, biases, args, tokens, segment.first_column + 16 * (ROUTED ? own_tile : tile), scale);
}

// The first `bytes` of every expert's first `row_tiles`, shared among the first `blocks`.
struct Likely {
  i64 experts, row_tiles, bytes, blocks;
};

// Memory idles until the router is done. With many rows, nearly every expert will be due.
INLINE void fetch_likely(const Arguments& a, const Segments& segments, const Likely& likely) {
  u32 block = blockIdx.y * gridDim.x + blockIdx.x, warps = blockDim.x / 32;
  u32 experts = likely.experts, count = 2 * experts * likely.row_tiles, blocks = likely.blocks;
  if (block >= blocks) return;
  with_formats<FORMATS>(0, [&](auto gate, auto up) {
#pragma unroll 1
    for (u32 i = block * warps + warp_id(); i < count; i += blocks * warps) {
      i64 tile = i / 2 % experts * segments.of[0].row_tiles + i / 2 / experts;
      const u8* start = i % 2 ? segments.of[1].tiles + tile * up.row_tile_bytes(a.units)
                              : segments.of[0].tiles + tile * gate.row_tile_bytes(a.units);
#pragma unroll 1
      for (u32 at = 64 * lane_id(); at < (u32)likely.bytes; at += 64 * 32) prefetch(start + at);
    }
  });
}

KERNEL __launch_bounds__(32 * WARPS, 1)
    product(Arguments args, Segments segments, float scale, BiasTables tables, Likely likely) {
  if constexpr (ROUTED && GATED) fetch_likely(args, segments, likely);
  // After a GATED product of experts, the next one is FORETOLD its picks: the router is done before
  // it starts. So it too loads weights while it waits.
  if (ROUTED && !FORETOLD) wait_for_inputs();
  let_next_kernel_start();
  // Blocks without a tile take time too. So a grid for 8 tokens is as wide as experts usually need,
  // and its blocks go on to any further tiles.
#pragma unroll 1
  for (u32 index = blockIdx.x;; __syncthreads()) {
    Tokens tokens =
        ROUTED ? routed_tokens(args, expert_tile(args, index)) : dense_tokens(args, index);
    index += gridDim.x;
    bool may_go_on = ROUTED && !STAGED && index < (u32)args.picks.max_tiles;
    int next_count = may_go_on ? expert_tile(args, index).count : 0;
    multiply_tile(args, segments, tokens, scale, tables);
    if (!next_count) return;
  }
}

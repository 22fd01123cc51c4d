// The warp of `chain.cu` that adds up the others' sums and writes the results.
//
// Lane 4g + t has columns 2g and 2g + 1 of a row tile, for rows 2t and 2t + 1. In a float4 the rows
// take turns.
#pragma once
#include "chain.cuh"

// Unfinished halves have room for a stream that has grown by 4 million since the last norm.
constexpr float NORM_HEADROOM = 64;

INLINE int first_own_row() { return lane_id() % 4 * 2; }
INLINE float4 by_row(float2 v) { return make_float4(v.x, v.y, v.x, v.y); }
INLINE float4 by_column(float2 v) { return make_float4(v.x, v.x, v.y, v.y); }
INLINE float2 operator*(float2 a, float2 b) { return make_float2(a.x * b.x, a.y * b.y); }
INLINE float2 twice(float x) { return make_float2(x, x); }

INLINE float2 over_columns(float2 v) {
  UNROLL for (int step = 4; step < 32; step *= 2)
    v.x += __shfl_xor_sync(ALL_LANES, v.x, step), v.y += __shfl_xor_sync(ALL_LANES, v.y, step);
  return v;
}

class Writer {
  // What a row tile's results need besides its sums. It is asked for while those are made.
  struct Tile {
    int column;
    float2 stream[2], gain;
    float4 bias;
  };

  Shared& shared;
  const Chain& chain;
  const Chosen& chosen;
  int own_rows;
  u32 items = 0;
  float2 units, corrections;
  const Phase* unfinished = nullptr;  // whose squares have yet to be added up

  INLINE void finish_norm() {
    if (!unfinished) return;
    float2 parts[(BLOCKS + 7) / 8], sum = {};
    const float2* own = (const float2*)unfinished->squares + lane_id() % 4 * BLOCKS + lane_id() / 4;
    UNROLL for (int i = 0; 8 * i < BLOCKS; i++)
      parts[i] = twice(missing_if(own_rows > 0 && 8 * i + lane_id() / 4 < BLOCKS));
    receive(parts, [&](int i) { return own + 8 * i; });
    UNROLL for (int i = 0; 8 * i < BLOCKS; i++)
      sum.x += parts[i].x, sum.y += parts[i].y;
    sum = over_columns(sum) * twice(__fdividef(1.f, (int)chain.hidden));
    corrections = make_float2(__fdividef(NORM_HEADROOM, units.x), __fdividef(NORM_HEADROOM, units.y));
    units = make_float2(rsqrtf(sum.x + unfinished->epsilon), rsqrtf(sum.y + unfinished->epsilon));
    corrections = corrections * units, unfinished = nullptr;
    if (blockIdx.x == 0 && lane_id() < 4) {
      ((float2*)chain.state->units)[lane_id()] = units;
      ((float2*)chain.state->corrections)[lane_id()] = corrections;
    }
  }

  // What each row's results are multiplied by, their bias included.
  INLINE float2 row_weights(const Phase& p) const {
    if (has_layout(p, ALL_EXPERTS)) return ((const float2*)chosen.largest)[lane_id() % 4];
    if (!p.gate.data) return twice(1);
    float gates[2] = {missing_if(own_rows > 0), missing_if(own_rows > 1)};
    float bias = p.gate.bias ? *p.gate.bias : 0;
    receive(gates, [&](int i) { return p.gate.data + (first_own_row() + i) * (int)p.gate.stride; });
    return make_float2(sigmoid(gates[0] + bias), sigmoid(gates[1] + bias));
  }

  INLINE float2 expert_weights(int expert) const {
    float2 weights = {};
#pragma unroll 1
    for (int c = 0; c < (int)chain.routing.router.used; c++) {
      Choice first = chosen.choices[first_own_row()][c], second = chosen.choices[first_own_row() + 1][c];
      if (first.expert == expert) weights.x = first.weight;
      if (second.expert == expert) weights.y = second.weight;
    }
    return weights;
  }

  INLINE float4 biases(const Phase& p, const Matrix& matrix, int column) const {
    if (!BIASED || !matrix.bias) return {};
    const float2* own = (const float2*)(matrix.bias + column);
    if (!has_layout(p, ALL_EXPERTS)) return by_column(*own);
    float2 sums[2] = {};
    for (int c = 0; c < (int)chain.routing.router.used; c++) {
      UNROLL for (int i = 0; i < 2; i++) {
        Choice choice = chosen.choices[first_own_row() + i][c];
        float2 bias = own[8 * choice.expert * (int)matrix.row_tiles];
        sums[i].x += bias.x * choice.weight, sums[i].y += bias.y * choice.weight;
      }
    }
    return make_float4(sums[0].x, sums[1].x, sums[0].y, sums[1].y);
  }

  INLINE void gather(float4 (&sums)[2]) {
    shared.summed.wait(items++ % 2);
    UNROLL for (int t = 0; t < 2; t++) {
      sums[t] = shared.sums[0][t][lane_id()];
      UNROLL for (int w = 1; w < WARPS; w++)
        sums[t] = sums[t] + shared.sums[w][t][lane_id()];
    }
    __syncwarp();
    if (lane_id() == 0) shared.taken.arrive();
  }

  INLINE void set_halves(const Operand& out, int column, float4 v) const {
    u32* place = (u32*)out.at(0, column);
    if (own_rows > 0) send(place, to_half2(v.x, v.z));
    if (own_rows > 1) send(place + (int)out.stride / 2, to_half2(v.y, v.w));
  }

 public:
  INLINE Writer(Shared& shared) : shared(shared), chain(shared.chain), chosen(shared.chosen) {
    own_rows = (int)chain.rows - first_own_row();
    units = ((const float2*)chain.state->units)[lane_id() % 4];
    corrections = ((const float2*)chain.state->corrections)[lane_id() % 4];
  }

  INLINE void run(const Phase& p) {
    if (has_layout(p, EACH_EXPERT)) finish_norm(), meet(EXPERTS_LISTED, THREADS);
    Share share(p, chosen);
    int floats_stride = p.floats_stride / 2, activation = p.activation, lane_column = lane_id() / 4 * 2;
    float2* floats = p.floats ? (float2*)p.floats + first_own_row() * floats_stride : nullptr;
    Operand halves = {p.halves ? p.halves + first_own_row() * p.halves_stride : nullptr, p.halves_stride};
    const float* gain = p.gain;
    bool gated = (int)p.gated, adds = (int)p.adds;
    float2 weights = row_weights(p), squares = {};

#pragma unroll 1
    for (int first = share.first; first < share.end; first += Share::STRIDE) {
      int count = first + share.apart < share.end ? 2 : 1, bias_shift = 0;
      float2 halves_factors = twice(p.halves_scale);
      Tile tiles[2] = {{16 * first + lane_column}, {16 * (first + share.apart) + lane_column}};
      if (gated) tiles[0].column = tiles[1].column = 8 * first + lane_column;
      if (has_layout(p, EACH_EXPERT)) {
        u32 width = 8 * (u32)p.row_tiles, padded = (width + 255) / 256 * 256, listed = 8 * first / width;
        int expert = chosen.experts[listed], column = tiles[0].column - listed * width;
        tiles[0].column = tiles[1].column = listed * padded + column;
        bias_shift = expert * width - listed * padded;
        halves_factors = halves_factors * expert_weights(expert);
        for (int spare = column + width; column < 16 && spare < padded; spare += 16)
          set_halves(halves, listed * padded + spare, {});
      }
      UNROLL for (int t = 0; t < 2; t++) {
        Tile& tile = tiles[t];
        if (t == count) break;
        tile.bias = biases(p, p.matrices[t && gated], tile.column + bias_shift);
        UNROLL for (int i = 0; i < 2; i++)
          if (adds && i < own_rows) tile.stream[i] = floats[i * floats_stride + tile.column / 2];
        tile.gain = gain ? *(const float2*)(gain + tile.column) : twice(1);
      }
      finish_norm();
      float4 factors = by_row(((int)p.x_is_unfinished ? corrections : twice(1)) * twice(p.scale));
      if (gain) halves_factors = units * twice(1 / NORM_HEADROOM);

      float4 values[2];
      gather(values);
      UNROLL for (int t = 0; t < 2; t++)
        values[t] = values[t] * factors + tiles[t].bias;
      if (gated) values[0] = activate(activation, values[0], values[1]), count = 1;
      UNROLL for (int t = 0; t < 2; t++) {
        const Tile& tile = tiles[t];
        if (t == count) break;
        float4 v = values[t] * by_row(weights);
        v = v + make_float4(tile.stream[0].x, tile.stream[1].x, tile.stream[0].y, tile.stream[1].y);
        if (halves.data) set_halves(halves, tile.column, v * by_row(halves_factors) * by_column(tile.gain));
        if (floats && own_rows > 0) send(floats + tile.column / 2, make_float2(v.x, v.z));
        if (floats && own_rows > 1) send(floats + floats_stride + tile.column / 2, make_float2(v.y, v.w));
        squares.x += v.x * v.x + v.z * v.z, squares.y += v.y * v.y + v.w * v.w;
      }
    }
    finish_norm();
    if (!gain) return;
    squares = over_columns(squares), unfinished = &p;
    if (lane_id() < 4 && own_rows > 0) send((float2*)p.squares + lane_id() * BLOCKS + blockIdx.x, squares);
  }

  INLINE void end() { finish_norm(); }
};

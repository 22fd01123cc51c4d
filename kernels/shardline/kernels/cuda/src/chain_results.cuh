// The warps of `chain.cu` that add up the others' sums and write the results. Each has four rows:
// lane 8r + g has columns 2g and 2g + 1 of both row tiles, in the warp's row r.
#pragma once
#include "chain.cuh"

// Unfinished halves have room for a stream that has grown by 4 million since the last norm.
constexpr float NORM_HEADROOM = 64;
constexpr int SQUARE_FOURS = (BLOCKS + 3) / 4;  // in a row of `Phase::squares`

class Writer {
  // What a row tile's results need besides its sums. It is asked for while those are made.
  struct Tile {
    int column, halves_column;  // the second is -1 for none
    float2 bias, stream, gain;
  };

  Shared& shared;
  const Chain& chain;
  const Chosen& chosen;
  int row = (threadIdx.x - 32 * FIRST_WRITER) / 8, pair = lane_id() % 8;
  bool has_row = row < (int)chain.rows;
  float unit = chain.state->units[row], correction = chain.state->corrections[row];
  int experts = 0;
  const Phase* unfinished = nullptr;  // whose squares have yet to be added up

  INLINE void finish_norm() {
    if (!unfinished) return;
    uint4 parts[(SQUARE_FOURS + 7) / 8];
    const uint4* own = (const uint4*)unfinished->squares + row * SQUARE_FOURS + pair;
    UNROLL for (int i = 0; 8 * i < SQUARE_FOURS; i++)
      parts[i] = make_uint4(has_row && 8 * i + pair < SQUARE_FOURS ? NO_MAIL : 0, 0, 0, 0);
    float share = __fdividef(1.f, (int)unfinished->halves_width);
    float epsilon = unfinished->epsilon, sum = 0;
    bool of_stream = (int)unfinished->adds;
    correction = __fdividef(NORM_HEADROOM, of_stream ? unit : 1), unfinished = nullptr;
    receive(parts, [&](int i) { return own + 8 * i; });
    UNROLL for (int i = 0; 8 * i < SQUARE_FOURS; i++) {
      sum += __uint_as_float(parts[i].x) + __uint_as_float(parts[i].y) +
             (__uint_as_float(parts[i].z) + __uint_as_float(parts[i].w));
    }
    float found = rsqrtf(warp_reduce<8>(sum, Sum()) * share + epsilon);
    correction *= found, unit = of_stream ? found : unit;
    if (blockIdx.x == 0 && pair == 0)
      chain.state->units[row] = unit, chain.state->corrections[row] = correction;
  }

  // What the row's results are multiplied by, their bias included.
  INLINE float row_weight(const Phase& p) const {
    if (has_layout(p, ALL_EXPERTS)) return chosen.largest[row];
    if (!p.gate.data) return 1;
    float gate[1] = {missing_if(has_row)};
    receive(gate, [&](int) { return p.gate.data + row * p.gate.stride; });
    return sigmoid(gate[0] + (p.gate.bias ? *p.gate.bias : 0));
  }

  INLINE float expert_weight(int expert) const {
    float weight = 0;
#pragma unroll 1
    for (int c = 0; c < (int)chain.routing.router.used; c += 8)
      if (Choice own = chosen.choices[row][c + pair]; own.expert == expert) weight += own.weight;
    return warp_reduce<8>(weight, Sum());
  }

  INLINE float2 bias(const Phase& p, const float* biases, int column) const {
    if (!BIASED || !biases) return {};
    const float2* own = (const float2*)(biases + column);
    if (!has_layout(p, ALL_EXPERTS)) return *own;
    float2 sum = {};
#pragma unroll 4
    for (int c = 0; c < (int)chain.routing.router.used; c++) {
      Choice choice = chosen.choices[row][c];
      float2 bias = own[8 * choice.expert * (int)p.row_tiles];
      sum.x += bias.x * choice.weight, sum.y += bias.y * choice.weight;
    }
    return sum;
  }

  INLINE float4 gather() {
    meet(SUMMED, 32 * (WARPS + writers(chain)));
    int place = sum_place(row, pair);
    float4 sums[2] = {shared.sums[0][place], shared.sums[1][place]};
    UNROLL for (int w = 2; w < WARPS; w++)
      sums[w % 2] = sums[w % 2] + shared.sums[w][place];
    shared.taken.arrive();
    return sums[0] + sums[1];
  }

 public:
  INLINE Writer(Shared& shared) : shared(shared), chain(shared.chain), chosen(shared.chosen) {}

  INLINE void run(const Phase& p) {
    if (has_layout(p, EACH_EXPERT)) finish_norm(), experts = await_experts(shared);
    Share share(p, experts);
    float* floats = p.floats && has_row ? p.floats + row * p.floats_stride : nullptr;
    Operand halves = {p.halves + row * p.halves_stride};
    const float* gain = p.gain;
    int activation = p.activation, halves_width = p.halves_width;
    u32 head = p.halves_head;
    bool gated = (int)p.gated, adds = (int)p.adds && has_row, corrects = (int)p.x_is_unfinished;
    float weight = row_weight(p), scale = p.scale, squares = 0;

#pragma unroll 1
    for (int first = share.first; first < share.end; first += share.stride) {
      int count = first + share.apart < share.end ? 2 : 1, bias_shift = 0;
      float halves_factor = p.halves_scale;
      Tile tiles[2] = {};
      UNROLL for (int t = 0; t < 2; t++) {
        Tile& tile = tiles[t];
        tile.column = (gated ? 8 * first : 16 * (first + t * share.apart)) + 2 * pair;
        tile.halves_column = t < count && has_row && tile.column < halves_width ? tile.column : -1;
        if (head && !(t && gated)) {
          u32 number = tile.column / head, column = tile.column - number * head;
          u32 step = p.halves_step;
          if (tile.halves_column >= 0) tile.halves_column = number * step + column;
          if (has_layout(p, EACH_EXPERT)) {
            int expert = chosen.experts[number];
            bias_shift = (expert - number) * head, halves_factor *= expert_weight(expert);
#pragma unroll 1
            for (u32 spare = column + head; has_row && column < 16 && spare < step; spare += 16)
              send((u32*)halves.at(0, number * step + spare), 0u);
          }
        }
        if (t < count) tile.bias = bias(p, p.biases[t && gated], tile.column + bias_shift);
        if (t < count && adds) tile.stream = *(const float2*)(floats + tile.column);
        bool has_gain = gain && tile.halves_column >= 0;
        tile.gain = has_gain ? *(const float2*)(gain + tile.column) : make_float2(1, 1);
      }
      finish_norm();
      if (gain) halves_factor = (adds ? unit : 1) * (1 / NORM_HEADROOM);

      float4 sums = gather() * (corrects ? scale * correction : scale);
      float2 values[2] = {{sums.x + tiles[0].bias.x, sums.y + tiles[0].bias.y},
                          {sums.z + tiles[1].bias.x, sums.w + tiles[1].bias.y}};
      if (gated) values[0] = activate(activation, values[0], values[1]), count = 1;
      UNROLL for (int t = 0; t < 2; t++) {
        const Tile& tile = tiles[t];
        if (t == count) break;
        float x = values[t].x * weight + tile.stream.x, y = values[t].y * weight + tile.stream.y;
        u32 two = to_half2(x * halves_factor * tile.gain.x, y * halves_factor * tile.gain.y);
        if (tile.halves_column >= 0)
          send((u32*)halves.at(0, tile.halves_column), two), squares += x * x + y * y;
        if (floats) send((float2*)(floats + tile.column), make_float2(x, y));
      }
    }
    finish_norm();
    if (!gain) return;
    squares = warp_reduce<8>(squares, Sum()), unfinished = &p;
    // The last block also fills its four.
    int place = blockIdx.x + pair;
    if (has_row && (pair == 0 || (blockIdx.x == BLOCKS - 1 && place < 4 * SQUARE_FOURS)))
      send((u32*)p.squares + 4 * SQUARE_FOURS * row + place, pair ? 0 : __float_as_uint(squares));
  }

  INLINE void end() { finish_norm(); }
};

// What the attention kernels share: a block's rows, a warp's running softmax, and where results go.
//
// A block's rows are (token, query head of the group), so a group reads its keys once. Where there
// are too few rows to fill the device, sequences are also cut along their keys. Those rows' results
// are partial, and `merge` joins them.
#pragma once
#include "pages.cuh"

// Per part and head: the weighted sum of values, and [largest score, sum of weights].
struct Partials {
  float* sums;
  float2* totals;
};

struct Result {
  Operand out;
  Floats gate;
  const float* sinks;  // if SINKS

  // What a head's weights are divided by. `largest` is the score whose weight is 1.
  INLINE float whole(float total, float largest, int head) const {
    return SINKS ? total + fast_exp2(sinks[head] * 1.44269504f - largest) : total;
  }

  // Two values in each of N eights of columns.
  template <int N>
  INLINE void set_twos(int row, int column, float2 (&values)[N]) const {
    if (gate.data) {
      float2 gates[N];
      gate.twos_at(gates, row, column);
      UNROLL for (int n = 0; n < N; n++)
        values[n].x *= sigmoid(gates[n].x), values[n].y *= sigmoid(gates[n].y);
    }
    UNROLL for (int n = 0; n < N; n++)
      *(u32*)out.at(row, column + 8 * n) = to_half2(values[n].x, values[n].y);
  }
};

// Where one row's result goes. `part` is -1 for a whole one, and `row` for none.
struct Destination {
  int row, head, part;
};

// What `Softmax::mask` needs to know of a row. `sight` counts only in a window with WHOLE_PICTURES.
struct Limit {
  int next, sight;
};

// Up to ROWS rows of a span, against one KV head's keys.
template <int ROWS>
struct Block {
  Span span;
  int heads, group, kv_head, first;
  const Step* step;

  INLINE int rows() const { return min(span.count * group - first, ROWS); }
  INLINE int end() const { return end_of(ROWS - 1); }
  // The first key that a row must not see.
  INLINE int end_of(int row) const {
    if (WHOLE_PICTURES && !DECODE && step->places)
      return min(span.end, step->places[batch_row(min(row, rows() - 1))].sight);
    return min(span.end, next_of(row));
  }
  INLINE int next_of(int row) const { return span.position + (first + row) / group + 1; }
  INLINE Limit limit_of(int row) const {
    return {WINDOW ? next_of(row) : end_of(row), WINDOW && WHOLE_PICTURES ? end_of(row) : 0};
  }
  // Keys before this are too old for some row.
  INLINE int newest_begin() const { return next_of(rows() - 1) - WINDOW; }
  INLINE int head_of(int row) const { return kv_head * group + (first + row) % group; }
  INLINE int batch_row(int row) const { return step->members[span.member + (first + row) / group]; }
  // Past the last key it is the last page.
  INLINE int page_of(int key) const {
    int index = min(key, span.end - 1) / PAGE_TOKENS;
    return WINDOW ? window_page(step->sequences[span.pages], index) : step->pages[span.pages + index];
  }

  // Among the queries, which are [batch row][head].
  INLINE int query_row(int row) const {
    row = min(row, rows() - 1);
    return batch_row(row) * heads + head_of(row);
  }

  INLINE Destination destination(int row) const {
    if (row >= rows()) return {-1};
    int own = batch_row(row);
    if (own >= step->num_merged) return {own, head_of(row), -1};
    Parts parts = step->parts[own];
    return {own, head_of(row), parts.first + span.piece + (span.piece < 0 ? parts.count : 0)};
  }
};

// The running softmax of 16 rows, over KEYS keys at a time. Lane 4g + t holds rows g and g + 8.
template <int VALUES>
struct Softmax {
  float sums[VALUES / 8][4] = {}, scores[KEYS / 8][4];
  float largest[2] = {-1e30f, -1e30f}, total[2] = {}, shrink[2];

  // `limits` are the rows', and `end` the block's.
  INLINE void mask(const Limit (&limits)[2], int first_key, int end) {
    UNROLL for (int h = 0; h < 2; h++) {
      auto [next, sight] = limits[h];
      int own_key = first_key + lane_id() % 4 * 2, too_old = next - WINDOW - own_key;
      int left = (!WINDOW ? next : WHOLE_PICTURES ? sight : min(next, end)) - own_key;
      UNROLL for (int i = 0; i < KEYS / 4; i++)
        if (int key = i / 2 * 8 + i % 2; key >= left || (WINDOW && key < too_old))
          scores[i / 2][2 * h + i % 2] = LOWEST;
    }
  }

  // Turn scores into weights. `scale` includes log2(e).
  INLINE void weigh(float scale) {
    UNROLL for (int h = 0; h < 2; h++) {
      float top = LOWEST, sum = 0;
      UNROLL for (int n = 0; n < KEYS / 8; n++)
        top = fmaxf(top, fmaxf(scores[n][2 * h], scores[n][2 * h + 1]));
      top = fmaxf(warp_reduce<4>(top, Max()) * scale, largest[h]);
      shrink[h] = fast_exp2(largest[h] - top);
      UNROLL for (int i = 0; i < KEYS / 4; i++) {
        float& s = scores[i / 2][2 * h + i % 2];
        s = fast_exp2(s * scale - top), sum += s;
      }
      largest[h] = top, total[h] = total[h] * shrink[h] + sum;
    }
  }

  // Bring the sums so far to the scale of the latest weights. Far into a context, few change it.
  INLINE void rescale() {
    if (!__any_sync(ALL_LANES, shrink[0] != 1 || shrink[1] != 1)) return;
    UNROLL for (int i = 0; i < VALUES / 2; i++)
      sums[i / 4][i % 4] *= shrink[i % 4 / 2];
  }

  INLINE uint4 weights(int sixteen) const {
    return to_fragment(scores[2 * sixteen], scores[2 * sixteen + 1]);
  }

  INLINE void write(int h, Destination to, int first_value, int heads, const Result& result,
                    const Partials& partials) const {
    float sum = warp_reduce<4>(total[h], Sum());
    int column = first_value + lane_id() % 4 * 2;
    if (to.part >= 0 && to.row >= 0) {
      i64 part = (i64)to.part * heads + to.head;
      if (column == 0) partials.totals[part] = make_float2(largest[h], sum);
      UNROLL for (int c = 0; c < VALUES / 8; c++)
        *(float2*)(partials.sums + part * VALUE_WIDTH + column + 8 * c) =
            make_float2(sums[c][2 * h], sums[c][2 * h + 1]);
    } else if (!DECODE && to.row >= 0) {
      float share = 1 / result.whole(sum, largest[h], to.head);
      constexpr int N = VALUES % 64 ? 2 : 8;
      UNROLL for (int c = 0; c < VALUES / 8; c += N) {
        float2 values[N];
        UNROLL for (int n = 0; n < N; n++)
          values[n] = make_float2(sums[c + n][2 * h] * share, sums[c + n][2 * h + 1] * share);
        result.set_twos(to.row, to.head * VALUE_WIDTH + column + 8 * c, values);
      }
    }
  }
};

// Chooses experts and groups rows by expert, without the host. Its cost is latency.
//
// A warp has a row. The last block to finish then sorts the (choice, row) pairs by expert and cuts
// each expert's run into tiles for `product`. The order within a run varies from launch to launch,
// which changes no row's result.
#include "route.cuh"

struct Choices {
  int* experts;  // by pair, which is choice * rows + row
  float* weights;
  i64 rows;
};

KERNEL __launch_bounds__(1024)
    route(Choices choices, int* pairs, ExpertTile* tiles, int max_tiles, int tile_tokens,
          Floats logits, Router router, float scale, u32* arrived, const Step* step) {
  __shared__ int counts[32 * PER_LANE], starts[32 * PER_LANE], first_tiles[32 * PER_LANE + 1];
  let_next_kernel_start();
  int rows = step->num_rows, row = blockIdx.x * (blockDim.x / 32) + warp_id();
  for (int e = threadIdx.x; e < 32 * PER_LANE; e += blockDim.x) counts[e] = 0;
  wait_for_inputs();
  auto add_logits = [&](float (&scores)[PER_LANE]) {
#pragma unroll 8
    for (int part = 0; part < (int)logits.parts; part++) {
      const float* own = logits.data + part * logits.part_stride + row * logits.stride;
      UNROLL for (int i = 0; i < PER_LANE; i++)
        scores[i] += own[own_expert(i)];
    }
  };
  Choice own = row < rows ? choose(router, logits.bias, scale, add_logits, [](int) {}) : Choice{};
  if (int pair = lane_id() * choices.rows + row; row < choices.rows && lane_id() < router.used)
    choices.experts[pair] = row < rows ? own.expert : -1, choices.weights[pair] = own.weight;
  if (choices.rows == 1) {  // one row's experts all differ, so there is nothing to sort
    if (int pair = threadIdx.x; pair < router.used)
      pairs[pair] = pair, tiles[pair] = {own.expert, pair, 1};
    return;
  }
  if (!is_last_block(arrived)) return;

  constexpr int AT_ONCE = 16;  // loads in flight
  int count = choices.rows * router.used, experts[AT_ONCE];
  auto for_each_pair = [&](bool has_experts, auto visit) {
    for (int base = threadIdx.x; base < count; base += AT_ONCE * blockDim.x) {
      UNROLL for (int n = 0, pair = base; n < AT_ONCE; n++, pair += blockDim.x)
        if (!has_experts) experts[n] = pair < count ? __ldcg(choices.experts + pair) : -1;
      UNROLL for (int n = 0; n < AT_ONCE; n++)
        if (experts[n] >= 0) visit(base + n * blockDim.x, experts[n]);
    }
  };
  for_each_pair(false, [&](int, int expert) { atomicAdd(counts + expert, 1); });
  __syncthreads();
  if (warp_id() == 0) {
    int start = 0, tile = 0;  // running sums over the experts
    UNROLL for (int i = 0, e = lane_id(); i < PER_LANE; i++, e += 32) {
      int own_tiles = (counts[e] + tile_tokens - 1) / tile_tokens;
      start += warp_scan(counts[e]), tile += warp_scan(own_tiles);
      starts[e] = start - counts[e], first_tiles[e] = tile - own_tiles;
      start = __shfl_sync(ALL_LANES, start, 31), tile = __shfl_sync(ALL_LANES, tile, 31);
    }
    if (lane_id() == 0) first_tiles[32 * PER_LANE] = tile;
  }
  __syncthreads();
  for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x)
    for (int at = 0, tile = first_tiles[e]; at < counts[e]; at += tile_tokens, tile++)
      tiles[tile] = {e, starts[e] + at, min(tile_tokens, counts[e] - at)};
  for (int tile = first_tiles[32 * PER_LANE] + threadIdx.x; tile < max_tiles; tile += blockDim.x)
    tiles[tile] = {};
  __syncthreads();
  for_each_pair(count <= AT_ONCE * blockDim.x,
                [&](int pair, int expert) { pairs[atomicAdd(starts + expert, 1)] = pair; });
}

// DeltaNet's causal depthwise convolution of four taps, then silu. Bound by memory bandwidth.
#include "common.cuh"
#include "records.h"

constexpr int HISTORY = 3;  // rows before the current one that the convolution reads

// A thread per row and channel. State is [HISTORY][width], oldest first. The thread of a sequence's
// first row does all that touches state: the first HISTORY rows, and the update.
KERNEL conv(float* out, Floats x, const float4* taps, float* slots, int width, const Step* step) {
  let_next_kernel_start();
  int row = blockIdx.x, channel = blockIdx.y * blockDim.x + threadIdx.x;
  if (row >= step->num_rows || channel >= width) return wait_for_inputs();
  Sequence sequence = step->sequences[step->rows[row].sequence];
  float4 tap = taps[channel];
  wait_for_inputs();

  auto input = [&](int r) { return x.at(r, channel); };
  auto emit = [&](int r, float4 window) { out[(i64)r * width + channel] = silu(dot(window, tap)); };
  if (row >= sequence.row + HISTORY)
    return emit(row, make_float4(input(row - 3), input(row - 2), input(row - 1), input(row)));
  if (row > sequence.row) return;

  float* state = slots + (i64)sequence.slot * HISTORY * width + channel;
  float4 window = {};
  if (sequence.position > 0) window = make_float4(0, state[0], state[width], state[2 * width]);
  for (int r = row; r < row + min(sequence.count, HISTORY); r++)
    emit(r, window = make_float4(window.y, window.z, window.w, input(r)));
  int end = row + sequence.count;
  if (sequence.count > HISTORY)
    window = make_float4(0, input(end - 3), input(end - 2), input(end - 1));
  state[0] = window.y, state[width] = window.z, state[2 * width] = window.w;
}

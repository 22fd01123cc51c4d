// All that a stack does between its products and its attention. A block has one row, and is bound
// by memory bandwidth. Halves lie in plain order, for cuBLAS, and widths are multiples of 8.
#include "common.cuh"

enum { CURVE_NONE, CURVE_GELU_TANH, CURVE_GELU_ERF, CURVE_TANH };

// The rows that cuBLAS left, and their bias if they have one.
struct Product {
  const float *data, *bias;
  i64 stride;

  INLINE float at(int column) const {
    return data[blockIdx.x * stride + column] + (bias ? bias[column] : 0.f);
  }
  template <class T>
  INLINE T some(int column) const {
    T x = *(const T*)(data + blockIdx.x * stride + column);
    return bias ? x + *(const T*)(bias + column) : x;
  }
};

INLINE float2 operator+(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }
INLINE float4 each(float x) { return make_float4(x, x, x, x); }
INLINE int first_four() { return 4 * threadIdx.x; }
INLINE int next_four(int column) { return column + 4 * blockDim.x; }

INLINE void set_four(u16* to, float4 x) {
  *(uint2*)to = make_uint2(to_half2(x.x, x.y), to_half2(x.z, x.w));
}

struct Tables {
  const u16* data[4];
};

KERNEL look_up(float* hidden, int width, Tables tables, int count, const int* ids,
               const float* shares) {
  wait_for_inputs();
  for (int c = first_four(); c < width; c = next_four(c)) {
    float4 sum = {};
    UNROLL for (int t = 0; t < 4; t++) {
      if (t >= count) break;
      int at = t * gridDim.x + blockIdx.x;
      uint2 h = *(const uint2*)(tables.data[t] + (i64)ids[at] * width + c);
      float4 x =
          make_float4(to_float(h.x), to_float(h.x >> 16), to_float(h.y), to_float(h.y >> 16));
      sum = sum + x * shares[at];
    }
    *(float4*)(hidden + (i64)blockIdx.x * width + c) = sum;
  }
}

KERNEL patches(u16* out, int width, const u8* bytes) {
  wait_for_inputs();
  i64 row = (i64)blockIdx.x * width;
  for (int c = first_four(); c < width; c = next_four(c)) {
    u32 b = *(const u32*)(bytes + row + c);
    float4 x = make_float4(b & 255, b >> 8 & 255, b >> 16 & 255, b >> 24);
    set_four(out + row + c, x * (1.f / 128) + each(-1));
  }
}

// First adds a product to `x`, if there is one. Each thread reads again only what it has written.
KERNEL layer_norm(u16* out, int width, float shrink, float* x, Product added, const float* gain,
                  const float* bias, float epsilon, int keep) {
  wait_for_inputs();
  x += (i64)blockIdx.x * width, out += (i64)blockIdx.x * width;
  float sum = 0, squares = 0;
  for (int c = first_four(); c < width; c = next_four(c)) {
    float4 own = *(float4*)(x + c);
    if (added.data) *(float4*)(x + c) = own = own + added.some<float4>(c);
    sum += dot(own, each(1));
  }
  float4 minus_mean = each(bias ? -block_reduce(sum, Sum(), 0.f) / width : 0.f);
  for (int c = first_four(); c < width; c = next_four(c)) {
    float4 own = *(float4*)(x + c) + minus_mean;
    squares += dot(own, own);
  }
  float factor = rsqrtf(block_reduce(squares, Sum(), 0.f) / width + epsilon);
  for (int c = first_four(); c < width; c = next_four(c)) {
    float4 y = (*(float4*)(x + c) + minus_mean) * factor * *(const float4*)(gain + c);
    if (bias) y = y + *(const float4*)(bias + c);
    if (keep) *(float4*)(x + c) = y;
    set_four(out + c, y * shrink);
  }
}

INLINE float bent(int curve, float x) {
  if (curve == CURVE_GELU_TANH) return activate(ACTIVATION_GELU, x, 1.f);
  if (curve == CURVE_GELU_ERF) return 0.5f * x * (1 + erff(x * 0.70710678f));
  return curve == CURVE_TANH ? tanhf(x) : x;
}

KERNEL bend(u16* out, int width, float shrink, Product product, int curve) {
  wait_for_inputs();
  for (int c = first_four(); c < width; c = next_four(c)) {
    float4 x = product.some<float4>(c);
    x = make_float4(bent(curve, x.x), bent(curve, x.y), bent(curve, x.z), bent(curve, x.w));
    set_four(out + (i64)blockIdx.x * width + c, x * shrink);
  }
}

// Rows of queries, keys and values. A thread has two adjacent pairs, which share a coordinate.
KERNEL turn(u16* out, int width, float shrink, Product product, int size, const int* places,
            const float4* turns) {
  wait_for_inputs();
  out += (i64)blockIdx.x * width;
  int quarter = size / 4;
  for (int i = threadIdx.x; i < width / 4; i += blockDim.x) {
    int pair = i % quarter * 2, c = i / quarter * size + pair;
    float2 x = product.some<float2>(c), y = product.some<float2>(c + size / 2);
    float4 t = make_float4(1, 0, 1, 0);
    if (3 * c < 2 * width)
      t = turns[(places[2 * blockIdx.x + pair / quarter] * quarter + pair % quarter) / 2];
    t = t * shrink;
    *(u32*)(out + c) = to_half2(x.x * t.x - y.x * t.y, x.y * t.z - y.y * t.w);
    *(u32*)(out + c + size / 2) = to_half2(x.x * t.y + y.x * t.x, x.y * t.w + y.y * t.z);
  }
}

KERNEL means(float* out, int width, i64 stride, const float* hidden, const int* spans) {
  wait_for_inputs();
  int count = spans[2 * blockIdx.x + 1];
  hidden += (i64)spans[2 * blockIdx.x] * width;
  for (int c = threadIdx.x; c < width; c += blockDim.x) {
    float sum = 0;
#pragma unroll 8
    for (int i = 0; i < count; i++) sum += hidden[(i64)i * width + c];
    out[blockIdx.x * stride + c] = sum / count;
  }
}

KERNEL emit(float* out, int width, i64 stride, Product product) {
  wait_for_inputs();
  for (int c = threadIdx.x; c < width; c += blockDim.x)
    out[blockIdx.x * stride + c] = product.at(c);
}

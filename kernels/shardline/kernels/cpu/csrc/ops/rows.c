// Ops on single rows: RMS norms, and the rounding of activations for integer products.
#include "../step.h"

static void normalize(float *to, const float *x, const Norm *norm) {
    long size = norm->size;
    float factor = 1 / sqrtf(sum_squares(x, size) / size + (float)norm->epsilon);
    for (long i = 0; i < size; i += LANES) {
        long left = size - i;
        store_some(to + i, load_some(x + i, left) * factor * load_some(norm->gain + i, left), left);
    }
}

typedef struct {
    Tensor out, x;
    Norm norm;   // of each `size` values of a row
    Tensor gate; // optional: multiplies the result by its silu
    long gains;  // a multiple of the norm's size: so many adjacent values have their own
} Normalize;

static void norm_task(const Step *step, const void *args, long row, int thread) {
    const Normalize *a = args;
    long width = a->x.width,
         source = a->out.per_output > a->x.per_output ? step->outputs[row].row : row;
    float *to = row_of(&a->out, row);
    for (long i = 0; i < width; i += a->norm.size) {
        Norm own = {a->norm.gain + i % a->gains, a->norm.size, a->norm.epsilon};
        normalize(to + i, row_of(&a->x, source) + i, &own);
    }
    if (!a->gate.values) return;
    for (long i = 0; i < width; i += LANES) {
        Floats gate = silu(load_some(row_of(&a->gate, row) + i, width - i));
        store_some(to + i, load_some(to + i, width - i) * gate, width - i);
    }
}

EXPORT void op_norm(const Step *step, const void *args) {
    const Tensor *out = &((const Normalize *)args)->out;
    parallel(step, norm_task, args, rows_of(step, out), grain_for(out->width));
}

typedef struct {
    Tensor hidden;
    Norm outer; // optional
    double keep;
    long count;
    struct {
        Tensor x;
        Norm norm;
    } branches[];
} AddNormed;

static void add_normed_task(const Step *step, const void *args, long row, int thread) {
    const AddNormed *a = args;
    long width = a->hidden.width;
    float sum[width], normed[width], *hidden = row_of(&a->hidden, row);
    memset(sum, 0, sizeof sum);
    for (long i = 0; i < a->count; i++) {
        normalize(normed, row_of(&a->branches[i].x, row), &a->branches[i].norm);
        add_scaled(sum, normed, 1, width);
    }
    if (a->outer.gain) normalize(sum, sum, &a->outer);
    copy_scaled(hidden, hidden, (float)a->keep, width);
    add_scaled(hidden, sum, 1, width);
}

EXPORT void op_add_normed(const Step *step, const void *args) {
    long width = ((const AddNormed *)args)->hidden.width;
    parallel(step, add_normed_task, args, step->rows, grain_for(width));
}

typedef struct {
    Tensor hidden;
    long part, parts;
} AddFeatures;

static void add_features_task(const Step *step, const void *args, long index, int thread) {
    const AddFeatures *a = args;
    long width = a->hidden.width;
    float *hidden = row_of(&a->hidden, step->pictured[index]);
    const float *values = step->features + (index * a->parts + a->part) * width;
    if (a->part)
        add_scaled(hidden, values, 1, width);
    else
        memcpy(hidden, values, width * sizeof(float));
}

EXPORT void op_add_features(const Step *step, const void *args) {
    long width = ((const AddFeatures *)args)->hidden.width;
    if (step->num_pictured)
        parallel(step, add_features_task, args, step->num_pictured, grain_for(width));
}

INLINE Floats at_most(Floats x, float most) { return choose(x > most, splat(most), x); }

// As `Activation` in records.py has them. (1 + tanh x) / 2 is sigmoid(2x).
INLINE Floats activate(long activation, Floats gate, Floats up) {
    switch (activation) {
    case ACTIVATION_SILU:
        return silu(gate) * up;
    case ACTIVATION_GELU:
        return gate * sigmoid(gate * (1.5957691f + 0.07135482f * gate * gate)) * up;
    case ACTIVATION_CLAMPED:
        gate = at_most(gate, 7);
        return gate * sigmoid(1.702f * gate) * (1 - at_most(-at_most(up, 7), 7));
    default:
        return choose(gate < 0.0f, splat(0), gate) * up;
    }
}

typedef struct {
    Tensor out, gates, x, rows;
    Norm norm;
    double scale;
    long activation;
} GatedInput;

static void gated_input_task(const Step *step, const void *args, long row, int thread) {
    const GatedInput *a = args;
    float *to = row_of(&a->out, row);
    normalize(to, row_of(&a->x, row), &a->norm);
    add_scaled(to, row_of(&a->rows, row), (float)a->scale, a->out.width);
    for (long i = 0; i < a->out.width; i += LANES)
        store(to + i, activate(a->activation, load(row_of(&a->gates, row) + i), load(to + i)));
}

EXPORT void op_gated_input(const Step *step, const void *args) {
    long width = ((const GatedInput *)args)->out.width;
    parallel(step, gated_input_task, args, step->rows, grain_for(width));
}

typedef struct {
    Tensor x;
    double cap;
} SoftCap;

static void soft_cap_task(const Step *step, const void *args, long row, int thread) {
    const SoftCap *a = args;
    float *x = row_of(&a->x, row), cap = (float)a->cap;
    for (long i = 0, left = a->x.width; left > 0; i += LANES, left -= LANES)
        store_some(x + i, (2 * sigmoid(load_some(x + i, left) * (2 / cap)) - 1) * cap, left);
}

EXPORT void op_soft_cap(const Step *step, const void *args) {
    parallel(step, soft_cap_task, args, rows_of(step, &((const SoftCap *)args)->x), 1);
}

// Rounds 32 values to multiples of the scale that it returns, which is a NaN if any is not finite.
INLINE float round_block(int8_t *codes, Floats rounded[BLOCK / LANES], const float *x) {
    Floats top = {0};
    UNROLL
    for (int i = 0; i < BLOCK; i += LANES) top = maximum(top, magnitude(load(x + i)));
    float scale = max_lanes(top) / 127, inverse = scale > 1e-37f ? 1 / scale : 0;
    UNROLL
    for (int i = 0; i < BLOCK; i += LANES) {
        Floats shifted = multiply_add(load(x + i), splat(inverse), splat(ROUNDER));
        store_bytes(codes + i, (Ints)((Words)shifted - (Words)splat(ROUNDER)));
        rounded[i / LANES] = shifted - ROUNDER;
    }
    return scale;
}

static void quantize_block(Block *to, const float *x) {
    Floats rounded[BLOCK / LANES], halves[2] = {{0}};
    float scale = round_block(to->codes, rounded, x);
    UNROLL
    for (int i = 0; i < BLOCK; i += LANES) halves[i / 16] -= rounded[i / LANES];
    float low = sum_lanes(halves[0]), high = sum_lanes(halves[1]);
    if (isnan(low + high)) scale = NAN, low = high = 0;
    to->scale = scale;
    to->minus_sum = (int32_t)(low + high);
    to->minus_half_sums[0] = (int32_t)low;
    to->minus_half_sums[1] = (int32_t)high;
}

typedef struct {
    const Tensor *x;
    long rows;
} Quantize;

static void quantize_task(const Step *step, const void *args, long row, int thread) {
    const Quantize *a = args;
    for (long i = 0; i < a->x->width / BLOCK; i++)
        quantize_block(a->x->blocks + i * a->rows + row, row_of(a->x, row) + i * BLOCK);
}

static void quantize(const Step *step, const Tensor *x, long rows) {
    // Four rows' blocks fill whole cache lines.
    parallel(step, quantize_task, &(Quantize){x, rows}, rows, larger(4, grain_for(x->width)));
}

EXPORT void op_quantize(const Step *step, const void *args) {
    quantize(step, args, rows_of(step, args));
}

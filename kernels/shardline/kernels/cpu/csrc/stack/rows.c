// A stack's ops on single rows. Each one's arguments begin as RowOp's do.
#include "stack.h"

typedef struct {
    const StackJob *job;
    Tensor out;
} RowOp;

#define ROW_OP(NAME)                                                                               \
    EXPORT void op_##NAME(const Step *step, const void *args) {                                    \
        const RowOp *a = args;                                                                     \
        parallel(step, NAME##_task, a, job_rows(a->job, &a->out), grain_for(a->out.width));        \
    }

typedef struct {
    const StackJob *job;
    Tensor out;
    long count;
    Matrix tables[];
} StackLookUp;

static void stack_look_up_task(const Step *step, const void *args, long row, int thread) {
    const StackLookUp *a = args;
    float weights[BLOCK * TILE], *to = row_of(&a->out, row);
    memset(to, 0, a->out.width * sizeof(float));
    for (const Matrix *m = a->tables; m < a->tables + a->count; m++) {
        long at = (m - a->tables) * a->job->rows + row, id = a->job->ids[at];
        for (long k = 0; k < m->width; k += BLOCK) {
            long count = smaller(BLOCK, m->width - k);
            m->format->widen(m, tile_of(m, 0, id / TILE), k, count, weights);
            for (long i = 0; i < count; i++)
                to[k + i] += a->job->shares[at] * weights[i * TILE + id % TILE];
        }
    }
}
ROW_OP(stack_look_up)

static void stack_patches_task(const Step *step, const void *args, long row, int thread) {
    const RowOp *a = args;
    const uint8_t *bytes = a->job->patches + row * a->out.width;
    float *to = row_of(&a->out, row);
    for (long i = 0; i < a->out.width; i++) to[i] = (bytes[i] - 128) * (1.0f / 128);
}
ROW_OP(stack_patches)

typedef struct {
    const StackJob *job;
    Tensor out, x;
    const float *gain, *bias; // with no bias, the mean stays
    double epsilon;
} StackNorm;

static void stack_norm_task(const Step *step, const void *args, long row, int thread) {
    const StackNorm *a = args;
    long width = a->out.width;
    const float *x = row_of(&a->x, row);
    float *to = row_of(&a->out, row);
    Floats sum = {0};
    for (long i = 0; a->bias && i < width; i += LANES) sum += load_some(x + i, width - i);
    float mean = sum_lanes(sum) / width;
    for (long i = 0; i < width; i += LANES)
        store_some(to + i, load_some(x + i, width - i) - mean, width - i);
    normalize(to, to, &(Norm){a->gain, width, a->epsilon});
    if (a->bias) add_scaled(to, a->bias, 1, width);
}
ROW_OP(stack_norm)

typedef struct {
    const StackJob *job;
    Tensor out; // queries, keys and values
    long heads;
    const float (*turns)[2];
} StackTurn;

static void stack_turn_task(const Step *step, const void *args, long row, int thread) {
    const StackTurn *a = args;
    long quarter = a->out.width / 3 / a->heads / 4;
    for (long part = 0; part < 4 * a->heads; part++) { // by the row, then by the column
        const float(*turns)[2] = a->turns + a->job->places[row][part % 2] * quarter;
        float *x = row_of(&a->out, row) + (part / 2 * 4 + part % 2) * quarter, *y = x + 2 * quarter;
        for (long i = 0; i < quarter; i++) {
            float turned = x[i] * turns[i][0] - y[i] * turns[i][1];
            y[i] = x[i] * turns[i][1] + y[i] * turns[i][0], x[i] = turned;
        }
    }
}
ROW_OP(stack_turn)

typedef struct {
    const StackJob *job;
    Tensor out, x;
} StackMeans;

static void stack_means_task(const Step *step, const void *args, long output, int thread) {
    const StackMeans *a = args;
    const int32_t *span = a->job->spans[output];
    float *to = row_of(&a->out, output);
    memset(to, 0, a->x.width * sizeof(float));
    for (long i = 0; i < span[1]; i++)
        add_scaled(to, row_of(&a->x, span[0] + i), 1.0f / span[1], a->x.width);
}
ROW_OP(stack_means)

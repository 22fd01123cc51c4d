// Rope, and the writing of keys and values to their pages.
#include "cache.h"

typedef struct {
    Tensor angles; // for each row, each pair's cosine and then each pair's sine
    long adjacent;
    double temperature;
    long period;
} Rope;

typedef struct {
    Tensor angles;
    const float *frequencies;
    double magnitude;
    long down, across; // `Rope.sections`
} Angles;

INLINE float position_of_pair(const Angles *a, const Place *place, long i) {
    if (i % 3 == 1 && i / 3 < a->down) return place->down;
    return i % 3 == 2 && i / 3 < a->across ? place->across : place->time;
}

static void angles_task(const Step *step, const void *args, long row, int thread) {
    const Angles *a = args;
    long pairs = a->angles.width / 2;
    float *to = row_of(&a->angles, row), position = position_of(sequence_of(step, row), row);
    bool placed = step->places && (a->down || a->across);
    for (long i = 0; i < pairs; i++) {
        if (placed) position = position_of_pair(a, &step->places[row], i);
        float angle = position * a->frequencies[i];
        to[i] = cosf(angle) * (float)a->magnitude;
        to[pairs + i] = sinf(angle) * (float)a->magnitude;
    }
}

EXPORT void op_angles(const Step *step, const void *args) {
    parallel(step, angles_task, args, step->rows, 8);
}

INLINE void turn_pairs(float *head, const float *restrict angles, long pairs, long stride,
                       long apart) {
    for (long i = 0; i < pairs; i++) {
        float x = head[i * stride], y = head[i * stride + apart];
        head[i * stride] = x * angles[i] - y * angles[pairs + i];
        head[i * stride + apart] = x * angles[pairs + i] + y * angles[i];
    }
}

static void turn(float *head, const Rope *rope, long row) {
    long pairs = rope->angles.width / 2;
    if (rope->adjacent)
        turn_pairs(head, row_of(&rope->angles, row), pairs, 2, 1);
    else
        turn_pairs(head, row_of(&rope->angles, row), pairs, 1, pairs);
}

static void sharpen(const Step *step, const Tensor *queries, const Rope *rope, long row) {
    if (!rope->temperature) return;
    long periods = position_of(sequence_of(step, row), row) / rope->period;
    float *q = row_of(queries, row);
    copy_scaled(q, q, 1 + (float)rope->temperature * log1pf(periods), queries->width);
}

// The orthonormal Hadamard transform, over the longest power of two that divides the head.
static void spread_head(float *head, long size) {
    for (long apart = 1; size % (2 * apart) == 0; apart *= 2) {
        for (long first = 0; first < size; first += 2 * apart) {
            for (long i = first; i < first + apart; i++) {
                float x = head[i] * (float)M_SQRT1_2, y = head[i + apart] * (float)M_SQRT1_2;
                head[i] = x + y, head[i + apart] = x - y;
            }
        }
    }
}

// Rounds a block to nibbles, and returns their scale. The value of the largest magnitude gets the
// code -8, which has no opposite.
static float round_to_nibbles(uint8_t *codes, const float *x) {
    float highest = 0, largest = 0, sum = 0;
    for (int i = 0; i < BLOCK; i++)
        highest = fmaxf(highest, x[i]), largest = fmaxf(largest, fabsf(x[i])), sum += x[i];
    float scale = (highest == largest ? -largest : largest) / 8;
    float inverse = largest > 1e-30f ? 1 / scale : 0;
    memset(codes, 0, BLOCK / 2);
    for (int i = 0; i < BLOCK; i++)
        codes[i % 16] |= (int)fminf(x[i] * inverse + 8.5f, 15) << i / 16 * 4;
    return isfinite(sum) ? scale : NAN;
}

static void cache_row(const Step *step, const Pages *pages, long row, long head, bool value,
                      const float *x) {
    const Sequence *sequence = sequence_of(step, row);
    uint8_t *to = cached_row(step, pages, sequence, head, position_of(sequence, row), value);
    long width = value ? pages->value_width : pages->key_width;
    long bits = value ? pages->value_bits : pages->key_bits;
    if (bits == 16) {
        for (long i = 0; i < width; i += LANES)
            store_halves(to + 2 * i, load_some(x + i, width - i));
        return;
    }
    for (long i = 0; i < width; i += BLOCK, to += CACHE_BLOCK_BYTES(bits)) {
        float padded[BLOCK] = {0};
        memcpy(padded, x + i, smaller(BLOCK, width - i) * sizeof(float));
        Block block;
        if (bits == 8)
            quantize_block(&block, padded);
        else
            block.scale = round_to_nibbles((uint8_t *)block.codes, padded);
        Half scales[LANES];
        store_halves(scales, splat(block.scale));
        memcpy(to, scales, 2);
        memcpy(to + 2, block.codes, BLOCK * bits / 8);
    }
}

static void copy_head(float *to, const float *x, long size, const Norm *norm) {
    if (norm && norm->gain)
        normalize(to, x, norm);
    else
        memcpy(to, x, size * sizeof(float));
}

typedef struct {
    Tensor out, q;
    Tensor k, v; // optional
    Norm query_norm, key_norm, value_norm;
    Rope rope;
    Pages pages;
} RopeStore;

static void rope_task(const Step *step, const void *args, long row, int thread) {
    const RopeStore *a = args;
    long size = a->pages.key_width;
    for (long i = 0; i < a->q.width; i += size) {
        copy_head(row_of(&a->out, row) + i, row_of(&a->q, row) + i, size, &a->query_norm);
        turn(row_of(&a->out, row) + i, &a->rope, row);
        if (a->pages.key_bits == 4) spread_head(row_of(&a->out, row) + i, size);
    }
    sharpen(step, &a->out, &a->rope, row);
    for (long head = 0; a->k.values && head < a->pages.heads; head++) {
        float key[size], value[size];
        copy_head(key, row_of(&a->k, row) + head * size, size, &a->key_norm);
        turn(key, &a->rope, row);
        if (a->pages.key_bits == 4) spread_head(key, size);
        cache_row(step, &a->pages, row, head, false, key);
        copy_head(value, row_of(&a->v, row) + head * size, size, &a->value_norm);
        cache_row(step, &a->pages, row, head, true, value);
    }
}

EXPORT void op_rope_store(const Step *step, const void *args) {
    parallel(step, rope_task, args, step->rows, 2);
}

// Task i of a sequence takes its ith page from the end.
static void slide_task(const Step *step, const void *args, long index, int thread) {
    const Pages *pages = args;
    const Sequence *sequence = &step->sequences[index / pages->ring_pages];
    long page = (sequence->position + sequence->count - 1) / PAGE_TOKENS - index % pages->ring_pages;
    if (sequence->count > WINDOW_SLACK && page * PAGE_TOKENS >= sequence->position)
        memcpy(ring_page(pages, sequence, page), page_at(step, pages, sequence, page),
               page_bytes(pages));
}

EXPORT void op_slide(const Step *step, const void *args) {
    if (step->rows - step->num_sequences < WINDOW_SLACK) return;
    parallel(step, slide_task, args, step->num_sequences * ((const Pages *)args)->ring_pages, 4);
}

typedef struct {
    Tensor out, q_latent, q_rope, latent, k_rope;
    Norm norm;
    Rope rope;
    Pages pages;
} LatentStore;

// to = [plain, normed if there is a norm | turned]
static void join(const LatentStore *a, long row, float *to, const float *plain, const Norm *norm,
                 const float *turned) {
    copy_head(to, plain, a->latent.width, norm);
    copy_head(to + a->latent.width, turned, a->k_rope.width, NULL);
    turn(to + a->latent.width, &a->rope, row);
}

static void latent_task(const Step *step, const void *args, long row, int thread) {
    const LatentStore *a = args;
    long size = a->pages.key_width;
    for (long head = 0; head < a->out.width / size; head++) {
        const float *plain = row_of(&a->q_latent, row) + head * a->latent.width;
        const float *turned = row_of(&a->q_rope, row) + head * a->k_rope.width;
        join(a, row, row_of(&a->out, row) + head * size, plain, NULL, turned);
    }
    sharpen(step, &a->out, &a->rope, row);
    float key[size];
    join(a, row, key, row_of(&a->latent, row), &a->norm, row_of(&a->k_rope, row));
    cache_row(step, &a->pages, row, 0, false, key);
}

EXPORT void op_latent_store(const Step *step, const void *args) {
    parallel(step, latent_task, args, step->rows, 2);
}

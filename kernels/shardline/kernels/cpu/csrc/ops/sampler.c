// The sampler of kernels/batch.py, one output to a task. It never sorts the vocabulary: vector
// passes find a bound that few scores reach, and selection runs on those.
#include <float.h>
#include <stdlib.h>

#include "../step.h"

#define STRETCH 128 // scores

// A row of scores, padded with -inf to whole stretches, and the top score of each stretch.
typedef struct {
    float *values, *tops, top;
    long count, stretches;
    Candidate *candidates;
} Scores;

// Returns whether all the logits are finite.
static bool load_scores(Scores *s, const float *logits) {
    Floats zeros = {0};
    for (long i = 0; i < s->count; i += LANES) {
        Floats x = load_some(logits + i, s->count - i);
        zeros = (Floats)((Words)zeros | (Words)(x - x));
        store(s->values + i, x);
    }
    for (long i = s->count; i < s->stretches * STRETCH; i++) s->values[i] = -INFINITY;
    return sum_lanes(zeros) == 0;
}

static void find_tops(Scores *s) {
    s->top = -INFINITY;
    for (long j = 0; j < s->stretches; j++) {
        Floats top = splat(-INFINITY);
        for (int i = 0; i < STRETCH; i += LANES)
            top = maximum(top, load(s->values + j * STRETCH + i));
        s->tops[j] = max_lanes(top);
        if (s->tops[j] > s->top) s->top = s->tops[j];
    }
}

// The sum of exp(score - top).
static double total_mass(const Scores *s) {
    double total = 0;
    for (long j = 0; j < s->stretches; j++) {
        Floats mass = {0};
        for (int i = 0; i < STRETCH; i += LANES)
            mass += exp_negative(load(s->values + j * STRETCH + i) - s->top);
        total += sum_lanes(mass);
    }
    return total;
}

// Lists the allowed tokens that score at least `bound`, lowest first, and returns their number.
static long collect(Scores *s, float bound) {
    long count = 0;
    bound = fmaxf(bound, -FLT_MAX);
    for (long j = 0; j < s->stretches; j++) {
        if (s->tops[j] < bound) continue;
        for (int32_t token = j * STRETCH; token < (j + 1) * STRETCH; token++)
            if (s->values[token] >= bound)
                s->candidates[count++] = (Candidate){token, s->values[token]};
    }
    return count;
}

// Moves the candidates that score at least `bound` to the front, and returns their number.
static long keep(Candidate *c, long count, float bound) {
    long kept = 0;
    for (long i = 0; i < count; i++) {
        Candidate next = c[i];
        c[i] = c[kept], c[kept] = next;
        kept += next.value >= bound;
    }
    return kept;
}

// Their number, or with a `top` score to measure from, their mass.
static double weight_of(const Candidate *c, long count, const float *top) {
    if (!top) return count;
    double mass = 0;
    for (long i = 0; i < count; i++) mass += expf(c[i].value - *top);
    return mass;
}

// Quickselect: moves to the front the fewest best candidates that weigh `wanted`, and those that
// tie with them. Returns their number.
static long keep_best(Candidate *c, long count, double wanted, const float *top) {
    long kept = 0;
    while (count > 0) {
        float pivot = c[kept + count / 2].value;
        long tied = keep(c + kept, count, pivot),
             above = keep(c + kept, tied, nextafterf(pivot, INFINITY));
        double weight = weight_of(c + kept, above, top);
        if (above > 0 && above < tied && weight >= wanted) {
            count = above;
            continue;
        }
        wanted -= weight + weight_of(c + kept + above, tied - above, top);
        kept += tied, count -= tied;
        if (wanted <= 0) break;
    }
    return kept;
}

// The k best stretches hold k tokens at least as good as the worst of their tops.
static long collect_best(Scores *s, long k) {
    float bound = -INFINITY;
    if (k < s->stretches) {
        for (long j = 0; j < s->stretches; j++) s->candidates[j].value = s->tops[j];
        long count = keep_best(s->candidates, s->stretches, k, NULL);
        bound = INFINITY;
        for (long j = 0; j < count; j++) bound = fminf(bound, s->candidates[j].value);
    }
    return keep_best(s->candidates, collect(s, bound), k, NULL);
}

static long filter(Scores *s, const Output *o) {
    float least = o->min_p > 0 ? s->top + logf(fminf(o->min_p, 1)) : -INFINITY;
    bool top_k = o->top_k > 0 && o->top_k < s->count, top_p = o->top_p < 1;
    // Tokens below this together weigh less than the share that top p drops.
    float negligible = top_p ? s->top + logf((1 - o->top_p) / s->count) : -INFINITY;
    long count = top_k ? collect_best(s, o->top_k) : collect(s, fmaxf(least, negligible));
    if (top_p) {
        double total = top_k ? weight_of(s->candidates, count, &s->top) : total_mass(s);
        count = keep_best(s->candidates, count, o->top_p * total, &s->top);
    }
    return keep(s->candidates, count, least);
}

static uint32_t scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

static int32_t draw(const Scores *s, long count, const Output *o) {
    uint32_t stream = scramble(scramble(o->seed) + o->position);
    Candidate best = {s->candidates[0].token, -INFINITY};
    for (const Candidate *c = s->candidates; c < s->candidates + count; c++) {
        uint32_t noise = scramble(scramble(stream ^ c->token) + stream);
        float value = (c->value - s->top) / o->temperature;
        // Each leading one of the noise is worth at most ln 2, which rules out most tokens cheaply.
        if (value + 0.6932f * (__builtin_clz(~noise | 1) + 1) < best.value) continue;
        value -= logf(-logf(((noise >> 9) + 0.5f) / (1 << 23)));
        if (value > best.value) best = (Candidate){c->token, value};
    }
    return best.token;
}

static float penalized(float score, int32_t count, const Output *o) {
    if (count > 0) {
        score = score > 0 ? score / o->repeat_penalty : score * o->repeat_penalty;
        score -= o->presence_penalty + count * o->frequency_penalty;
    }
    return isnan(score) ? -INFINITY : score; // selection needs scores that have an order
}

static void adjust(const Step *step, Scores *s, const Output *o, int32_t input) {
    bool input_edited = false;
    for (long i = o->edits; i < o->edits + o->num_edits; i++) {
        Edit edit = step->edits[i];
        input_edited |= edit.token == input;
        s->values[edit.token] =
            penalized(s->values[edit.token] + edit.bias, edit.count + (edit.token == input), o);
    }
    if (!input_edited) s->values[input] = penalized(s->values[input], 1, o);
    for (long i = 0; o->mask >= 0 && i < s->count; i += LANES) {
        uint32_t word = step->masks[o->mask * step->mask_words + i / 32] >> i % 32;
        Words allowed = ((Words){0} + word) >> (Words)lane_numbers() & 1;
        store(s->values + i, choose(allowed != 0, load(s->values + i), splat(-INFINITY)));
    }
}

static int likeliest_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->value != b->value ? (a->value < b->value) - (a->value > b->value)
                                : a->token - b->token;
}

// Writes the `count` likeliest tokens, and returns what turns a logit into a log-probability.
static double report(Scores *s, Candidate *to, long count) {
    find_tops(s);
    double normalizer = s->top + log(total_mass(s));
    if (count) qsort(s->candidates, collect_best(s, count), sizeof(Candidate), likeliest_first);
    for (long i = 0; i < count; i++)
        to[i] = (Candidate){s->candidates[i].token, s->candidates[i].value - normalizer};
    return normalizer;
}

static int32_t choose_token(const Step *step, Scores *s, const Output *o, int32_t input) {
    if (o->forced >= 0) return o->forced;
    adjust(step, s, o, input);
    find_tops(s);
    if (s->top == -INFINITY) return NO_TOKEN;
    // Extreme biases and penalties can overflow a score, which then wins outright.
    if (o->temperature > 0 && s->top < INFINITY) return draw(s, filter(s, o), o);
    collect(s, s->top);
    return s->candidates[0].token;
}

typedef struct {
    Tensor logits;
    Scratch scratch; // 16 bytes for each token, and for 128 more
} Sample;

static void sample_task(const Step *step, const void *args, long index, int thread) {
    const Sample *a = args;
    const Output *o = &step->outputs[index];
    const float *logits = row_of(&a->logits, index);
    Scores s = {.values = scratch_of(a->scratch, thread), .count = a->logits.width};
    s.stretches = divide_up(s.count, STRETCH);
    s.tops = s.values + s.stretches * STRETCH;
    s.candidates = (Candidate *)(s.tops + s.stretches);

    Candidate *chosen = step->reports + index * step->report_width;
    chosen->token = NO_TOKEN;
    if (!load_scores(&s, logits)) return;
    double normalizer = o->num_logprobs >= 0 ? report(&s, chosen + 1, o->num_logprobs) : 0;
    chosen->token = choose_token(step, &s, o, token_of(step, o->row));
    if (chosen->token != NO_TOKEN) chosen->value = logits[chosen->token] - normalizer;
}

EXPORT void op_sample(const Step *step, const void *args) {
    parallel(step, sample_task, args, step->num_outputs, 1);
    for (long i = 0; i < step->num_outputs; i++) {
        int32_t slot = step->outputs[i].slot;
        if (slot >= 0) step->last_samples[slot] = step->reports[i * step->report_width].token;
    }
}

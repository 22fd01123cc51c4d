// What Python hands to the kernels. In a struct that Python fills, every field is 8 bytes wide.
// structs.py has a class for each, and a test holds the two together.
#pragma once
#include "records.h" // made by build.py from kernels/records.py
#include "vector.h"

#define EXPORT __attribute__((visibility("default")))

typedef struct Team Team;

typedef struct {
    Team *team;
    int32_t *last_samples; // [Limits.remembered]
    long rows, num_sequences, num_outputs;
    const int32_t *tokens;
    const Sequence *sequences;
    const int32_t *pages;
    const Output *outputs;
    const Edit *edits;
    const Filter *filters;
    const Repeat *repeats;
    const uint32_t *masks;
    long mask_words;
    Candidate *reports; // [outputs, report_width]: the chosen token, then the likeliest ones
    long report_width;
    const Place *places; // NULL if all rows are plain
    long num_pictured;
    const int32_t *pictured;
    const float *features;
} Step;

// 32 activations, rounded to 8 bits.
#define BLOCK 32
typedef struct {
    int8_t codes[BLOCK];
    float scale;
    int32_t minus_sum, minus_half_sums[2]; // of the codes, to cancel the weights' offsets
} Block;

typedef struct {
    float *values; // [rows, width]
    Block *blocks; // [width / 32, rows], once `op_quantize` has run
    long width;
    long per_output; // whether it has a row for each output, rather than for each token
} Tensor;

typedef struct {
    const float *gain; // NULL for no norm
    long size;
    double epsilon;
} Norm;

// Memory for each thread's own use during one op.
typedef struct {
    char *base;
    long bytes;
} Scratch;

INLINE long rows_of(const Step *step, const Tensor *x) {
    return x->per_output ? step->num_outputs : step->rows;
}

INLINE float *row_of(const Tensor *x, long row) { return x->values + row * x->width; }
INLINE void *scratch_of(Scratch scratch, int thread) {
    return scratch.base + thread * scratch.bytes;
}

INLINE const Sequence *sequence_of(const Step *step, long row) {
    long low = 0, high = step->num_sequences - 1;
    while (low < high) {
        long middle = (low + high + 1) / 2;
        if (step->sequences[middle].row <= row)
            low = middle;
        else
            high = middle - 1;
    }
    return &step->sequences[low];
}

INLINE long position_of(const Sequence *sequence, long row) {
    return sequence->position + row - sequence->row;
}

INLINE int32_t token_of(const Step *step, long row) {
    int32_t token = step->tokens[row];
    if (token >= 0) return token;
    long cell = token == LAST_SAMPLE ? sequence_of(step, row)->slot : REMEMBERED - token;
    // A row that follows NO_TOKEN was queued before the engine knew, and its result is dropped.
    return (int32_t)larger(step->last_samples[cell], 0);
}

// The inputs of tentative rows: for each slot, a ring by position.
typedef struct {
    float *data;
    long rows, floats;
} Journal;

// For a row of the step, or for a replayed one, which counts back from the sequence's first.
INLINE float *entry_of(Journal journal, const Sequence *sequence, long row) {
    long place = position_of(sequence, row) % journal.rows;
    return journal.data + (sequence->slot * journal.rows + place) * journal.floats;
}

INLINE long first_tentative(const Sequence *sequence) {
    return sequence->row + sequence->count - sequence->tentative;
}

// One piece of an op's work. `thread` is below the team's size.
typedef void Task(const Step *step, const void *args, long index, int thread);

// Runs tasks 0 .. count - 1 and waits for them. Threads take at least `grain` at a time.
static void parallel(const Step *step, Task *task, const void *args, long count, long grain);

// The grain for tasks that each pass over `floats` values: less is not worth another core's time.
INLINE long grain_for(long floats) { return divide_up(8192, floats); }

// The tables that describe a step, as `step.py` lays them out. Kernels find everything through one
// Step at a fixed address, so that a recorded graph serves any batch of its size.
#pragma once
#include "common.cuh"

constexpr int PAGE_TOKENS = 16;
constexpr int LAST_SAMPLE = -1, NO_TOKEN = -2;

struct Row {
  int token, position;
  int cell;  // page * PAGE_TOKENS + place in the page
  int sequence;
};

struct Sequence {
  int row, count, position, slot, pages;
};

// A piece of attention: `count` rows of one sequence against its keys from `begin` to `end` - 1.
struct Span {
  int row, count, position, pages, begin, end;
};

struct Output {
  int row, position, slot, forced;
  u32 seed;
  float temperature;
  int top_k;
  float top_p, min_p, repeat_penalty, presence_penalty, frequency_penalty;
  int edits, num_edits, mask, num_logprobs;
};

struct Edit {
  int token, count;
  float bias;
};

struct Step {
  Row* rows;
  const Sequence* sequences;
  const int* pages;
  const Span* decode_spans;  // the sequences of one row, each cut along its keys
  const int* first_spans;    // per such sequence, and one more: where its spans start
  const Span* prefill_spans;  // the longer sequences, each cut along its rows
  const Output* outputs;
  Edit* edits;
  const u32* masks;
  i64 num_rows, num_sequences, num_decodes, num_decode_spans, num_prefill_spans, num_outputs;
  i64 mask_words;
};

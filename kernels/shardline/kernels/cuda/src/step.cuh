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
  int part;  // where the partial result of its first row goes
};

// The partial results that make up one row's attention.
struct Parts {
  int first, stride, count;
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
  const Span* decode_spans;   // the sequences of one row, each cut along its keys
  const Span* prefill_spans;  // the longer ones, cut along their rows, and in a small step keys too
  const Parts* parts;         // of the first `num_merged` rows; the others are written whole
  const Output* outputs;
  Edit* edits;
  const u32* masks;
  i64 num_rows, num_sequences, num_merged, num_decode_spans, num_prefill_spans, num_outputs;
  i64 mask_words;
};

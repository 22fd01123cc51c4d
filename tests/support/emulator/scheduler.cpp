// Runs a grid's blocks one after another, and a block's threads as fibers. A block that waits for
// others is set aside, with its dynamic shared memory.
#include <deque>
#include <string>
#include <vector>

#include "cuda.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(128) unsigned char shared_memory[256 << 10];

extern "C" void switch_stack(void** save, void* load);
asm(R"(
switch_stack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
)");

namespace {

struct Copy {
  void* to;
  const void* from;
  int valid, group;
};

struct Fiber {
  void* stack_pointer;
  bool done;
  int groups;
  std::deque<Copy> copies;
};

struct Barrier {
  unsigned arrived, expected, round;
  bool votes[2];
};

Fiber fibers[1024];
alignas(64) char stacks[1024][(64 << 10) + 64];
Barrier block, warps[32], named[16];
alignas(32) char lanes[32][2][32][32];
void* scheduler;
void (*thread_body)(void**);
void** thread_parameters;
unsigned long progress, resumptions;
bool awaits_others;

void yield() { switch_stack(&fibers[threadIdx.x].stack_pointer, scheduler); }

void open_if_full(Barrier& b) {
  if (b.arrived < b.expected) return;
  b.arrived = 0, b.round++, b.votes[b.round % 2] = false, progress++;
}

bool wait_at(Barrier& b, bool vote) {
  unsigned round = b.round;
  b.votes[round % 2] |= vote, b.arrived++;
  open_if_full(b);
  while (b.round == round) yield();
  return b.votes[round % 2];
}

void fiber_main() {
  thread_body(thread_parameters);
  fibers[threadIdx.x].done = true, progress++;
  block.expected--;
  open_if_full(block);
  yield();
}

void start_block(unsigned shared_bytes) {
  memset(shared_memory, 0xff, shared_bytes + 1024);  // NaNs, as halves and as floats
  block = {0, blockDim.x};
  memset(named, 0, sizeof named);
  for (unsigned i = 0; i < blockDim.x; i++) {
    void** top = (void**)(stacks[i] + sizeof stacks[i]) - 2;
    *top = (void*)fiber_main;
    fibers[i].stack_pointer = top - 6, fibers[i].done = false, fibers[i].copies.clear();
    warps[i / 32] = {0, 32};
  }
}

// Returns whether it has ended.
bool run_block(unsigned shared_bytes) {
  awaits_others = false, resumptions++;
  while (block.expected) {
    unsigned long before = progress;
    // A warp runs as far as it can before the next starts, which brings out missing barriers.
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++) {
      for (unsigned long seen = ~0ul; seen != progress;) {
        seen = progress;
        for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32; threadIdx.x++)
          if (!fibers[threadIdx.x].done)
            switch_stack(&scheduler, fibers[threadIdx.x].stack_pointer);
      }
    }
    if (progress == before && awaits_others) return false;
    if (progress == before) fputs("a block is deadlocked\n", stderr), abort();
  }
  for (unsigned i = 0; i < 1024; i++)
    if (shared_memory[shared_bytes + i] != 0xff) fputs("shared memory overran\n", stderr), abort();
  return true;
}

class Waiting {
  std::vector<std::pair<void*, std::string>> pieces;
  std::vector<Fiber> threads{fibers, fibers + blockDim.x};

  void keep(void* start, size_t size) { pieces.emplace_back(start, std::string((char*)start, size)); }

 public:
  Waiting(unsigned shared_bytes) {
    keep(shared_memory, shared_bytes + 1024), keep(&blockIdx, sizeof blockIdx);
    keep(&block, sizeof block), keep(warps, sizeof warps), keep(named, sizeof named);
    keep(lanes, sizeof lanes);
    for (unsigned i = 0; i < blockDim.x; i++)
      keep(fibers[i].stack_pointer, stacks[i] + sizeof stacks[i] - (char*)fibers[i].stack_pointer);
  }

  void restore() {
    for (auto& [start, bytes] : pieces) memcpy(start, bytes.data(), bytes.size());
    std::copy(threads.begin(), threads.end(), fibers);
  }
};

}  // namespace

bool __syncthreads_or(bool vote) { return wait_at(block, vote); }

const char* exchange(const void* value, int size) {
  Barrier& warp = warps[threadIdx.x / 32];
  auto& values = lanes[threadIdx.x / 32][warp.round % 2];
  memcpy(values[threadIdx.x % 32], value, size);
  wait_at(warp, false);
  return values[0];
}

void give_way(bool changed) { changed ? (void)progress++ : yield(); }

void await_other_blocks() {
  awaits_others = true;
  for (unsigned long since = resumptions; since == resumptions;) yield();
}

void named_barrier(int id, int threads, bool waits) {
  Barrier& b = named[id];
  b.expected = threads;
  if (waits)
    wait_at(b, false);
  else
    b.arrived++, open_if_full(b);
}

void queue_copy(void* to, const void* from, int valid) {
  if (((uintptr_t)to | (uintptr_t)from) % 16) fputs("a copy is misaligned\n", stderr), abort();
  memset(to, 0xff, 16);
  fibers[threadIdx.x].copies.push_back({to, from, valid, fibers[threadIdx.x].groups});
}

void close_copy_group() { fibers[threadIdx.x].groups++; }

void finish_copies(int pending_groups) {
  Fiber& f = fibers[threadIdx.x];
  for (; !f.copies.empty() && f.copies[0].group < f.groups - pending_groups; f.copies.pop_front())
    memcpy(memset(f.copies[0].to, 0, 16), f.copies[0].from, f.copies[0].valid);
}

// `shape` is the grid's three sizes, the threads in a block, and its dynamic shared bytes.
void run_grid(const unsigned* shape, void (*thread)(void**), void** parameters) {
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
  thread_body = thread, thread_parameters = parameters;
  std::deque<Waiting> waiting;
  auto run = [&] {
    if (!run_block(shape[4])) waiting.emplace_back(shape[4]);
  };
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) start_block(shape[4]), run();
  for (size_t stuck = 0; !waiting.empty(); waiting.pop_front()) {
    unsigned long before = progress;
    waiting.front().restore(), run();
    stuck = progress == before ? stuck + 1 : 0;
    if (stuck > waiting.size()) fputs("the grid is deadlocked\n", stderr), abort();
  }
}

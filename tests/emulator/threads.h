// CUDA's threads on one CPU thread. Each runs until it must wait, and a warp gets as far ahead of the others as the
// barriers allow, first to last in even clusters and last to first in odd ones. So a missing barrier gives wrong
// numbers.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <deque>
#include <functional>
#include <vector>

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx;
inline unsigned running;  // the thread's place in its cluster, whose programs run together

struct Copy {
  void* to;
  char bytes[16];
};
struct Thread {
  enum { NEW, READY, AT_WARP, AT_BLOCK, AT_BARRIER, DONE } state = NEW;
  jmp_buf place;
  unsigned collectives = 0;
  std::deque<std::vector<Copy>> groups{1};  // of copies under way; the last is still open
  std::vector<std::function<void()>> open_products, products;
};
inline std::vector<Thread> threads;
inline unsigned arrivals;  // at barriers in shared memory
inline jmp_buf scheduler;
inline std::function<void()> body;
inline Thread& self() { return threads[running]; }

inline void wait_as(decltype(Thread::state) state) {
  self().state = state;
  if (!_setjmp(self().place)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume(unsigned index) {
  constexpr size_t STACK = 1 << 16;
  static std::vector<char> stacks(1024 * CLUSTER * STACK);
  const unsigned each = threads.size() / CLUSTER;
  running = index, threadIdx.x = index % each, blockIdx.x = blockIdx.x / CLUSTER * CLUSTER + index / each;
  if (_setjmp(scheduler)) return;
  if (self().state != Thread::NEW) _longjmp(self().place, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {&stacks[index * STACK], 0, STACK};
  makecontext(&context, +[] { body(), wait_as(Thread::DONE); }, 0);
  setcontext(&context);
}

// Returns false if threads that must meet wait in different places, or for a round that nobody will end.
inline bool run_cluster(unsigned count) {
  threads.assign(count, Thread());
  const auto ordered = [](unsigned i, unsigned n) { return blockIdx.x / CLUSTER % 2 ? n - 1 - i : i; };
  const auto agree = [](unsigned first, unsigned n) {
    for (unsigned i = first; i < first + n; ++i)
      if (threads[i].state != threads[first].state) return false;
    return true;
  };
  for (;;) {
    const unsigned before = arrivals;
    for (unsigned w = 0; w < count / 32; ++w) {
      const unsigned first = 32 * ordered(w, count / 32);
      if (threads[first].state == Thread::AT_BLOCK || threads[first].state == Thread::DONE) continue;
      do {
        for (unsigned i = 0; i < 32; ++i) resume(first + ordered(i, 32));
        if (!agree(first, 32)) return false;
      } while (threads[first].state == Thread::AT_WARP);
    }
    if (arrivals != before) continue;
    if (!agree(0, count) || threads[0].state == Thread::AT_BARRIER) return false;
    if (threads[0].state == Thread::DONE) return true;
    for (Thread& thread : threads) thread.state = Thread::READY;
  }
}

// Every lane's x. Two buffers take turns, since a lane may give its next value before another has read this one.
template <class T>
const T* from_all_lanes(const T& x) {
  alignas(64) static char buffers[2][32 * 64];
  static_assert(sizeof(T) <= 64);
  T* all = (T*)buffers[self().collectives++ % 2];
  all[threadIdx.x % 32] = x;
  wait_as(Thread::AT_WARP);
  return all;
}

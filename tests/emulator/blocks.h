// Runs the blocks of a launch one after the other, with a fiber for each thread that has to wait.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <vector>

#include "machine.h"

namespace blocks {

struct Fiber {
  jmp_buf resume;
  unsigned thread;
  ucontext_t start;
  bool started;
  char stack[1 << 16];
};

struct Warp {
  std::vector<Fiber*> waiting;
  void* operands[32];
};

inline Machine machine;
inline const Entry* entry;
inline const void* args;
inline unsigned begun, finished;
inline jmp_buf scheduler;
inline Fiber* running;
inline std::vector<Fiber*> idle, ready, at_barrier, asleep;
inline Warp warps[32];

__attribute__((noinline)) inline void wait_in(std::vector<Fiber*>& list) {
  list.push_back(running);
  if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
  machine.thread.x = running->thread;
}

inline void release(std::vector<Fiber*>& list) {
  ready.insert(ready.end(), list.begin(), list.end());
  list.clear();
}

inline void barrier() {
  if (at_barrier.size() + 1 < entry->threads) wait_in(at_barrier);
  else release(at_barrier);
}

inline void with_warp(void* operands, void (*action)(void* const*)) {
  Warp& warp = warps[machine.thread.x / 32];
  warp.operands[machine.thread.x % 32] = operands;
  if (warp.waiting.size() + 1 < 32) return wait_in(warp.waiting);
  action(warp.operands);
  release(warp.waiting);
}

inline void sleep() { wait_in(asleep); }
inline void wake() { release(asleep); }

// Odd blocks start their threads backwards, so that a missing barrier shows either way round.
inline void work() {
  for (;; wait_in(idle)) {
    for (; begun < entry->threads; ++finished) {
      const unsigned turn = begun++;
      machine.thread.x = running->thread = machine.block.x % 2 ? entry->threads - 1 - turn : turn;
      entry->run(args);
    }
  }
}

__attribute__((noinline)) inline void switch_to(Fiber* fiber) {
  running = fiber;
  if (_setjmp(scheduler)) return;
  if (running->started) _longjmp(running->resume, 1);
  running->started = true;
  getcontext(&running->start);
  running->start.uc_stack = {running->stack, 0, sizeof running->stack};
  makecontext(&running->start, work, 0);
  setcontext(&running->start);
}

// Returns false if some threads wait for others that have left.
inline bool run(const Entry* kernel, const void* kernel_args, unsigned count, char* shared) {
  entry = kernel, args = kernel_args, *kernel->machine = &machine;
  for (unsigned block = 0; block < count; ++block) {
    machine = {{0}, {block}, {count}, shared, barrier, with_warp, sleep, wake};
    for (begun = finished = 0; finished < entry->threads;) {
      if (ready.empty() && begun == entry->threads) return false;
      if (ready.empty() && idle.empty()) idle.push_back(new Fiber());
      std::vector<Fiber*>& list = ready.empty() ? idle : ready;
      Fiber* next = list.back();
      list.pop_back();
      switch_to(next);
    }
  }
  return true;
}

}  // namespace blocks

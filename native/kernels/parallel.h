// Parallel loops, and scratch memory for their threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "kernels.h"

namespace reprise {
namespace {

constexpr ThreadPool SINGLE_THREAD{1, nullptr, nullptr};

// A growable buffer that is reused between calls. Growing discards its contents.
class ScratchBuffer {
 public:
  ~ScratchBuffer() { release(); }

  template <class Element>
  Element* reserve(size_t count) {
    if (count * sizeof(Element) > capacityBytes) {
      release();
      memory = operator new(count * sizeof(Element), CACHE_LINE_ALIGNMENT);
      capacityBytes = count * sizeof(Element);
    }
    return static_cast<Element*>(memory);
  }

 private:
  static constexpr std::align_val_t CACHE_LINE_ALIGNMENT{64};
  void* memory = nullptr;
  size_t capacityBytes = 0;

  void release() {
    operator delete(memory, CACHE_LINE_ALIGNMENT);
    memory = nullptr;
    capacityBytes = 0;
  }
};

// Work stealing: each thread runs a contiguous range of the tasks, so that it prefetches for its own next task, and
// then steals from the other ranges, so that a descheduled thread does not stall the loop.
// `init` runs once on each participating thread, and returns the function that runs a task.
template <class Init>
void parallelForWithInit(const ThreadPool& threadPool, int taskCount, const Init& init) {
  if (threadPool.threadCount == 1 || taskCount <= 1) {
    const auto task = init();
    for (int index = 0; index < taskCount; index++) task(index);
    return;
  }
  struct alignas(64) TaskRange {
    std::atomic<int> next;
    int end;
  };
  ThreadPool activePool = threadPool;
  activePool.threadCount = std::min(threadPool.threadCount, taskCount);
  thread_local ScratchBuffer scratch;
  TaskRange* ranges = scratch.reserve<TaskRange>(activePool.threadCount);
  for (int64_t i = 0; i < activePool.threadCount; i++) {
    new (ranges + i)
        TaskRange{{int(i * taskCount / activePool.threadCount)}, int((i + 1) * taskCount / activePool.threadCount)};
  }
  auto runThread = [&](size_t threadIndex) {
    const auto task = init();
    for (int offset = 0; offset < activePool.threadCount; offset++) {
      TaskRange& range = ranges[(threadIndex + offset) % activePool.threadCount];
      while (range.next.load(std::memory_order_relaxed) < range.end) {
        const int index = range.next.fetch_add(1, std::memory_order_relaxed);
        if (index < range.end) task(index);
      }
    }
  };
  activePool.launch(
      activePool, [](void* body, size_t threadIndex) { (*static_cast<decltype(runThread)*>(body))(threadIndex); },
      &runThread);
}

template <class Task>
void parallelFor(const ThreadPool& threadPool, int taskCount, const Task& task) {
  parallelForWithInit(threadPool, taskCount, [&] { return task; });
}

// For cheap per-row work, where only a group of rows amortizes waking a thread.
template <class Task>
void parallelForRows(const ThreadPool& threadPool, int rowCount, const Task& task) {
  constexpr int ROWS_PER_TASK = 16;
  parallelFor(threadPool, ceilDiv(rowCount, ROWS_PER_TASK), [&](int taskIndex) {
    for (int row = taskIndex * ROWS_PER_TASK; row < std::min(rowCount, (taskIndex + 1) * ROWS_PER_TASK); row++)
      task(row);
  });
}

}  // namespace
}  // namespace reprise

// Prints this machine's peak throughput as JSON: FMA throughput on registers, and memory read bandwidth.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "../../native/binding/affinity.h"
#include "../../native/kernels/vector.h"

using namespace reprise;

constexpr int ACCUMULATOR_COUNT = 6 * TILE_VECTORS, ITERATION_COUNT = 4'000'000;
constexpr size_t READ_BYTES = size_t(512) << 20;
volatile float sink;

template <bool PAIRS>
void runFmaLoop(int) {
  VecF32 sums[ACCUMULATOR_COUNT], factor = splat(sink);
  UNROLL for (int i = 0; i < ACCUMULATOR_COUNT; i++) sums[i] = splat(i);
  for (int round = 0; round < ITERATION_COUNT; round++) {
    UNROLL for (int i = 0; i < ACCUMULATOR_COUNT; i++) {
      if constexpr (PAIRS)
        sums[i] = multiplyAddBf16Pairs(VecU32(factor), VecU32(factor), sums[i]);
      else
        sums[i] = multiplyAdd(factor, factor, sums[i]);
    }
  }
  UNROLL for (int i = 1; i < ACCUMULATOR_COUNT; i++) sums[0] += sums[i];
  sink = sums[0][0] * 0;
}

// Without affinity, the OS may schedule two short-lived threads on one core.
void pinThread(int thread) {
  const std::vector<int> processors = getThreadAffinity();
  if (!processors.empty()) setThreadAffinity(&processors[thread % processors.size()], 1);
}

template <class Body>
double measureMinSeconds(int threadCount, Body body) {
  double minSeconds = 1e9;
  for (int repeat = 0; repeat < 15; repeat++) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int i = 0; i < threadCount; i++) threads.emplace_back([=] { pinThread(i), body(i); });
    for (std::thread& thread : threads) thread.join();
    minSeconds = std::min(minSeconds, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return minSeconds;
}

// One sequential stream may not saturate a core's memory-level parallelism, so several are measured too.
template <int STREAM_COUNT>
double measureReadSeconds(const float* memory, int threadCount) {
  constexpr int LINE_FLOATS = 16;
  const size_t length = READ_BYTES / 4 / threadCount / STREAM_COUNT / LINE_FLOATS * LINE_FLOATS;
  return measureMinSeconds(threadCount, [=](int thread) {
    VecU32 checksum{};
    for (size_t i = 0; i < length; i += LINE_FLOATS) {
      UNROLL for (int stream = 0; stream < STREAM_COUNT; stream++) {
        checksum |= loadAs<VecU32>(memory + (thread * STREAM_COUNT + stream) * length + i);
      }
    }
    sink = checksum[0];
  });
}

int main(int, char** arguments) {
  const int threads = atoi(arguments[1]);
  auto* memory =
      static_cast<float*>(mmap(nullptr, READ_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
#ifdef MADV_HUGEPAGE
  madvise(memory, READ_BYTES, MADV_HUGEPAGE);
#endif
  std::fill_n(memory, READ_BYTES / 4, 0.f);
  const double gigaflop = 2e-9 * threads * ITERATION_COUNT * ACCUMULATOR_COUNT * LANES;
  printf(R"({"f32Gflops": %f, "bf16Gflops": %f, "readGBps": %f})",
         gigaflop / measureMinSeconds(threads, runFmaLoop<false>),
         (HAS_BF16_DOT_PRODUCT ? 2 : 1) * gigaflop / measureMinSeconds(threads, runFmaLoop<HAS_BF16_DOT_PRODUCT>),
         1e-9 * READ_BYTES / std::min(measureReadSeconds<1>(memory, threads), measureReadSeconds<4>(memory, threads)));
}

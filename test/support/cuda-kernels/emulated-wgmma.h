// WGMMA as the PTX manual defines it, for emulated-primitives.h.

inline float decodeE4m3(unsigned char bits) {
  const int exponent = bits >> 3 & 15;
  return (bits & 127) == 127 ? NAN : ldexpf((bits >> 7 ? -1 : 1) * (bits % 8 + (exponent ? 8 : 0)), max(exponent, 1) - 10);
}

inline unsigned packFp8x2(float first, float second) {
  const auto encode = [](float value) -> unsigned {
    const float magnitude = fminf(fabsf(value), 448);
    const int exponent = ilogbf(fmaxf(magnitude, 0x1p-6f));
    return std::signbit(value) << 7 | (8 * (exponent + 6) + int(rintf(ldexpf(magnitude, 3 - exponent))));
  };
  return encode(first) | encode(second) << 8;
}

struct Wgmma {
  float (*accumulators)[4];
  const Half2* a;
  unsigned long long descriptorB;
  int columnCount;
  bool isTransposed, isFp8;
};

// A WGMMA runs when it is waited for, which exposes an operand that is overwritten or a result that is read too early.
void enqueueWgmma(const Wgmma& wgmma);
void commitWgmma();
// Runs the WGMMAs that were committed at least `commitCount` times.
void completeWgmmas(int commitCount);

template <int N, bool IS_TRANSPOSED, bool IS_FP8 = false>
void issueWgmma(float (*accumulators)[4], const Half2 (&a)[4], unsigned long long descriptorB) {
  enqueueWgmma({accumulators, a, descriptorB, N, IS_TRANSPOSED, IS_FP8});
}

// This hangs unless all four warps of the warpgroup take part, as the instructions require.
inline void fenceWgmma() {
  static Barrier barriers[8];
  barriers[threadIdx.x / 128].wait(128);
}

template <int PENDING_COUNT>
void waitForWgmma() { completeWgmmas(PENDING_COUNT + 1); }

template <int COUNT>
void pinAccumulators(float (&)[COUNT][4]) {}

// Copies complete at the arrival, which exposes a stage that is released too early.
struct MemoryBarrier { unsigned short arrivalCount, pendingCount; unsigned parity; };

inline void initializeBarrier(MemoryBarrier& barrier, unsigned short count) { barrier = {count, count, 0}; }

inline void arriveAtBarrier(MemoryBarrier& barrier) {
  if (--barrier.pendingCount == 0) barrier.pendingCount = barrier.arrivalCount, barrier.parity ^= 1;
}

inline void waitForBarrier(MemoryBarrier& barrier, unsigned parity) { waitWhileEqual(barrier.parity, parity); }

inline void arriveAfterAsyncCopies(MemoryBarrier& barrier) { waitForAsyncCopies(), arriveAtBarrier(barrier); }

inline void copyBulkAndArrive(char* destination, const char* source, unsigned byteCount, MemoryBarrier& barrier) {
  if ((size_t(destination) | size_t(source) | byteCount) % 16 != 0) abort();
  memcpy(destination, source, byteCount), arriveAtBarrier(barrier);
}

template <int COUNT>
void setRegisterLimit() {}

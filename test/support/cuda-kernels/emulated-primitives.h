// Replaces the CUDA built-ins and native/cuda/primitives.cuh, so that the kernels run on the CPU. A block's threads are
// fibers that yield at barriers, and blocks run sequentially. emulator-runtime.cc defines what is only declared here.
#include <cmath>
#include <cstdlib>
#include <cstring>

#pragma GCC visibility push(hidden)

#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

template <class Value>
constexpr Value min(Value a, Value b) { return b < a ? b : a; }
template <class Value>
constexpr Value max(Value a, Value b) { return a < b ? b : a; }

typedef unsigned Half2;
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct Index { unsigned x; };
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern char dynamicSharedMemory[];

// Calls `body(params)` on each thread of each block.
void launch(void (*body)(const void*), const void* params, unsigned blockCount, unsigned threadCount);
// Runs the block's other threads until `word` differs from `value`.
void waitWhileEqual(const unsigned& word, unsigned value);

template <class Params>
Params getParamsType(void (*)(Params));

template <auto KERNEL>
void callKernel(const void* params) { KERNEL(*static_cast<const decltype(getParamsType(KERNEL))*>(params)); }

struct Barrier {
  unsigned arrivedCount, generation;

  void wait(unsigned count) {
    if (++arrivedCount == count) arrivedCount = 0, generation++;
    else waitWhileEqual(generation, generation);
  }
};

inline void __syncthreads() {
  static Barrier barrier;
  barrier.wait(blockDim.x);
}

template <int WARP_COUNT, int GROUP_COUNT>
void synchronizeWarps(unsigned groupIndex) {
  static Barrier barriers[GROUP_COUNT];
  barriers[groupIndex].wait(32 * WARP_COUNT);
}

// Returns the values of all 32 lanes. They are double-buffered, since a lane may be one call ahead of another.
template <class Value>
const Value* allGather(Value value) {
  static Barrier barriers[32];
  static Value buffers[32][2][32];
  const int warp = threadIdx.x / 32;
  Value* gathered = buffers[warp][barriers[warp].generation % 2];
  gathered[threadIdx.x % 32] = value;
  barriers[warp].wait(32);
  return gathered;
}

template <class Value>
Value __shfl_sync(unsigned, Value value, int lane) { return allGather(value)[lane]; }
template <class Value>
Value __shfl_xor_sync(unsigned, Value value, int laneMask) { return allGather(value)[threadIdx.x % 32 ^ laneMask]; }
inline unsigned atomicAdd(unsigned* address, unsigned increment) { return (*address += increment) - increment; }
inline void atomicAdd(unsigned long long* address, unsigned long long increment) { *address += increment; }
inline void atomicOr(unsigned* address, unsigned bits) { *address |= bits; }
inline void atomicMax(unsigned long long* address, unsigned long long value) { *address = max(*address, value); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float exp2Approx(float exponent) { return exp2f(exponent); }
void waitForGridDependencies();
void launchDependentsEarly();

inline Half2 packHalf2(float first, float second) {
  const auto toHalfBits = [](float value) -> unsigned {
    const unsigned bits = __float_as_uint(value);
    return BF16 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : __builtin_bit_cast(unsigned short, _Float16(value));
  };
  return toHalfBits(first) | toHalfBits(second) << 16;
}

inline float unpackHalf(Half2 pair, int index) {
  return BF16 ? __uint_as_float(pair >> 16 * index << 16) : float(__builtin_bit_cast(_Float16, (unsigned short)(pair >> 16 * index)));
}

inline Half2 multiplyHalf2(Half2 a, Half2 b) {
  return packHalf2(unpackHalf(a, 0) * unpackHalf(b, 0), unpackHalf(a, 1) * unpackHalf(b, 1));
}

inline Half2 subtractHalf2(Half2 a, Half2 b) {
  return packHalf2(unpackHalf(a, 0) - unpackHalf(b, 0), unpackHalf(a, 1) - unpackHalf(b, 1));
}

inline unsigned maskAndXor(unsigned word, unsigned mask, unsigned bits) { return (word & mask) ^ bits; }
template <class Value>
void pinRegister(Value&) {}

inline unsigned permuteBytes(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    const signed char byte = (selector & 4 ? high : low) >> selector % 4 * 8;
    result |= (selector & 8 ? byte >> 7 & 0xffu : byte & 0xffu) << 8 * i;
  }
  return result;
}

// The first 1024 bytes of shared memory are reserved for system use.
constexpr unsigned SHARED_BASE = 1024;
inline unsigned getSharedAddress(const char* pointer) { return pointer - dynamicSharedMemory + SHARED_BASE; }

// `destination` holds NaN until `waitForAsyncCopies`, which exposes a read that is too early or too late.
void copyAsync(char* destination, const void* source, bool isInBounds);
void commitAsyncCopies();
// Completes the copies that were committed at least `commitCount` times.
void completeAsyncCopies(int commitCount);

inline void waitForAsyncCopies() { completeAsyncCopies(0); }
template <int PENDING_COUNT>
void waitForAsyncCopyGroups() { completeAsyncCopies(PENDING_COUNT + 1); }

inline void fenceWgmmaOperands() {}

template <bool IS_TRANSPOSED>
void loadMatrices(Half2 (&destination)[4], const char* row);
void issueMma(float (&accumulators)[4], const Half2 (&a)[4], Half2 b0, Half2 b1);

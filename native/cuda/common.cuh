#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define NEGATIVE_INFINITY __uint_as_float(0xff800000)

constexpr float LOG2_E = 1.4426950408889634f;

// Eight 16-bit floats: one vectorized 128-bit load or store.
struct alignas(16) Chunk {
  Half2 pairs[4];

  __device__ float operator[](int index) const { return unpackHalf(pairs[index / 2], index % 2); }
};

struct alignas(16) FloatChunk {
  float elements[8];
};

template <class GetElement>
__device__ inline Chunk createChunk(GetElement getElement) {
  Chunk chunk;
  UNROLL
  for (int i = 0; i < 4; i++) chunk.pairs[i] = packHalf2(getElement(2 * i), getElement(2 * i + 1));
  return chunk;
}

// A kernel's only parameter is a struct of its node's input pointers, then its output pointers, then these, then
// any 64-bit integers. See native/binding/cuda-operators.h.
struct KernelScalars {
  // The shape of the first input.
  int rowCount, columnCount;
  int intArgument;
  float floatArgument;
};

__device__ constexpr int ceilDiv(unsigned value, unsigned divisor) { return (value + divisor - 1) / divisor; }

__device__ inline unsigned getGlobalThreadIndex() { return blockIdx.x * blockDim.x + threadIdx.x; }

// `value` is the same in all lanes. The shuffle tells the compiler so, which can then keep it in a uniform register.
__device__ inline int toUniform(int value) { return __shfl_sync(~0u, value, 0); }

__device__ inline int getWarpIndex() { return toUniform(threadIdx.x / 32); }

// In a shared-memory matrix with rows of eight chunks and the 128-byte XOR swizzle, which avoids bank conflicts.
__device__ inline int getSwizzledChunkOffset(int row, int chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

// WGMMA's descriptor of such a matrix. Its address and strides are in units of 16 bytes. A transposed operand's next 64
// columns are `panelBytes` later.
__device__ inline unsigned long long createMatrixDescriptor(const char* matrix, unsigned panelBytes = 1024) {
  constexpr unsigned long long SWIZZLE_128 = 1, EIGHT_ROW_STRIDE = 1024 / 16;
  return SWIZZLE_128 << 62 | EIGHT_ROW_STRIDE << 32 | panelBytes / 16 << 16 | (getSharedAddress(matrix) & 0x3ffff) / 16;
}

// A position in a ring of COUNT buffers, and the parity of the barrier phase that belongs to it.
template <int COUNT>
struct RingCursor {
  unsigned index = 0, parity = 0;

  __device__ void advance() {
    if (++index == COUNT) index = 0, parity ^= 1;
  }
};

#if USE_WGMMA
// Hands COUNT buffers from producers to consumers, and back.
template <int COUNT>
struct RingBarriers {
  MemoryBarrier full[COUNT], empty[COUNT];

  __device__ void initialize(unsigned index, unsigned producerCount, unsigned consumerCount) {
    if (index < COUNT) initializeBarrier(full[index], producerCount), initializeBarrier(empty[index], consumerCount);
  }

  __device__ void waitUntilEmpty(RingCursor<COUNT> cursor) { waitForBarrier(empty[cursor.index], cursor.parity ^ 1); }
  __device__ void waitUntilFull(RingCursor<COUNT> cursor) { waitForBarrier(full[cursor.index], cursor.parity); }
};
#endif

__device__ inline float multiplyBySigmoid(float value, float sigmoidInput) {
  return __fdividef(value, 1 + exp2Approx(-LOG2_E * sigmoidInput));
}

// Butterfly reduction over each group of LANE_COUNT lanes. The whole warp must call it.
template <int LANE_COUNT, class Value, class Combine>
__device__ inline Value warpReduce(Value value, Combine combine) {
  UNROLL
  for (int laneMask = LANE_COUNT / 2; laneMask > 0; laneMask /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, laneMask));
  }
  return value;
}

template <int LANE_COUNT>
__device__ inline float warpReduceSum(float value) {
  return warpReduce<LANE_COUNT>(value, [](float a, float b) { return a + b; });
}

// The sum over this lane and the lower lanes. The whole warp must call it.
template <class Value>
__device__ inline Value warpInclusiveSum(Value value) {
  const unsigned lane = threadIdx.x % 32;
  UNROLL
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const Value lower = __shfl_sync(~0u, value, (lane - distance) % 32);
    if (lane >= distance) value += lower;
  }
  return value;
}

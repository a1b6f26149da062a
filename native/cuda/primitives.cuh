// Inline PTX for the kernels, since NVRTC has no CUDA headers.
// The upper-case constants that no file here defines come from the modules in src/runner/gpu/cuda.

#if BF16
#define HALF_TYPE "bf16"
#else
#define HALF_TYPE "f16"
#endif

// Two 16-bit floats, the first in the low bits.
typedef unsigned Half2;

extern __shared__ __align__(1024) char dynamicSharedMemory[];

__device__ inline Half2 packHalf2(float first, float second) {
  Half2 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
#else
  asm("{.reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(pair)
      : "f"(first), "f"(second));
#endif
  return pair;
}

__device__ inline float unpackHalf(Half2 pair, int index) {
  if (BF16) return __uint_as_float(index ? pair & 0xffff0000 : pair << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(pair >> 16 * index)));
  return value;
}

// Subnormals are kept. Ampere has no bf16 multiplication, so this adds -0.
__device__ inline Half2 multiplyHalf2(Half2 a, Half2 b) {
  asm("fma.rn." HALF_TYPE "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
  return a;
}

__device__ inline Half2 subtractHalf2(Half2 a, Half2 b) {
  asm("fma.rn." HALF_TYPE "x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(BF16 ? 0xbf80bf80 : 0xbc00bc00));
  return a;
}

// (word & mask) ^ bits. The compiler would spend an instruction on each constant.
__device__ inline unsigned maskAndXor(unsigned word, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// Nibble `i` of `selector` selects byte `i` from the eight of `low` and `high`. Its top bit replicates that byte's sign.
__device__ inline unsigned permuteBytes(unsigned low, unsigned high, unsigned selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

__device__ inline float exp2Approx(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Programmatic dependent launch (Hopper and later): a kernel can start before its predecessor finishes, so it must call
// this before it accesses global memory.
__device__ inline void waitForGridDependencies() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start before this one's predecessor finishes. Before its own wait, the next kernel may then
// read only what no kernel of the step writes, as a GEMM does with its weights.
__device__ inline void launchDependentsEarly() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A barrier for the WARP_COUNT warps that call it with one `groupIndex`, which is less than GROUP_COUNT.
template <int WARP_COUNT, int GROUP_COUNT>
__device__ inline void synchronizeWarps(unsigned groupIndex) {
  if constexpr (WARP_COUNT == 1) {
    __syncwarp();
  } else if constexpr (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + groupIndex), "n"(32 * WARP_COUNT) : "memory");
  } else if constexpr (GROUP_COUNT > 0) {
    // An index in a register reserves all of a block's 16 barriers, and these GPUs have few more in a multiprocessor.
    asm volatile("{.reg .pred isGroup; setp.eq.u32 isGroup, %0, %1; @isGroup bar.sync %2, %3;}" ::"r"(groupIndex),
                 "n"(GROUP_COUNT - 1), "n"(GROUP_COUNT), "n"(32 * WARP_COUNT)
                 : "memory");
    synchronizeWarps<WARP_COUNT, GROUP_COUNT - 1>(groupIndex);
  }
}

__device__ inline unsigned getSharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Starts an asynchronous 16-byte copy to shared memory. It zero-fills instead unless `isInBounds`.
__device__ inline void copyAsync(char* destination, const void* source, bool isInBounds) {
#if __CUDA_ARCH__ < 800
  // Turing has only synchronous copies.
  *(uint4*)destination = isInBounds ? *(const uint4*)source : uint4{};
#else
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(getSharedAddress(destination)), "l"(source),
               "r"(isInBounds ? 16 : 0));
#endif
}

// Makes this thread's writes to shared memory visible to WGMMA.
__device__ inline void fenceWgmmaOperands() {
#if USE_WGMMA
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Waits for this thread's copies.
__device__ inline void waitForAsyncCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  fenceWgmmaOperands();
}

// Ends a group of this thread's copies, which may be empty.
__device__ inline void commitAsyncCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the last PENDING_COUNT groups.
template <int PENDING_COUNT>
__device__ inline void waitForAsyncCopyGroups() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING_COUNT) : "memory");
#endif
}

// The warp loads four 8x8 matrices. Each lane gives the address of one row.
template <bool IS_TRANSPOSED>
__device__ inline void loadMatrices(Half2 (&destination)[4], const char* row) {
#define LOAD_MATRICES(modifier)                                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"           \
               : "=r"(destination[0]), "=r"(destination[1]), "=r"(destination[2]), "=r"(destination[3]) \
               : "r"(getSharedAddress(row)))
  if (IS_TRANSPOSED)
    LOAD_MATRICES(".trans");
  else
    LOAD_MATRICES("");
}

#define ACCUMULATORS_4(base) "+f"((base)[0]), "+f"((base)[1]), "+f"((base)[2]), "+f"((base)[3])

// accumulators += A[16, 16] * B[16, 8], across the warp.
__device__ inline void issueMma(float (&accumulators)[4], const Half2 (&a)[4], Half2 b0, Half2 b1) {
#if __CUDA_ARCH__ < 800
#pragma unroll
  for (int half = 0; half < 2; half++) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : ACCUMULATORS_4(accumulators)
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#else
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : ACCUMULATORS_4(accumulators)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

// Keeps the compiler from moving the computation of `value` past this point: into a loop, or across a WGMMA fence.
__device__ inline void pinRegister(float& value) { asm volatile("" : "+f"(value)); }
__device__ inline void pinRegister(unsigned& value) { asm volatile("" : "+r"(value)); }

#if USE_WGMMA
#define ACCUMULATORS_8(base) ACCUMULATORS_4((base)[0]), ACCUMULATORS_4((base)[1])
#define ACCUMULATORS_16(base) ACCUMULATORS_8(base), ACCUMULATORS_8(base + 2)
#define ACCUMULATORS_32(base) ACCUMULATORS_16(base), ACCUMULATORS_16(base + 4)
#define ACCUMULATORS_48(base) ACCUMULATORS_32(base), ACCUMULATORS_16(base + 8)
#define ACCUMULATORS_64(base) ACCUMULATORS_48(base), ACCUMULATORS_16(base + 12)
#define OPERANDS_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define OPERANDS_16 OPERANDS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OPERANDS_32 OPERANDS_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPERANDS_48 OPERANDS_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define OPERANDS_64 OPERANDS_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Two E4M3 values, the first in the low bits. It rounds to nearest, and saturates.
__device__ inline unsigned packFp8x2(float first, float second) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
}

// Starts accumulators += A[64, 16] * B[16, N], across the warpgroup. A is in registers, and B in shared memory. With
// IS_FP8 both are E4M3, and the depth is 32.
template <int N, bool IS_TRANSPOSED, bool IS_FP8 = false>
__device__ inline void issueWgmma(float (*accumulators)[4], const Half2 (&a)[4], unsigned long long descriptorB) {
  static_assert(N == 16 || N == 32 || N == 64 || N == 128);
#define WGMMA_OF_TYPE(n, count, depthAndTypes, inputs)                                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n depthAndTypes " {" OPERANDS_##count "}, " inputs \
               : ACCUMULATORS_##count(accumulators)                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptorB), "n"(int(IS_TRANSPOSED)))
#define WGMMA(n, count, inputs, transposition)                                                        \
  if constexpr (N == n && IS_FP8) WGMMA_OF_TYPE(n, count, "k32.f32.e4m3.e4m3", inputs ", 1, 1, 1;"); \
  if constexpr (N == n && !IS_FP8)                                                                    \
  WGMMA_OF_TYPE(n, count, "k16.f32." HALF_TYPE "." HALF_TYPE, inputs ", 1, 1, 1, " transposition ";")
  WGMMA(16, 8, "{%8, %9, %10, %11}, %12", "%13");
  WGMMA(32, 16, "{%16, %17, %18, %19}, %20", "%21");
  WGMMA(64, 32, "{%32, %33, %34, %35}, %36", "%37");
  WGMMA(128, 64, "{%64, %65, %66, %67}, %68", "%69");
}

// Orders earlier accesses to a WGMMA's registers before the WGMMA.
__device__ inline void fenceWgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commitWgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last PENDING_COUNT groups.
template <int PENDING_COUNT>
__device__ inline void waitForWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING_COUNT) : "memory");
}

// An mbarrier in shared memory. A phase ends after the count of arrivals that it is initialized with.
typedef unsigned long long MemoryBarrier;

__device__ inline void initializeBarrier(MemoryBarrier& barrier, unsigned count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(getSharedAddress(&barrier)), "r"(count) : "memory");
}

__device__ inline void arriveAtBarrier(MemoryBarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(getSharedAddress(&barrier)) : "memory");
}

// Waits until the last phase with `parity` has ended. A new barrier behaves as if one with parity 1 had.
__device__ inline void waitForBarrier(MemoryBarrier& barrier, unsigned parity) {
  asm volatile(
      "{.reg .pred ended; RETRY: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra RETRY;}" ::"r"(
          getSharedAddress(&barrier)),
      "r"(parity)
      : "memory");
}

// Arrives once this thread's earlier calls of `copyAsync` are complete.
__device__ inline void arriveAfterAsyncCopies(MemoryBarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(getSharedAddress(&barrier)) : "memory");
}

// Starts a copy to shared memory, and arrives. The phase does not end before the copy does.
__device__ inline void copyBulkAndArrive(char* destination, const char* source, unsigned byteCount,
                                         MemoryBarrier& barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          getSharedAddress(destination)),
      "l"(source), "r"(byteCount), "r"(getSharedAddress(&barrier))
      : "memory");
}

// Sets the registers of each thread in the warpgroup, in a block of three warpgroups, which start with 168.
template <int COUNT>
__device__ inline void setRegisterLimit() {
  if constexpr (COUNT < 168)
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
  else
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Keeps the compiler from moving accesses to `accumulators` across a WGMMA's fence or wait.
template <int COUNT>
__device__ inline void pinAccumulators(float (&accumulators)[COUNT][4]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : ACCUMULATORS_4(accumulators[i]));
}
#endif

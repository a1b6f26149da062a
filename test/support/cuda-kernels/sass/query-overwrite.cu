// Attention at head size 64, reduced to what makes NVRTC 13.0.88 miscompile it: the compiler treats `queries` as dead
// after the first GEMM of an iteration, and gives their registers to `probabilities`. It is compiled, never run.

#define UNROLL _Pragma("unroll")
#define ACCUMULATORS_4(i) "+f"(accumulators[i]), "+f"(accumulators[i + 1]), "+f"(accumulators[i + 2]), "+f"(accumulators[i + 3])
#define ACCUMULATORS_16(i) ACCUMULATORS_4(i), ACCUMULATORS_4(i + 4), ACCUMULATORS_4(i + 8), ACCUMULATORS_4(i + 12)

template <int TRANSPOSED>
__device__ inline void runGemm(float (&accumulators)[32], const unsigned (&a)[16], unsigned long long descriptor) {
  asm volatile("" : ACCUMULATORS_16(0), ACCUMULATORS_16(16));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int k = 0; k < 16; k += 4) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, "
                 "%11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, "
                 "%31}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
                 : ACCUMULATORS_16(0), ACCUMULATORS_16(16)
                 : "r"(a[k]), "r"(a[k + 1]), "r"(a[k + 2]), "r"(a[k + 3]), "l"(descriptor + k), "n"(TRANSPOSED));
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  asm volatile("" : ACCUMULATORS_16(0), ACCUMULATORS_16(16));
}

extern "C" __global__ void attend(const unsigned* input, float* output, unsigned long long descriptor, int tileCount) {
  unsigned queries[16];
  UNROLL for (int i = 0; i < 16; i++) queries[i] = input[128 * i + threadIdx.x];
  float accumulators[32] = {};
  _Pragma("unroll 1") for (int tile = 0; tile < tileCount; tile++) {
    float scores[32] = {};
    runGemm<0>(scores, queries, descriptor);
    // The causal mask. Without a branch between the two GEMMs, the code is compiled correctly.
    if (tile == threadIdx.x) {
      UNROLL for (int i = 0; i < 32; i++) if (i + threadIdx.x > tileCount) scores[i] = -1e30f;
    }
    unsigned probabilities[16];
    UNROLL for (int i = 0; i < 16; i++) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(probabilities[i]) : "f"(scores[2 * i + 1]), "f"(scores[2 * i]));
    }
    runGemm<1>(accumulators, probabilities, descriptor);
  }
  UNROLL for (int i = 0; i < 32; i++) output[128 * i + threadIdx.x] = accumulators[i];
}

// Each function in MEASUREMENTS records `kernel` timings, which the report puts beside their rooflines.
import { measureKvDtypes } from './attention.ts';
import { measureExpertKernels } from './expert-kernels.ts';
import { measureGemmKernels } from './gemm-kernels.ts';
import type { KernelBench } from './kernel-bench.ts';
import { measureSamplingKernels } from './sampling-kernels.ts';
import { measureSparseAttention } from './sparse-attention.ts';
import { measureStreamKernels } from './stream-kernels.ts';

/** Far larger than any L2 cache. */
const [COPY_BYTES, SMOKE_TEST_COPY_BYTES] = [2 ** 30, 2 ** 20];

function measureCopyBandwidth(bench: KernelBench): void {
  const byteCount = bench.job.isSmokeTest ? SMOKE_TEST_COPY_BYTES : COPY_BYTES;
  const [source, destination] = [bench.allocate(byteCount), bench.allocate(byteCount)];
  const microseconds = bench.timeCalls((callCount) => {
    for (let call = 0; call < callCount; call++) bench.stream.copy(destination, source);
  });
  bench.job.record({ copyBytesPerSecond: (2 * byteCount * 1e6) / microseconds });
}

const MEASUREMENTS = [
  measureCopyBandwidth,
  measureGemmKernels,
  measureExpertKernels,
  measureKvDtypes,
  measureSamplingKernels,
  measureSparseAttention,
  measureStreamKernels,
];

export async function measureRooflines(bench: KernelBench): Promise<void> {
  for (const measure of MEASUREMENTS) {
    await bench.job.captureErrors(measure.name, () => measure(bench));
    bench.freeBuffers();
  }
}

// Times a step's sampling on the device: its upload, its kernels and its download.
import { GREEDY_SAMPLING } from '../../src/common/sampling-options.ts';
import { toFloat32 } from '../../src/model/weights/float-types.ts';
import { createRandomValues } from '../../src/model/weights/random-values.ts';
import { type CudaStream, requireAddon } from '../../src/native/addon.ts';
import { createSamplingSpec, SamplingModule } from '../../src/runner/gpu/cuda/sampling-module.ts';
import { CudaSampler } from '../../src/runner/gpu/sampling/cuda-sampler.ts';
import type { SamplingParams, SamplingRequest } from '../../src/runner/runner.ts';
import type { KernelBench } from './kernel-bench.ts';

/** Qwen3's vocabulary. */
const SIZES = { vocabularySize: 151_936, rowCounts: [1, 64, 256], promptLength: 16_384 };
const SMOKE_TEST_SIZES = { vocabularySize: 600, rowCounts: [2], promptLength: 20 };
/** The deviations of the logits. With the first a few tokens have most of the weight. Random weights give the second. */
const [PEAKED_DEVIATION, FLAT_DEVIATION] = [6, 1];

interface SamplingMode {
  readonly params: Partial<SamplingParams>;
  readonly deviation?: number;
  readonly hasMasks?: boolean;
  readonly topLogprobs?: number;
}

const MODES: Readonly<Record<string, SamplingMode>> = {
  greedy: { params: { temperature: 0 } },
  'top-k and top-p': { params: { topK: 20, topP: 0.95 } },
  'top-p of a flat distribution': { params: { topP: 0.95 }, deviation: FLAT_DEVIATION },
  penalties: { params: { repetitionPenalty: 1.1, frequencyPenalty: 0.5 } },
  masks: { params: {}, hasMasks: true },
  '20 logprobs': { params: { temperature: 0 }, topLogprobs: 20 },
};

/** A sum of four uniform values is nearly normal. */
function createLogitsRow(vocabularySize: number, deviation: number): Float32Array {
  const distribution = { mean: 0, deviation: deviation / 2 };
  const tensor = { name: 'logits', type: 'bf16', shape: [4 * vocabularySize] } as const;
  const terms = toFloat32('bf16', createRandomValues(tensor, distribution, 0));
  return Float32Array.from({ length: vocabularySize }, (_, id) =>
    terms.subarray(4 * id, 4 * id + 4).reduce((a, b) => a + b),
  );
}

function createRequests(mode: SamplingMode, rowCount: number, tokens: Int32Array, vocabularySize: number) {
  const defaults = { ...GREEDY_SAMPLING, temperature: 1, choice: 0, minTokens: 0, stopTokenIds: [] };
  return Array.from(
    { length: rowCount },
    (_, row): SamplingRequest => ({
      firstRow: row,
      rowCount: 1,
      tokens,
      position: tokens.length,
      params: { ...defaults, promptLength: tokens.length, seed: row, ...mode.params },
      masks: mode.hasMasks ? [new Uint32Array(Math.ceil(vocabularySize / 32)).fill(~1)] : undefined,
      topLogprobs: mode.topLogprobs,
    }),
  );
}

export function measureSamplingKernels(bench: KernelBench): void {
  const { vocabularySize, rowCounts, promptLength } = bench.job.isSmokeTest ? SMOKE_TEST_SIZES : SIZES;
  const { stream } = bench;
  // The stream's operations are replayed, so that the timings exclude the host's work to encode a step.
  let operations: (() => void)[] = [];
  const recordOperation = (operation: () => void) => {
    operations.push(operation);
    operation();
  };
  const recordingStream = {
    getMemoryInfo: () => stream.getMemoryInfo(),
    allocate: (bytes) => bench.allocate(bytes),
    synchronize: () => stream.synchronize(),
    copy: (...args) => recordOperation(() => stream.copy(...args)),
    launch: (...args) => recordOperation(() => stream.launch(...args)),
  } as CudaStream;
  const allocateStaging = (bytes: number) => {
    const memory = requireAddon().allocate(bytes);
    stream.pinHostMemory(new Uint8Array(memory));
    return memory;
  };
  const kernels = bench.loadKernels(new SamplingModule(createSamplingSpec(bench.target.gpu)));
  const limits = { vocabularySize, maxLogitsRows: rowCounts.at(-1)! };
  const rowBytes = 4 * vocabularySize;
  const tokens = Int32Array.from({ length: promptLength }, (_, index) => index ** 2 % Math.ceil(vocabularySize / 10));
  for (const [name, mode] of Object.entries(MODES)) {
    const row = createLogitsRow(vocabularySize, mode.deviation ?? PEAKED_DEVIATION);
    const logits = bench.upload(row, limits.maxLogitsRows * rowBytes);
    const sampler = new CudaSampler({ stream: recordingStream, allocateStaging }, kernels, logits, limits);
    for (const rowCount of rowCounts) {
      const requests = createRequests(mode, rowCount, tokens, vocabularySize);
      // The first step uploads the prompts' tokens.
      for (let step = 0; step < 2; step++) {
        operations = [];
        sampler.sample(requests);
        stream.synchronize();
      }
      const microseconds = bench.timeCalls((callCount) => {
        for (let call = 0; call < callCount; call++) for (const operation of operations) operation();
      });
      bench.job.record({
        kernel: { name: `Sampling, ${name}, ${rowCount} rows`, microseconds, bytes: rowCount * rowBytes },
      });
    }
    bench.freeBuffers();
  }
}

// Times whole steps with each weight format. The weights are generated in memory, because writing checkpoints of these
// sizes would take longer than the whole validation.
import { ConfigReader } from '../../src/model/config-reader.ts';
import type { ModelSpec } from '../../src/model/model-spec.ts';
import { CONFIG_FILE, createModelSpec } from '../../src/model/read-model-spec.ts';
import { isQuantized, type QuantizedRows } from '../../src/model/weights/quantized-weight.ts';
import { createRandomValues } from '../../src/model/weights/random-values.ts';
import type { StoredTensor } from '../../src/model/weights/stored-tensor.ts';
import { getTensorBytes } from '../../src/model/weights/tensor-bytes.ts';
import { listGemmWeights } from '../../src/runner/gpu/cuda/weight-kernel-features.ts';
import { loadCudaRunner } from '../../src/runner/gpu/load-gpu-runner.ts';
import { quantizeModelSpec } from '../../src/runner/quantize-model.ts';
import type { Quantization } from '../../src/runner/runner-options.ts';
import type { StageJob } from './job.ts';
import { getCudaSetup } from './kernel-bench.ts';
import { checkKernelSet, FUSED } from './kernel-sets.ts';
import type { ModelShape } from './sizes.ts';
import { createStepCases, FORMAT_STEP_NAMES, timeStep } from './steps.ts';

/** A prime, so that the rows of a matrix differ. */
const RANDOM_BLOCK_VALUES = 1_000_003;

/** Matrices repeat one random block, and vectors are near 1. */
function createRandomSpec({ config }: ModelShape): ModelSpec {
  const createBlock = (mean: number) =>
    createRandomValues({ name: '', type: 'bf16', shape: [RANDOM_BLOCK_VALUES] }, { mean, deviation: 0.02 }, 0);
  const [matrixBlock, vectorBlock] = [createBlock(0), createBlock(1)];
  return createModelSpec(
    new ConfigReader(config, CONFIG_FILE),
    (names, shape): StoredTensor => ({
      name: names[0]!,
      type: 'bf16',
      shape,
      read: (firstByte = 0, byteCount = getTensorBytes('bf16', shape) - firstByte) =>
        Buffer.allocUnsafeSlow(byteCount).fill(shape.length > 1 ? matrixBlock : vectorBlock),
    }),
  );
}

/** Quantizes each size of read once, since the values do not affect the speed. */
function quantizeRandomSpec(spec: ModelSpec, quantization: Quantization): ModelSpec {
  const quantized = quantizeModelSpec(spec, quantization);
  const reads = new Map<string, QuantizedRows>();
  for (const weight of listGemmWeights(quantized).filter(isQuantized)) {
    const { readRows, encoding, shape } = weight;
    weight.readRows = (startRow, rowCount) =>
      reads.getOrInsertComputed(`${encoding.valueType} ${shape[1]} ${rowCount}`, () => readRows(startRow, rowCount));
  }
  return quantized;
}

function measureFormat(job: StageJob, shape: ModelShape, quantization?: Quantization): void {
  const spec = createRandomSpec(shape);
  const { runner, description } = loadCudaRunner(
    quantization ? quantizeRandomSpec(spec, quantization) : spec,
    { directory: '', kvTokens: job.sizes.kvTokens },
    getCudaSetup(),
  );
  try {
    checkKernelSet(job, description, FUSED, shape.name);
    const cases = createStepCases(job.sizes);
    const stepMs = FORMAT_STEP_NAMES.map((name) => timeStep(runner, cases[name]!));
    job.record({ format: { shape: shape.name, name: quantization ?? description.dtype, stepMs } });
  } finally {
    runner.close();
  }
}

async function measureFormats(job: StageJob, shape: ModelShape, quantizations: readonly (Quantization | undefined)[]) {
  if (job.device !== 'cuda') return job.record({ skipped: 'Requires --device cuda.' });
  // The LM head is int8 under any quantization, so a smoke test compiles only one GEMM module.
  for (const quantization of job.isSmokeTest ? (['int8'] as const) : quantizations) {
    await job.captureErrors(quantization ?? 'unquantized', () => measureFormat(job, shape, quantization));
  }
}

export const measureDenseFormats = (job: StageJob) => measureFormats(job, job.sizes.large, [undefined, 'fp8', 'int4']);

/** In 4 bits the model fits a GPU of 24 GiB. */
export const measureMoeModel = (job: StageJob) => measureFormats(job, job.sizes.moe, ['int4']);

import {
  DEFAULT_GPU_MEMORY_FRACTION,
  DEVICES,
  DTYPES,
  KERNEL_SETS,
  KV_DTYPES,
  QUANTIZATIONS,
} from '../../runner/runner-options.ts';
import type { RunnerSettings } from './server-options.ts';
import type { ConfigSchema } from './setting.ts';
import {
  booleanSwitch,
  byteSize,
  existingFile,
  fraction,
  integerInRange,
  jsonObject,
  oneOf,
  tokenCount,
} from './value-types.ts';

/** These reach the runner unchanged, so a new one needs only a field in `RunnerOptions` and an entry here. */
export const RUNNER_SCHEMA: ConfigSchema<RunnerSettings> = {
  device: {
    flag: '--device <name>',
    description: `device that runs the model: ${DEVICES.join(', ')}`,
    type: oneOf(DEVICES),
    defaultText: 'auto',
  },
  dtype: {
    flag: '--dtype <name>',
    description: `data type of the weights and the KV cache: ${DTYPES.join(', ')}`,
    type: oneOf(DTYPES, { bfloat16: 'bf16', float16: 'f16', half: 'f16', float32: 'f32', float: 'f32' }),
    defaultText: 'auto',
  },
  quantize: {
    flag: '--quantize <name>',
    description: `quantize the linear layers at load: ${QUANTIZATIONS.join(', ')}`,
    type: oneOf(QUANTIZATIONS),
    docsLink: 'quantization.md',
  },
  kvDtype: {
    flag: '--kv-dtype <name>',
    description: `the KV cache's data type: ${KV_DTYPES.join(', ')} (CPU only)`,
    type: oneOf(KV_DTYPES),
    defaultText: 'auto',
  },
  kernels: {
    flag: '--kernels <name>',
    description: `CPU kernel set: ${KERNEL_SETS.join(', ')}`,
    type: oneOf(KERNEL_SETS),
    defaultText: 'auto',
  },
  threads: {
    flag: '--threads <count>',
    description: 'CPU threads for the model',
    type: integerInRange(1, 1024),
    defaultText: 'the available cores',
  },
  maxModelLength: {
    flag: '--max-model-len <count>',
    description: "context length in tokens, such as 32K; auto is the model's, or as much as the KV cache holds",
    type: tokenCount(2, ['auto', '-1']),
    defaultText: 'auto',
    docsLink: '#context-length',
  },
  configOverrides: {
    flag: '--hf-overrides <json>',
    description: 'values to merge into config.json, such as YaRN parameters',
    type: jsonObject,
    docsLink: '#context-length',
  },
  kvMemoryBytes: {
    flag: '--kv-memory <size>',
    description: 'size of the KV cache, such as 512MiB or 4GiB',
    type: byteSize,
    defaultText: 'set by free memory',
  },
  kvTokens: {
    flag: '--kv-tokens <count>',
    description: 'size of the KV cache in tokens, instead of --kv-memory',
    type: tokenCount(1),
  },
  gpuMemoryFraction: {
    flag: '--gpu-memory-fraction <fraction>',
    description: "fraction of an NVIDIA GPU's memory in use once the KV cache is allocated",
    type: fraction,
    defaultText: DEFAULT_GPU_MEMORY_FRACTION,
    docsLink: 'gpu.md',
  },
  cudaGraphs: {
    flag: '--no-cuda-graphs',
    description: 'launch kernels one by one instead of replaying CUDA graphs',
    type: booleanSwitch,
  },
  fusedKernels: {
    flag: '--no-fused-kernels',
    description: "on CUDA, use ONNX Runtime's attention kernels",
    type: booleanSwitch,
    docsLink: 'gpu.md',
    enableDescription: "on CUDA, use Reprise's own kernels, as by default; with KV events, also use 64-token pages",
  },
  batchInvariance: {
    flag: '--no-batch-invariance',
    description: "on CUDA, use the fastest kernels, although a prompt's logits then depend on the batch and the cache",
    type: booleanSwitch,
    docsLink: 'gpu.md',
  },
  fp8Activations: {
    flag: '--fp8-activations',
    description: 'on a Hopper GPU, quantize the inputs of FP8 weights to FP8 too, for faster prefill',
    type: booleanSwitch,
    docsLink: 'gpu.md',
  },
  ortLibrary: {
    flag: '--ort-library <file>',
    description: 'core library of another ONNX Runtime build, with its provider libraries beside it',
    type: existingFile,
  },
};

import type { JsonObject } from '../common/json/json-file.ts';
import type { Runner } from './runner.ts';

export const DEVICES = ['auto', 'cpu', 'cuda', 'webgpu'] as const;
export const DTYPES = ['auto', 'bf16', 'f16', 'f32'] as const;
export const KERNEL_SETS = ['auto', 'avx512-bf16', 'avx512', 'avx2', 'portable'] as const;
export const QUANTIZATIONS = ['fp8', 'int8', 'int4'] as const;
export const KV_DTYPES = ['auto', 'fp8', 'int8'] as const;
export const DEFAULT_GPU_MEMORY_FRACTION = 0.9;

export type Quantization = (typeof QUANTIZATIONS)[number];

/** The byte counts are those of the weights in memory. */
export interface LoadProgress {
  readonly doneBytes: number;
  readonly totalBytes: number;
}

/** Passed to the engine's worker thread as plain data. `loadRunner` adds `onLoadProgress` there. */
export interface RunnerOptions {
  /** The checkpoint directory. */
  readonly directory: string;
  /** The Hub commit that `--revision` selected, unless it is `main`. It is part of the fingerprint. */
  readonly commit?: string;
  /** Merged into config.json. */
  readonly configOverrides?: JsonObject;
  readonly device?: (typeof DEVICES)[number];
  readonly dtype?: (typeof DTYPES)[number];
  /** Quantizes the weights of linear layers at load. */
  readonly quantize?: Quantization;
  readonly kvDtype?: (typeof KV_DTYPES)[number];
  /** The CPU kernel set. */
  readonly kernels?: (typeof KERNEL_SETS)[number];
  readonly threads?: number;
  /** The context length, instead of the model's default. */
  readonly maxModelLength?: number;
  /** The KV pool's size, in bytes or in tokens. With neither, it is derived from the free memory. */
  readonly kvMemoryBytes?: number;
  readonly kvTokens?: number;
  /** Host memory to reserve for other components, such as the embedding model. */
  readonly reservedHostBytes?: number;
  /** Whether a disk or remote tier is enabled, in which case host memory is reserved for the transfer worker. */
  readonly hasTransferWorker?: boolean;
  /** The host tier's requested size, or 0 for none. On the CPU, it reduces the KV pool's default size. */
  readonly hostCacheBytes?: number;
  /** The fraction of an NVIDIA GPU's total memory that may be in use once the KV pool is allocated. */
  readonly gpuMemoryFraction?: number;
  /** The token limit of one step. A GPU reserves activation memory for it. */
  readonly maxBatchTokens?: number;
  /** Whether to load the checkpoint's MTP head. On by default. */
  readonly speculation?: boolean;
  /** Whether decode steps replay CUDA graphs. On by default. */
  readonly cudaGraphs?: boolean;
  /** Whether CUDA uses the kernels in native/cuda if they support the model and the GPU. On by default. */
  readonly fusedKernels?: boolean;
  /** Whether a token's logits on CUDA are bitwise independent of the rest of its batch. On by default. */
  readonly batchInvariance?: boolean;
  /** Whether a Hopper GPU quantizes each row of a linear layer's input to FP8 if the weights are FP8. */
  readonly fp8Activations?: boolean;
  /** The core library of another ONNX Runtime build, with its provider libraries beside it. */
  readonly ortLibrary?: string;
  /** Whether to hash the weights as they load. Persistent tiers need the fingerprint. */
  readonly computesFingerprint?: boolean;
  /** If true, the page size must be predictable, because a router that reads the KV events is configured with it. */
  readonly publishesKvEvents?: boolean;
  readonly onLoadProgress?: (progress: LoadProgress) => void;
}

/** The resolved configuration, for the start-up summary. */
export interface RunnerDescription {
  readonly device: string;
  readonly dtype: string;
  readonly kernels: string;
  readonly threads: number;
  readonly kvBytes: number;
  /** Messages for the operator, such as why `auto` selected this device. */
  readonly notes: readonly string[];
}

export interface HostCacheBudget {
  /** The host tier's size within the memory limit, undefined if it is off. */
  readonly capacityBytes: number | undefined;
  /** For a default size: how much more memory the tier may take now. Negative if it must release some. */
  readonly getSpareBytes?: () => number;
}

export interface LoadedRunner {
  readonly runner: Runner;
  readonly description: RunnerDescription;
  /** If absent, the requested size applies. */
  readonly hostCache?: HostCacheBudget;
  /** Present if `computesFingerprint` is set. */
  readonly fingerprint?: string;
}

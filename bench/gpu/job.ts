// The types that the GPU validation driver and its stage workers exchange.
import type { Row } from '../../src/tools/bench/results.ts';
import type { Sizes } from './sizes.ts';

export type ModelSize = 'small' | 'large';

export interface CheckpointLocation {
  readonly name: string;
  readonly directory: string;
}

/** The settings of one validation run. Plain data, because it is passed to workers as JSON. */
export interface ValidationSettings extends Readonly<Record<ModelSize, CheckpointLocation>> {
  readonly device: 'cuda' | 'cpu';
  readonly isSmokeTest: boolean;
  /** The real checkpoint given by `--model`. */
  readonly modelDirectory?: string;
  /** The name of the kernel set that the speed stages use. */
  readonly timedKernels: string;
  /** Whether the timed servers promise responses that do not depend on the batch or the cache. */
  readonly isBatchInvariant: boolean;
  /** Whether `large` is the checkpoint given by `--timed-model`, instead of a random one. */
  readonly hasTimedModel: boolean;
  readonly peerUrl?: string;
  readonly peerCommand?: string;
  /** The value of `--workloads`. */
  readonly workloads?: readonly string[];
  readonly repeats: number;
  /** Seeds the prompts, which are the same for every server. */
  readonly runId: string;
  /** The result of `describeGpu`. */
  readonly gpu?: string;
  readonly scratchDirectory: string;
  readonly sizes: Sizes;
}

/** The command-line argument of a stage worker. */
export interface WorkerConfig extends ValidationSettings {
  readonly stage: string;
  readonly worker: { readonly index: number; readonly count: number };
  readonly recordsPath: string;
}

export interface StageJob extends WorkerConfig {
  record(entry: StageRecord): void;
  addNote(note: string): void;
  /** Runs `action`. If it throws, records the error under `label` and lets the stage continue. */
  captureErrors(label: string, action: () => unknown): Promise<void>;
}

/** Written to report.json, so field names are fixed. JSON serializes a non-finite number as `null`. */
export interface LogitsComparison {
  readonly rows: number;
  /** The maximum KL divergence over rows, in nats. */
  readonly worstKl: number | null;
  /** The 90th percentile over rows. Present for a mixture of experts, where rounding changes a few rows' experts. */
  readonly percentileKl?: number | null;
  readonly largestDifference: number | null;
  readonly sameGreedyRows: number;
}

export interface KernelTiming {
  readonly name: string;
  readonly microseconds: number;
  /** The minimum memory traffic: each input read once, and each output written once. */
  readonly bytes: number;
  /** Absent unless the kernel multiplies matrices. */
  readonly flops?: number;
}

/** The launches of one kernel with one grid, per step. */
export interface KernelProfile {
  readonly name: string;
  readonly launchCount: number;
  readonly microseconds: number;
}

/** One workload on one server, whose name in `row` is the stage's. */
export interface WorkloadResult {
  readonly size: ModelSize;
  readonly row: Row;
  /** Present for a cold prefill. */
  readonly teraflops?: number;
  /** The GPU's idle time in the last round. Absent if the round was too short for nvidia-smi. */
  readonly idleFraction?: number;
}

/** One line of a worker's results file. It has one field. */
export interface StageRecord {
  readonly note?: string;
  /** The reason for skipping the stage. */
  readonly skipped?: string;
  readonly error?: string;
  readonly comparison?: LogitsComparison & { readonly model: string };
  readonly step?: { readonly name: string; readonly fusedKernels: boolean; readonly ms: number };
  readonly attention?: {
    readonly headSize: number;
    readonly variant: string;
    readonly batchInvariance: boolean;
    readonly microseconds: Readonly<Record<string, number>>;
  };
  /** `stepMs` follows `FORMAT_STEP_NAMES`. */
  readonly format?: { readonly shape: string; readonly name: string; readonly stepMs: readonly number[] };
  readonly kernel?: KernelTiming;
  /** The bytes that a device-to-device copy reads and writes per second. */
  readonly copyBytesPerSecond?: number;
  /** The rate of PyTorch's bf16 GEMM. */
  readonly peakTeraflops?: number;
  readonly workload?: WorkloadResult;
  readonly profile?: {
    readonly name: string;
    readonly batchInvariance: boolean;
    readonly ms: number;
    readonly kernels: readonly KernelProfile[];
  };
}

export interface StageResult {
  readonly name: string;
  readonly status: 'not run' | 'timed out' | 'failed' | 'skipped' | 'finished';
  readonly seconds: number;
  readonly records: readonly StageRecord[];
  readonly logTail?: string;
}

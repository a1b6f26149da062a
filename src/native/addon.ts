import { createRequire } from 'node:module';
import { dirname, join, resolve } from 'node:path';
import { SetupError } from '../common/errors.ts';
import { resolvePackagePath } from '../common/package-path.ts';

// These match the enums in native/kernels/kernels.h and weight-format.h.
export const CPU_KV_DTYPES = { f32: 0, bf16: 1, int8: 2, fp8: 3 } as const;
export const VALUE_TYPES = { f32: 0, bf16: 1, fp8: 2, fp4: 3, int8: 4, int4: 5 } as const;
export const SCALE_TYPES = { none: 0, f32: 1, bf16: 2, f16: 3, e4m3: 4, e8m0: 5 } as const;
export const NORM_KINDS = { none: 0, rms: 1, layer: 2 } as const;
export const ACTIVATIONS = { none: 0, silu: 1, 'gelu-tanh': 2 } as const;
export const CLAMPED_SWIGLU_ACTIVATION = 3;

export type CpuKvDtype = keyof typeof CPU_KV_DTYPES;

/** The fields of `WeightFormat` in native/kernels/weight-format.h. */
export type WeightFormat = readonly [
  valueType: number,
  groupSize: number,
  scaleType: number,
  hasZeroPoints: number,
  isExact: number,
];

export interface KernelSet {
  readonly name: string;
  readonly index: number;
  /** Weights are packed in panels of this many outputs. */
  readonly panelColumns: number;
}

export type HostData = Uint8Array | Int32Array | Float32Array;

/** Memory on a GPU. Only CUDA's addresses may be offset: WebGPU's are handles. */
export interface DeviceBuffer {
  readonly address: number;
  readonly byteLength: number;
}

export type Memory = HostData | DeviceBuffer;

export interface ExecutionProvider {
  readonly name: 'CUDA' | 'WebGPU';
  /** ONNX Runtime's name for the provider's memory. */
  readonly memoryName: string;
  readonly options: Readonly<Record<string, string>>;
}

export interface SessionOptions {
  readonly threads: number;
  /** ONNX Runtime's session configuration entries. */
  readonly config: Readonly<Record<string, string>>;
  readonly provider?: ExecutionProvider;
}

/** A binding is valid until its name is bound again. It references `data`, which may be longer than the tensor. */
export interface Session {
  bindInput(name: string, data: Memory, elementType: number, shape: readonly number[]): void;
  bindOutput(name: string, data: Memory, elementType: number, shape: readonly number[]): void;
  /** Sets one of ONNX Runtime's run configuration entries, for every later run. */
  setRunConfigEntry(key: string, value: string): void;
  run(): void;
  /** Allocates memory from the session's provider. `close` frees it. */
  allocate(bytes: number): DeviceBuffer;
  close(): void;
}

export interface CudaActivity {
  /** A demangled kernel name, `memcpy` or `memset`. */
  readonly name: string;
  /** The block counts of a kernel, as "x, y, z". Otherwise empty. */
  readonly grid: string;
  readonly nanoseconds: number;
}

export interface CudaDeviceProperties {
  readonly name: string;
  /** The compute capability, 90 for 9.0. */
  readonly capability: number;
  readonly multiprocessors: number;
  readonly multiprocessorSharedBytes: number;
  readonly totalBytes: number;
  /** Whether the GPU shares the host's memory. */
  readonly isIntegrated: boolean;
  /** The newest CUDA that the driver can run, 13010 for 13.1. */
  readonly driverCudaVersion: number;
}

/** Copies are asynchronous and ordered. They may be incomplete until the stream is synchronized. */
export interface CudaStream {
  readonly address: number;
  getMemoryInfo(): { readonly freeBytes: number; readonly totalBytes: number };
  /** Zeroed device memory, valid until `free` or `close`. */
  allocate(bytes: number): DeviceBuffer;
  free(buffer: DeviceBuffer): void;
  pinHostMemory(data: HostData): void;
  /** Pins `data`, and returns it as a buffer that kernels access over the bus. */
  mapHostMemory(data: HostData): DeviceBuffer;
  copy(to: Memory, from: Memory): void;
  copyRows(
    to: Memory,
    from: Memory,
    rowBytes: number,
    rowCount: number,
    toPitchBytes: number,
    fromPitchBytes: number,
  ): void;
  /** Queues kernels outside any graph. `launches` comes from `FusedKernels.encodeLaunches`. */
  launch(launches: readonly number[], rowCount: number, parameter: Uint8Array): void;
  synchronize(): void;
  /** Returns a handle that any stream accepts, valid until `close`. An event that was never recorded is complete. */
  createEvent(isTimed: boolean): number;
  /** `event` completes when the work queued on this stream so far has. */
  recordEvent(event: number): void;
  /** Later work on this stream waits for the latest recording of `event`. The host does not wait. */
  waitForEvent(event: number): void;
  isEventComplete(event: number): boolean;
  /** Blocks the host until `event` is complete. */
  synchronizeEvent(event: number): void;
  /** Both events must be timed and complete. */
  getElapsedMs(startEvent: number, endEvent: number): number;
  close(): void;
}

/** An address range whose slots have no memory until they are committed. Background threads do the work. */
export interface HostArena {
  readonly buffer: ArrayBuffer;
  /** The distance between two slots. */
  readonly strideBytes: number;
  /** Starts to commit or to release `slot`, whose previous result must have been taken. */
  submit(slot: number, shouldCommit: boolean): void;
  /** The slots whose change has ended since the previous call. A slot that CUDA cannot pin is not committed. */
  takeResults(): { readonly slot: number; readonly isCommitted: boolean }[];
  close(): void;
}

export interface Addon {
  readonly pageSize: number;
  readonly candidateCount: number;
  readonly headSizeAlignment: number;
  readonly maxHeadSize: number;
  /** The sets that this processor can run, fastest first. */
  readonly kernelSets: readonly KernelSet[];
  /** Zeroed host memory that is committed on first write. */
  allocate(bytes: number): ArrayBuffer;
  /** Copies slots between two pages of `tensor`. `segments` has `rows`, `slotBytes` and `interleavedBytes` or 0 for each. */
  copySlots(
    tensor: Uint8Array,
    pageStride: number,
    pageSize: number,
    segments: Uint32Array,
    fromPage: number,
    toPage: number,
    fromSlot: number,
    toSlot: number,
    slotCount: number,
  ): void;
  getPackedColumnBytes(format: WeightFormat, inputSize: number): number;
  /** Packs the rows of `source` into the columns of an f32 or bf16 `panel` from `firstColumn`. */
  packFloatRows(
    kernelSet: number,
    format: WeightFormat,
    inputSize: number,
    sourceType: number,
    source: Uint8Array,
    firstColumn: number,
    panel: Uint8Array,
  ): void;
  /** Packs `rows` into the columns of `panel` from `firstColumn`. Its unused columns must hold zeros. */
  packQuantizedRows(
    kernelSet: number,
    format: WeightFormat,
    inputSize: number,
    rows: { values: Uint8Array; scales?: Uint8Array; zeroPoints?: Uint8Array; rowScales?: Float32Array },
    firstColumn: number,
    panel: Uint8Array,
  ): void;
  /** Fills `values` and `scales`: f32 row scales for fp8, and bf16 group scales for int8 and int4. */
  quantizeRows(
    kernelSet: number,
    format: WeightFormat,
    inputSize: number,
    sourceType: number,
    source: Uint8Array,
    values: Uint8Array,
    scales: Uint8Array,
  ): void;
  getPageBytesPerHead(format: number, headSize: number): number;
  /** The size of the recurrent state of one value head in one Gated DeltaNet layer. */
  getDeltaNetUnitBytes(keyHeadSize: number, valueHeadSize: number, convKernelSize: number): number;
  /** The calling thread's CPU affinity. Empty on systems without thread affinity. */
  getThreadAffinity(): number[];
  setThreadAffinity(processors: Int32Array): void;
  /** Locks an open file until it is closed or the process ends. False if it is already locked. */
  tryLock(descriptor: number): boolean;
  /** A process holds one ONNX Runtime. Returns the path of the first that was opened. */
  openRuntime(libraryPath: string): string;
  /** Loads a shared library for the life of the process, or throws the loader's message. */
  openLibrary(nameOrPath: string): void;
  getCudaDeviceProperties(): CudaDeviceProperties;
  /** Throws the compiler's messages if it fails. */
  compileCuda(compilerLibrary: string, source: string, architecture: string): Uint8Array;
  /** Returns the handle of a library of kernels, which stays loaded. */
  loadCubin(code: Uint8Array): number;
  getCudaKernel(library: number, name: string, sharedBytes: number): number;
  /** Runs `action`, which must wait for its GPU work, and returns that work. For benchmarks. */
  traceCuda(cuptiLibrary: string, action: () => void): CudaActivity[];
  /** Loads cuBLASLt for the two functions below and the CublasGemm operators. */
  openCublas(libraryPath: string): void;
  /** The algorithms without split-K that cuBLAS proposes, fastest first. `shape` comes from `encodeCublasShape`. */
  listCublasAlgorithms(shape: readonly number[], rowCount: number): number[][];
  runCublasGemm(
    shape: readonly number[],
    algorithm: readonly number[],
    rowCount: number,
    streamAddress: number,
    ...tensors: readonly [input: Memory, weights: Memory, bias: Memory, output: Memory, workspace: Memory]
  ): void;
  readonly CudaStream: new (runtimeLibrary: string) => CudaStream;
  /** With `cudaRuntimeLibrary`, committed slots are pinned. */
  readonly HostArena: new (
    slotCount: number,
    slotBytes: number,
    cudaRuntimeLibrary?: string,
  ) => HostArena;
  readonly Session: new (model: Uint8Array, options: SessionOptions) => Session;
}

const require = createRequire(import.meta.url);

function getBundledRuntimePath(): string {
  const name = process.platform === 'darwin' ? 'libonnxruntime.1.dylib' : 'libonnxruntime.so.1';
  const packageDirectory = dirname(require.resolve('onnxruntime-node/package.json'));
  return join(packageDirectory, 'bin/napi-v6', process.platform, process.arch, name);
}

/** The addon, before it has opened ONNX Runtime. REPRISE_ADDON selects another build, such as one with sanitizers. */
export function requireAddon(): Addon {
  try {
    return require(process.env.REPRISE_ADDON ?? resolvePackagePath('build/reprise.node'));
  } catch (error) {
    throw new SetupError(`The native code did not load (${getErrorSummary(error)}). Run "npm run setup".`);
  }
}

/** The addon, with ONNX Runtime opened: `library`, or else the one that is already open, or else the bundled one. */
export function loadAddon(library?: string): Addon {
  const addon = requireAddon();
  let openedPath: string;
  try {
    openedPath = addon.openRuntime(library ? resolve(library) : getBundledRuntimePath());
  } catch (error) {
    const hint = library ? 'Check --ort-library.' : 'Run "npm ci".';
    throw new SetupError(`ONNX Runtime did not load (${getErrorSummary(error)}). ${hint}`);
  }
  if (library && openedPath !== resolve(library)) {
    throw new SetupError(
      `This process has already loaded ONNX Runtime from ${openedPath}, so it cannot use ${library}.`,
    );
  }
  return addon;
}

/** The path of the ONNX Runtime that `loadAddon` opened. */
export function getOrtLibraryPath(): string {
  return requireAddon().openRuntime(getBundledRuntimePath());
}

/** The first line of the error's message. */
export function getErrorSummary(error: unknown): string {
  return (error as Error).message.split('\n')[0]!;
}

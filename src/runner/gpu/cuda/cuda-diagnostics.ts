import { existsSync } from 'node:fs';
import { dirname, join, resolve } from 'node:path';
import { type CudaDeviceProperties, getErrorSummary, requireAddon } from '../../../native/addon.ts';
import { findLoadedLibrary, listHostLibraryDirectories, loadLibraryGroup, tryLoadLibrary } from './cuda-libraries.ts';
import {
  CUDA_PROVIDER,
  CUDA_WHEELS,
  findWheelDirectory,
  isOnlyNvrtc,
  LIBRARY_WHEELS,
  listWheelDirectories,
  listWheelLibraries,
  PINNED_CUDA_MAJOR,
  SUPPORTS_PINNED_WHEELS,
  type Wheel,
} from './cuda-wheels.ts';
import { readElfDependencies } from './elf-dependencies.ts';

const DRIVER_LIBRARY = 'libcuda.so.1';
const CORE_LIBRARY = 'libonnxruntime.so.1';
const PROVIDER_BRIDGE_LIBRARY = 'libonnxruntime_providers_shared.so';
const RUNTIME_PREFIX = 'libcudart.so.';
/** CUDA 13 dropped the GPUs before Turing. */
const MIN_CUDA_13_CAPABILITY = 75;
/** The major compute capabilities that the pinned provider has kernels for. */
const PINNED_MAJOR_CAPABILITIES = [7, 8, 9, 12];

export interface CudaDiagnostic {
  readonly component: string;
  /** A short clause, without a full stop. */
  readonly message: string;
  /** Present if this prevents the use of CUDA, and no download fixes it. */
  readonly fix?: string;
}

/** The pinned NVRTC. Detection does not load it. */
export interface CudaCompiler {
  /** The absolute path of libnvrtc. */
  readonly library: string;
  /** The absolute path of libnvrtc-builtins. */
  readonly builtinsLibrary: string;
  /** The SHA-256 of the wheel that they came from. */
  readonly sha256: string;
}

export interface CudaSetup {
  readonly gpu: CudaDeviceProperties;
  readonly ortLibrary: string;
  /** The CUDA runtime, already loaded, as a path or name that a new process can also load. */
  readonly runtimeLibrary: string;
  /** Absent if it is not installed. */
  readonly compiler?: CudaCompiler;
}

export interface CudaDetectionOptions {
  readonly ortLibrary?: string;
  /** Return as soon as the GPU is known to be unusable, without loading CUDA's libraries. */
  readonly stopEarly?: boolean;
}

export interface CudaDetection {
  readonly diagnostics: CudaDiagnostic[];
  /** The wheels to download, in order. Empty if the GPU would be unusable even with them. */
  readonly missingWheels: Wheel[];
  /** Present if CUDA can run now. NVRTC may still be missing. */
  readonly setup?: CudaSetup;
}

interface ProviderInfo {
  /** Absent if the pinned provider is not installed yet. */
  readonly ortLibrary?: string;
  /** The CUDA libraries that it links against, apart from the driver. */
  readonly libraryNames: readonly string[];
}

/** Checks CUDA's requirements and loads the provider's dependencies, but neither ONNX Runtime nor NVRTC. */
export function detectCuda({ ortLibrary, stopEarly = false }: CudaDetectionOptions = {}): CudaDetection {
  const diagnostics: CudaDiagnostic[] = [];
  const unusable = { diagnostics, missingWheels: [] };
  const hasError = () => diagnostics.some(({ fix }) => fix);
  const gpu = detectGpu(diagnostics);
  if (stopEarly && !gpu) return unusable;
  const provider = ortLibrary ? inspectProvider(resolve(ortLibrary), diagnostics) : findPinnedProvider(diagnostics);
  if (!provider) return unusable;
  const runtimeName = provider.libraryNames.find((name) => name.startsWith(RUNTIME_PREFIX))!;
  const cudaMajor = Number.parseInt(runtimeName.slice(RUNTIME_PREFIX.length), 10);
  const isCustomProvider = ortLibrary !== undefined && !listWheelDirectories().includes(dirname(resolve(ortLibrary)));
  if (gpu) checkVersions(gpu, cudaMajor, diagnostics);
  if (gpu && !isCustomProvider) checkPinnedKernels(gpu, diagnostics);
  if (stopEarly && hasError()) return unusable;

  const providerDirectories = isCustomProvider ? [dirname(resolve(ortLibrary))] : [];
  const missingLibraryWheels = loadLibraries(provider.libraryNames, cudaMajor, providerDirectories, diagnostics);
  const compiler = findCompiler(diagnostics);
  if (!gpu || hasError()) return unusable;

  const missingWheels = [
    ...(SUPPORTS_PINNED_WHEELS && !compiler ? [CUDA_WHEELS.nvrtc] : []),
    ...missingLibraryWheels,
    ...(provider.ortLibrary ? [] : [CUDA_WHEELS.provider]),
  ];
  if (!isOnlyNvrtc(missingWheels)) return { diagnostics, missingWheels };
  const setup = {
    gpu,
    ortLibrary: provider.ortLibrary!,
    runtimeLibrary: findLoadedLibrary(runtimeName) ?? runtimeName,
    compiler,
  };
  return { diagnostics, missingWheels, setup };
}

const formatCudaVersion = (version: number) => `${Math.floor(version / 1000)}.${(version % 1000) / 10}`;

function detectGpu(diagnostics: CudaDiagnostic[]): CudaDeviceProperties | undefined {
  if (tryLoadLibrary(DRIVER_LIBRARY) !== undefined) {
    const fix = "Install NVIDIA's driver. In a container, pass the GPU in with --gpus all.";
    diagnostics.push({ component: 'Driver', message: `no NVIDIA driver (${DRIVER_LIBRARY}) was found`, fix });
    return undefined;
  }
  try {
    const gpu = requireAddon().getCudaDeviceProperties();
    const size = `${Math.round(gpu.totalBytes / 2 ** 30)} GiB`;
    diagnostics.push(
      { component: 'Driver', message: `runs CUDA up to ${formatCudaVersion(gpu.driverCudaVersion)}` },
      { component: 'GPU', message: `${gpu.name}, ${size}, compute capability ${(gpu.capability / 10).toFixed(1)}` },
    );
    return gpu;
  } catch (error) {
    const fix = 'Check nvidia-smi and CUDA_VISIBLE_DEVICES.';
    diagnostics.push({ component: 'GPU', message: `the driver reports no GPU (${getErrorSummary(error)})`, fix });
    return undefined;
  }
}

function findPinnedProvider(diagnostics: CudaDiagnostic[]): ProviderInfo | undefined {
  if (!SUPPORTS_PINNED_WHEELS) {
    const fix = 'Point --ort-library at a CUDA build of ONNX Runtime.';
    diagnostics.push({
      component: 'Provider',
      message: 'the CUDA provider can be downloaded only for x86-64 Linux',
      fix,
    });
    return undefined;
  }
  const directory = findWheelDirectory(CUDA_WHEELS.provider);
  if (directory) return inspectProvider(join(directory, CORE_LIBRARY), diagnostics);
  diagnostics.push({ component: 'Provider', message: 'not downloaded' });
  return { libraryNames: LIBRARY_WHEELS.flatMap(listWheelLibraries) };
}

function inspectProvider(ortLibrary: string, diagnostics: CudaDiagnostic[]): ProviderInfo | undefined {
  const provider = join(dirname(ortLibrary), CUDA_PROVIDER);
  const fix = 'Point --ort-library at a CUDA build of ONNX Runtime, or omit it to use the pinned one.';
  const missing = [provider, ortLibrary, join(dirname(ortLibrary), PROVIDER_BRIDGE_LIBRARY)].find(
    (path) => !existsSync(path),
  );
  if (missing) {
    diagnostics.push({ component: 'Provider', message: `the CUDA provider is not installed (no ${missing})`, fix });
    return undefined;
  }
  try {
    const libraryNames = readElfDependencies(provider).filter(
      (name) => /^lib(cu|nv)/.test(name) && name !== DRIVER_LIBRARY,
    );
    if (!libraryNames.some((name) => name.startsWith(RUNTIME_PREFIX))) throw new Error('it does not link against CUDA');
    diagnostics.push({ component: 'Provider', message: provider });
    return { ortLibrary, libraryNames };
  } catch (error) {
    diagnostics.push({ component: 'Provider', message: `${provider} cannot be used: ${getErrorSummary(error)}`, fix });
    return undefined;
  }
}

/** Only the pinned NVRTC is used, because other versions miscompile the fused kernels. */
function findCompiler(diagnostics: CudaDiagnostic[]): CudaCompiler | undefined {
  const directory = findWheelDirectory(CUDA_WHEELS.nvrtc);
  if (!directory) {
    diagnostics.push({
      component: 'Compiler',
      message: "NVRTC is not downloaded, and only Reprise's own kernels need it",
    });
    return undefined;
  }
  const [builtinsLibrary, library] = listWheelLibraries(CUDA_WHEELS.nvrtc).map((name) => join(directory, name));
  diagnostics.push({ component: 'Compiler', message: library! });
  return { library: library!, builtinsLibrary: builtinsLibrary!, sha256: CUDA_WHEELS.nvrtc.sha256 };
}

/** Loads those of `names` that are present, and returns the wheels that hold the others. */
function loadLibraries(
  names: readonly string[],
  cudaMajor: number,
  providerDirectories: readonly string[],
  diagnostics: CudaDiagnostic[],
): Wheel[] {
  const hostDirectories = listHostLibraryDirectories(cudaMajor);
  const pinnedWheels = SUPPORTS_PINNED_WHEELS && cudaMajor === PINNED_CUDA_MAJOR ? LIBRARY_WHEELS : [];
  // The libraries of one wheel must be of one version, so they are loaded as a group.
  const pinnedGroups = pinnedWheels.map((wheel) => ({ wheel, libraryNames: listWheelLibraries(wheel) }));
  const otherNames = names.filter((name) => !pinnedGroups.some(({ libraryNames }) => libraryNames.includes(name)));
  const groups = [
    ...pinnedGroups.filter(({ libraryNames }) => libraryNames.some((name) => names.includes(name))),
    ...otherNames.map((name) => ({ wheel: undefined, libraryNames: [name] })),
  ];
  const results = groups.map(({ wheel, libraryNames }) => {
    const wheelDirectory = wheel && findWheelDirectory(wheel);
    const directories = [...providerDirectories, ...(wheelDirectory ? [wheelDirectory] : []), ...hostDirectories];
    return { wheel, libraryNames, wheelDirectory, source: loadLibraryGroup(libraryNames, directories) };
  });
  const addDiagnostic = (message: string, fix?: string) => diagnostics.push({ component: 'Libraries', message, fix });
  const formatNames = (subset: typeof results) => subset.flatMap(({ libraryNames }) => libraryNames).join(', ');
  for (const [source, subset] of Map.groupBy(results, (result) => result.source)) {
    if (source) addDiagnostic(`${formatNames(subset)} from ${source}`);
  }
  const missing = results.filter(({ source }) => !source);
  const downloadable = missing.filter(({ wheel, wheelDirectory }) => wheel && !wheelDirectory);
  if (downloadable.length > 0) addDiagnostic(`${formatNames(downloadable)} not downloaded`);
  for (const { libraryNames, wheelDirectory } of missing.filter((result) => result.wheelDirectory)) {
    const reason = libraryNames.map((name) => tryLoadLibrary(join(wheelDirectory!, name))).find(Boolean);
    addDiagnostic(`a downloaded library does not load (${reason})`, `Delete ${wheelDirectory} to download it again.`);
  }
  const unpinned = missing.filter(({ wheel }) => !wheel);
  if (unpinned.length > 0) {
    const fix =
      `Install the CUDA ${cudaMajor} toolkit, activate a Python environment that has PyTorch for CUDA ${cudaMajor}, ` +
      'or add their directory to LD_LIBRARY_PATH.';
    addDiagnostic(`CUDA ${cudaMajor} libraries are missing (${formatNames(unpinned)})`, fix);
  }
  return downloadable.map(({ wheel }) => wheel!);
}

function checkVersions(gpu: CudaDeviceProperties, cudaMajor: number, diagnostics: CudaDiagnostic[]): void {
  const olderBuildHint = '--ort-library at a build of ONNX Runtime for an older CUDA.';
  if (gpu.driverCudaVersion < cudaMajor * 1000) {
    const message = `the driver is too old for CUDA ${cudaMajor}, which the provider needs`;
    diagnostics.push({ component: 'Driver', message, fix: `Update the driver, or point ${olderBuildHint}` });
  }
  if (cudaMajor >= 13 && gpu.capability < MIN_CUDA_13_CAPABILITY) {
    const message = `${gpu.name} is too old for CUDA ${cudaMajor}`;
    diagnostics.push({ component: 'GPU', message, fix: `Point ${olderBuildHint}` });
  }
}

function checkPinnedKernels(gpu: CudaDeviceProperties, diagnostics: CudaDiagnostic[]): void {
  if (PINNED_MAJOR_CAPABILITIES.includes(Math.floor(gpu.capability / 10))) return;
  const fix = 'Point --ort-library at a build of ONNX Runtime for this GPU.';
  diagnostics.push({ component: 'Provider', message: `the provider has no kernels for ${gpu.name}`, fix });
}

/** One line for each diagnostic, followed by one for its `fix`. */
export function formatDiagnostics(diagnostics: readonly CudaDiagnostic[]): string[] {
  const formatLine = (label: string, text: string) => label.padEnd(11) + text;
  return diagnostics.flatMap(({ component, message, fix }) => [
    formatLine(component, message),
    ...(fix ? [formatLine('', fix)] : []),
  ]);
}

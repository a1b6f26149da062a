// NVIDIA's tools that the SASS check runs, fetched into build/ on first use.
import { chmod } from 'node:fs/promises';
import { basename, join } from 'node:path';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import {
  CUDA_WHEELS,
  listWheelLibraries,
  PACKAGE_CUDA_DIRECTORY,
} from '../../../../src/runner/gpu/cuda/cuda-wheels.ts';
import { installWheels } from '../../../../src/runner/gpu/cuda-install/install-wheels.ts';

/** Not build/cuda, where the server would find the faulty compiler. */
const TOOL_DIRECTORY = resolvePackagePath('build/sass-tools');
const PLATFORM_TAG = 'py3-none-manylinux2010_x86_64.manylinux_2_12_x86_64';

function defineWheel({ project, version, fileByteCounts, ...checksum }) {
  return {
    ...checksum,
    project,
    fileName: `${project.replaceAll('-', '_')}-${version}-${PLATFORM_TAG}.whl`,
    stampName: `${project}.sha256`,
    files: Object.entries(fileByteCounts).map(([entry, byteCount]) => ({ entry, name: basename(entry), byteCount })),
  };
}

const DISASSEMBLER_WHEEL = defineWheel({
  project: 'nvidia-cuda-nvdisasm',
  version: '13.5.76',
  byteCount: 5_194_014,
  sha256: 'f6e22737afa228b6db22cb91d3208c16b9abaf24c1b099d28ef49110722a65e8',
  fileByteCounts: { 'nvidia/cu13/bin/nvdisasm': 5_816_912 },
});

/** The release that miscompiles a WGMMA's register operand in a loop. */
const FAULTY_COMPILER_WHEEL = defineWheel({
  project: 'nvidia-cuda-nvrtc',
  version: '13.0.88',
  byteCount: 90_215_200,
  sha256: 'ad9b6d2ead2435f11cbb6868809d2adeeee302e9bb94bcf0539c7a40d80e8575',
  fileByteCounts: {
    'nvidia/cu13/lib/libnvrtc-builtins.so.13.0': 4_380_616,
    'nvidia/cu13/lib/libnvrtc.so.13': 109_338_064,
  },
});

async function installWheel(wheel, directory) {
  const failure = await installWheels([wheel], { directory, env: process.env });
  if (failure) throw new Error(`Cannot install ${wheel.fileName}. ${failure.cause}`);
}

async function installCompiler(wheel, directory) {
  await installWheel(wheel, directory);
  const [builtinsLibrary, library] = listWheelLibraries(wheel).map((name) => join(directory, name));
  return { library, builtinsLibrary };
}

export const installPinnedCompiler = () => installCompiler(CUDA_WHEELS.nvrtc, PACKAGE_CUDA_DIRECTORY);
export const installFaultyCompiler = () => installCompiler(FAULTY_COMPILER_WHEEL, TOOL_DIRECTORY);

/** Returns the executable's path. */
export async function installDisassembler() {
  await installWheel(DISASSEMBLER_WHEEL, TOOL_DIRECTORY);
  const path = join(TOOL_DIRECTORY, 'nvdisasm');
  await chmod(path, 0o755);
  return path;
}

// Checks the addon's declarations against ONNX Runtime's header, then runs its tests under ASan and UBSan.
// Needs Linux, g++ and micromamba, which fetches the header from conda-forge.
import { execFileSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { resolvePackagePath } from '../src/common/package-path.ts';
import { loadAddon } from '../src/native/addon.ts';
import { buildAddon, COMPILER } from '../src/native/build-addon.ts';

const runCommand = (command: string, args: string[], env?: NodeJS.ProcessEnv) =>
  execFileSync(command, args, { cwd: resolvePackagePath(''), stdio: 'inherit', env: { ...process.env, ...env } });
const findCompilerFile = (name: string) =>
  execFileSync(COMPILER, [`-print-file-name=${name}`], { encoding: 'utf8' }).trim();

const prefix = resolvePackagePath('build/ort-headers');
const headers = join(prefix, 'include/onnxruntime/core/session');
if (!existsSync(headers)) {
  runCommand('micromamba', [
    'create',
    '-qy',
    '--no-deps',
    '-p',
    prefix,
    '-c',
    'conda-forge',
    'onnxruntime-cpp=1.24.2=*cpu',
  ]);
}
runCommand(COMPILER, ['-std=c++17', '-fsyntax-only', `-I${headers}`, 'test/integration/native/ort-api-check.cc']);

const output = 'build/reprise-sanitized.node';
await buildAddon({
  output,
  extraFlags: ['-O1', '-g1', '-fsanitize=address,undefined', '-fno-sanitize-recover=all'],
  // Instrumenting takes most of the build time, and the sets share their templates, so only the default set has it.
  extraFlagKernelSets: [loadAddon().kernelSets[0]!.name],
});
// The sanitizers slow whole models tenfold. These suites reach every operator.
const suites = ['test/unit/native/', 'test/unit/runner/cpu/cpu-runner', 'test/unit/runner/cpu/batch-invariance'];
runCommand('node_modules/.bin/vitest', ['run', '--project', 'unit*', '--testTimeout', '300000', ...suites], {
  REPRISE_ADDON: resolvePackagePath(output),
  // The sanitizer must load before Node does, and it intercepts exceptions only if it can find their library.
  LD_PRELOAD: `${findCompilerFile('libasan.so')} ${findCompilerFile('libstdc++.so')}`,
  // Node does not free its own memory at exit.
  ASAN_OPTIONS: 'detect_leaks=0',
});

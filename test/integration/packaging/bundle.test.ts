import { execFileSync, spawnSync } from 'node:child_process';
import { chmodSync, readdirSync, readFileSync, statSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeAll, expect, test } from 'vitest';
import { listParityModels } from '../../../bench/gpu/parity-models.ts';
import { KL_BOUND } from '../../../bench/gpu/report.ts';
import { WORKLOAD_NAMES } from '../../../bench/gpu/speed.ts';
import { STAGES } from '../../../bench/gpu/stages.ts';
import { SUITE_NAMES } from '../../../bench/support/run-suite.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { buildCuptiStub } from '../../support/cuda-dry/build-cupti-stub.ts';
import { buildCudaStubs } from '../../support/cuda-dry/build-stubs.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const PART_BYTES = 56 * 2 ** 20;
const TOOLS = ['cat', 'dirname', 'readlink', 'sha256sum', 'tar', 'xz'];
const PYTHON_STAGES = ['matrix-peak'];
const PEER_COMMAND = 'reprise-cuda/reprise serve "$MODEL" --port $PORT --device cpu --kv-tokens 8192';
const [hostDirectory, toolDirectory] = [createTempDirectory(), createTempDirectory()];
let parts;

/** Runs `line` in the directory that holds the parts, with no Node.js and no nvidia-smi on the PATH. */
const runOnHost = (line, env) =>
  spawnSync('/bin/sh', ['-c', line], { cwd: hostDirectory, env: { PATH: toolDirectory, ...env }, encoding: 'utf8' });

function runValidation(flags, env) {
  const { status, stderr } = runOnHost(`reprise-cuda/check --rehearse --time-scale 4 ${flags}`, env);
  expect(stderr).toContain('Wrote report.md');
  const readReportFile = (name) => readFileSync(join(hostDirectory, 'gpu-report', name), 'utf8');
  const [report, markdown] = [JSON.parse(readReportFile('report.json')), readReportFile('report.md')];
  const statuses = Object.fromEntries(report.stages.map((stage) => [stage.name, stage.status]));
  return { status, report, markdown, statuses };
}

const getExpectedStatuses = (skippedNames) =>
  Object.fromEntries(STAGES.map(({ name }) => [name, skippedNames.includes(name) ? 'skipped' : 'finished']));

beforeAll(() => {
  for (const tool of TOOLS) {
    symlinkSync(
      execFileSync('sh', ['-c', `command -v ${tool}`], { encoding: 'utf8' }).trim(),
      join(toolDirectory, tool),
    );
  }
  const flags = ['--output', hostDirectory, '--part-size', '56MiB', '--compute-capability', '9.0', '--level', '0'];
  const stdout = execFileSync(process.execPath, [resolvePackagePath('scripts/bundle-cuda.ts'), ...flags]).toString();
  parts = readdirSync(hostDirectory).filter((name) => name !== 'SHA256SUMS');
  const unpackCommand = stdout.trim().split('\n').at(-1).replace(' && reprise-cuda/check', '');
  expect(runOnHost(unpackCommand)).toMatchObject({ status: 0, stderr: '' });
});

test('the parts have the requested size', () => {
  const sizes = parts.map((name) => statSync(join(hostDirectory, name)).size);
  expect(new Set(sizes.slice(0, -1))).toEqual(new Set([PART_BYTES]));
  expect(sizes.at(-1)).toBeLessThanOrEqual(PART_BYTES);
});

test('every stage runs on the CPU, and the Python ones too if PYTHON is set', () => {
  const { PYTHON } = process.env;
  const { status, report, markdown, statuses } = runValidation(
    `--device cpu --model ${writeTinyCheckpoint('llama')} --peer-command '${PEER_COMMAND}'`,
    {
      PYTHON,
    },
  );
  expect(statuses, markdown).toEqual(
    getExpectedStatuses(['profile', 'formats', 'moe', 'attention', 'rooflines', ...(PYTHON ? [] : PYTHON_STAGES)]),
  );
  expect(status).toBe(0);
  expect(markdown).toContain('**Not a GPU run');
  const parity = report.comparisons.filter(({ stage, verdict }) => stage === 'parity' && verdict === 'met');
  expect(parity.map(({ model }) => model).sort()).toEqual(
    listParityModels(true)
      .flatMap(({ name }) => [`${name}, fused`, ...(/^(qwen3_5|gemma4)/.test(name) ? [] : [`${name}, provider`])])
      .sort(),
  );
  expect(markdown).toMatch(/### real-weights[^#]*prompt logprobs against the CPU: \d+ rows/);
  for (const name of ['no-invariance', 'no-speculation', 'peer']) {
    const compared = report.speed.filter(({ server, defaultSpeedup }) => server === name && defaultSpeedup > 0);
    expect(compared.map(({ workload }) => workload)).toEqual(WORKLOAD_NAMES);
  }
});

test('every stage runs on stub CUDA libraries found through Python, and no result gets a verdict', () => {
  const stubs = createTempDirectory();
  const { LD_LIBRARY_PATH, ...stubEnv } = buildCudaStubs(join(hostDirectory, 'reprise-cuda/build/cuda'), stubs);
  buildCuptiStub(stubs);
  // Mocks a Python whose only packages are NVIDIA's.
  const python = join(stubs, 'python');
  writeFileSync(python, `#!/bin/sh\ncase $2 in *nvidia*) echo '${stubs}' ;; *) exit 1 ;; esac\n`);
  chmodSync(python, 0o755);
  // The stubs sample token 0, which no schema allows.
  const flags = `--workloads ${WORKLOAD_NAMES.filter((name) => name !== 'schema-64').join(' ')}`;
  const { report, markdown, statuses } = runValidation(flags, { ...stubEnv, PYTHON: python });
  expect(statuses, markdown).toEqual(getExpectedStatuses([...PYTHON_STAGES, ...SUITE_NAMES, 'peer']));
  expect(markdown).toContain('**Not a GPU run');
  expect(markdown).toMatch(/Device +cuda, bf16, fused kernels/);
  expect(markdown).toMatch(/## Profile: cold prefill, batch invariance off[^#]*gemm<128>/);
  expect(markdown).not.toMatch(/\| (met|missed) \|/);
  // The stubs compute nothing, so every comparison with the CPU must exceed the bound.
  const parity = report.comparisons.filter(({ stage }) => stage === 'parity');
  expect(parity.map(({ worstKl }) => worstKl === null || worstKl > KL_BOUND)).toEqual(parity.map(() => true));
});

test('without CUDA libraries, validation continues after each failed stage and reports what is missing', () => {
  const { status, markdown, statuses } = runValidation('--stages doctor parity speed-small', {
    CUDA_VISIBLE_DEVICES: '',
  });
  expect(statuses).toEqual({
    doctor: 'finished',
    'write-small': 'finished',
    parity: 'failed',
    'speed-small': 'failed',
  });
  expect(status).toBe(1);
  expect(markdown).toMatch(/driver|libcu/);
});

import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { describe, expect, onTestFinished, test, vi } from 'vitest';
import { compareLogits, runColdAndWarm, runDecodeStreams } from '../../../bench/gpu/correctness.ts';
import { checkKernelSet, FUSED } from '../../../bench/gpu/kernel-sets.ts';
import { renderMarkdown } from '../../../bench/gpu/markdown.ts';
import { computeIdleFraction, describeGpu, monitorGpu } from '../../../bench/gpu/nvidia-smi.ts';
import { FAMILY_MODELS } from '../../../bench/gpu/parity-models.ts';
import { summarizeActivities } from '../../../bench/gpu/profile.ts';
import { buildReport, KL_BOUND } from '../../../bench/gpu/report.ts';
import { runStage } from '../../../bench/gpu/run-stage.ts';
import { getConcurrency, runStages } from '../../../bench/gpu/schedule.ts';
import { parseStartupLines } from '../../../bench/gpu/server-process.ts';
import { FULL_SIZES } from '../../../bench/gpu/sizes.ts';
import { STAGES } from '../../../bench/gpu/stages.ts';
import { computeMeanKl, logSoftmax } from '../../../bench/support/drive-runner.ts';
import { writeRandomCheckpoint } from '../../../bench/support/model/random-checkpoint.ts';
import { requireAddon } from '../../../src/native/addon.ts';
import { loadRunner } from '../../../src/runner/load-runner.ts';
import { createSeededFractions } from '../../../src/tools/bench/seeded-random.ts';
import { buildCuptiStub } from '../../support/cuda-dry/build-cupti-stub.ts';
import { computeTopKl, TOP_LOGPROB_COUNT } from '../../support/gpu/divergence.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

describe('compareLogits detects', () => {
  function createRunner(transformBatch) {
    const { runner } = loadRunner({
      directory: writeTinyCheckpoint('qwen3'),
      device: 'cpu',
      kvTokens: 8192,
      threads: 1,
    });
    onTestFinished(() => runner.close());
    return {
      ...runner,
      submit: (batch) => runner.submit(transformBatch(batch)),
      copyPages: (pageCopies) => runner.copyPages(transformBatch({ pageCopies, sequences: [] }).pageCopies),
    };
  }

  test('a missing page copy', () => {
    const runner = createRunner((batch) => ({ ...batch, pageCopies: [] }));
    expect(compareLogits(...runColdAndWarm(runner)).worstKl).toBeGreaterThan(KL_BOUND);
  });

  test('one decode step with a stale position', () => {
    const toStale = (sequence) => (sequence.position === 20 ? { ...sequence, position: 19 } : sequence);
    const faulty = createRunner((batch) => ({ ...batch, sequences: batch.sequences.map(toStale) }));
    const reference = createRunner((batch) => batch);
    expect(compareLogits(runDecodeStreams(reference), runDecodeStreams(faulty)).worstKl).toBeGreaterThan(KL_BOUND);
  });
});

describe('runStage', () => {
  function runScript(body, timeoutMs, workerCount) {
    const scratchDirectory = createTempDirectory();
    const script = join(scratchDirectory, 'stage.cjs');
    const record = "(entry) => require('fs').appendFileSync(job.recordsPath, JSON.stringify(entry) + '\\n')";
    writeFileSync(script, `const job = JSON.parse(process.argv[2]), record = ${record}; ${body}`);
    return runStage('demo', { scratchDirectory }, timeoutMs, { script, workerCount });
  }

  test('keeps the records and the log tail of a worker that crashes', async () => {
    const body = "record({ note: 'early' }); console.error('final output'); process.kill(process.pid, 'SIGKILL')";
    expect(await runScript(body, 30_000)).toMatchObject({
      status: 'failed',
      records: [{ note: 'early' }, { error: 'The worker exited with SIGKILL.' }],
      logTail: 'final output\n',
    });
  });

  test('merges the records of all workers, and fails if any worker fails', async () => {
    const { status, records } = await runScript('record(job.worker); process.exit(job.worker.index)', 30_000, 2);
    expect(status).toBe('failed');
    expect(records).toEqual([
      { index: 0, count: 2 },
      { index: 1, count: 2 },
      { error: 'The worker exited with status 1.' },
    ]);
  });

  test('kills a worker at its timeout', async () => {
    expect((await runScript('for (;;);', 200)).status).toBe('timed out');
  });

  test.runIf(process.platform === 'linux')('kills the child processes of a worker that has exited', async () => {
    const body = "record({ pid: require('child_process').spawn('sleep', ['60']).pid }); process.exit()";
    const { records } = await runScript(body, 30_000);
    const [{ pid }] = records;
    expect(pid).toBeGreaterThan(0);
    const isRunning = () => {
      try {
        return !readFileSync(`/proc/${pid}/stat`, 'utf8').includes(') Z ');
      } catch (error) {
        if (error.code !== 'ENOENT' && error.code !== 'ESRCH') throw error;
        return false;
      }
    };
    await expect.poll(isRunning).toBe(false);
  });
});

describe('runStages', () => {
  test('runs untimed stages concurrently in dependency order, and timed stages sequentially', async () => {
    const [running, finished, overlaps] = [new Set(), new Set(), new Map()];
    await runStages(STAGES, 4, async ({ name, dependsOn, runsAfter }) => {
      expect([...finished]).toEqual(expect.arrayContaining([dependsOn, runsAfter].filter(Boolean)));
      running.add(name);
      await setImmediate();
      overlaps.set(name, running.size);
      running.delete(name);
      finished.add(name);
    });
    expect(finished.size).toBe(STAGES.length);
    expect(Math.max(...overlaps.values())).toBe(4);
    expect(new Set(STAGES.filter(({ isTimed }) => isTimed).map(({ name }) => overlaps.get(name)))).toEqual(
      new Set([1]),
    );
  });

  test.each([
    [16, 'A GPU, 81559 MiB, 580.1', 7],
    [64, 'A GPU, 24564 MiB, 580.1', 2],
    [8, undefined, 4],
  ])('with %i cores and %s runs %i stages concurrently', (coreCount, gpu, concurrency) => {
    expect(getConcurrency(coreCount, gpu)).toBe(concurrency);
  });
});

test('writeRandomCheckpoint writes identical files with one worker and with three', () => {
  const { config, options } = FAMILY_MODELS.find((model) => model.options.shardBytes);
  const [singleWorker, multiWorker] = [1, 3].map((count) => {
    const directory = createTempDirectory();
    for (let index = 0; index < count; index++) {
      writeRandomCheckpoint(directory, config, { ...options, worker: { index, count } });
    }
    return readdirSync(directory).map((file) => [file, readFileSync(join(directory, file), 'base64')]);
  });
  expect(multiWorker).toEqual(singleWorker);
});

describe('checkKernelSet for the fused kernels', () => {
  const FAILURE_NOTE = 'A variant failed the self-test: a wrong value.';
  function checkStartup(kernels, note, device = 'cuda') {
    const records = [];
    const description = parseStartupLines([
      `Device   ${device}, bf16, ${kernels} kernels, 1 thread`,
      `Note     ${note}`,
    ]);
    checkKernelSet({ device: 'cuda', record: (entry) => records.push(entry) }, description, FUSED, 'llama');
    return records;
  }

  test('records no error if they are in use', () =>
    expect(checkStartup('fused', 'A variant passed the self-test.')).toEqual([]));

  test('records an error after a fallback to a simpler variant', () => {
    expect(checkStartup('fused', FAILURE_NOTE)).toEqual([{ error: `llama: ${FAILURE_NOTE}` }]);
  });

  test('throws on other kernels or on the CPU', () => {
    expect(() => checkStartup('ONNX Runtime', FAILURE_NOTE)).toThrow(
      `got ONNX Runtime kernels on cuda. ${FAILURE_NOTE}`,
    );
    expect(() => checkStartup('avx2', '', 'cpu')).toThrow('got cpu');
  });
});

describe('computeTopKl', () => {
  const createLogits = (key) => createSeededFractions(key, 200).map((fraction) => 20 * fraction);
  function createRow(logits) {
    const entries = [...logSoftmax(logits).entries()].sort((a, b) => b[1] - a[1]);
    return Object.fromEntries(entries.slice(0, TOP_LOGPROB_COUNT));
  }
  const expected = createLogits('expected');

  test.each([0.01, 1])('is a close lower bound on the full KL, with noise of scale %d', (scale) => {
    const actual = createLogits('noise').map((noise, token) => expected[token] + scale * noise);
    const ratio = computeTopKl(createRow(expected), createRow(actual)) / computeMeanKl([expected], [actual]);
    expect(ratio).toBeLessThanOrEqual(1);
    expect(ratio).toBeGreaterThan(0.25);
  });

  test('is large for peaked rows with no token in common, and NaN for a null logprob', () => {
    const [row, reversed] = [5, -5].map((scale) => createRow(expected.map((logit) => scale * logit)));
    expect(computeTopKl(row, reversed)).toBeGreaterThan(1);
    expect(computeTopKl(row, { ...row, [Object.keys(row)[0]]: null })).toBeNaN();
  });
});

describe('buildReport', () => {
  const createReport = (settings, ...records) =>
    buildReport({ device: 'cuda', sizes: FULL_SIZES, ...settings }, [{ name: 'parity', status: 'finished', records }]);
  const gpu = 'A GPU';

  function createResult(name, measurement, size = 'large') {
    const server = { name, medianMs: 100, roundsMs: [100], faults: [], outputHash: 'a', ...measurement };
    return { workload: { size, row: { workload: 'one-stream', metric: 'total', server } } };
  }

  test('compares each server with the default server of the same checkpoint, except after a fault', () => {
    const { speed } = createReport(
      { gpu },
      createResult('speed-small', { medianMs: 10 }, 'small'),
      createResult('speed-large'),
      createResult('no-invariance', { medianMs: 50, faults: ['too short'] }),
      createResult('peer', { medianMs: 250, outputHash: 'b' }),
    );
    expect(
      speed.map(({ server, defaultSpeedup, hasDefaultOutput }) => [server, defaultSpeedup, hasDefaultOutput]),
    ).toEqual([
      ['speed-small', undefined, undefined],
      ['speed-large', undefined, undefined],
      ['no-invariance', undefined, true],
      ['peer', 2.5, false],
    ]);
  });

  test.each([
    ['no-speculation', { changedResponses: 0 }, true, true],
    ['no-speculation', { changedResponses: 1 }, true, false],
    ['no-speculation', { outputHash: 'b' }, true, false],
    ['no-speculation', { outputHash: 'b' }, false, true],
    ['no-invariance', { changedResponses: 1, outputHash: 'b' }, true, true],
    ['peer', { changedResponses: 1, outputHash: 'b' }, true, true],
  ])('with %s at %o and isBatchInvariant %s, sets passed to %s', (name, measurement, isBatchInvariant, passed) => {
    const records = [createResult('speed-large'), createResult(name, measurement)];
    expect(createReport({ gpu, isBatchInvariant }, ...records).passed).toBe(passed);
  });

  test.each([
    [{ worstKl: 1, percentileKl: KL_BOUND }, true],
    [{ worstKl: 1, percentileKl: 2 * KL_BOUND }, false],
    [{ worstKl: null, percentileKl: 0 }, false],
  ])('evaluates a mixture of experts with %o by its percentile', (comparison, passed) => {
    expect(createReport({ gpu }, { comparison }).passed).toBe(passed);
  });

  test('a roofline is the longer of the memory time and the arithmetic time', () => {
    const kernels = [1e6, 1e10].map((flops) => ({ kernel: { microseconds: 500, bytes: 4e6, flops } }));
    const report = createReport({ gpu }, { copyBytesPerSecond: 2e12 }, { peakTeraflops: 500 }, ...kernels);
    expect(report.kernels.map(({ rooflineMicroseconds }) => rooflineMicroseconds)).toEqual([2, 20]);
  });

  test.each([null, 2 * KL_BOUND])('fails on a KL of %s', (worstKl) => {
    const report = createReport({ gpu }, { comparison: { model: 'llama', worstKl, largestDifference: worstKl } });
    expect(report.passed).toBe(false);
    expect(renderMarkdown(report)).toMatch(/llama.*missed/);
  });
});

test.runIf(process.platform === 'linux')('a profile groups CUPTI records by kernel and grid, slowest first', () => {
  const library = buildCuptiStub(createTempDirectory());
  const failStep = () => {
    throw new Error('step failed');
  };
  expect(() => requireAddon().traceCuda(library, failStep)).toThrow('step failed');
  expect(
    summarizeActivities(
      requireAddon().traceCuda(library, () => {}),
      2,
    ),
  ).toEqual([
    { name: 'gemm<128> [8, 2, 1]', launchCount: 1, microseconds: 5 },
    { name: 'gemm<128> [4, 2, 1]', launchCount: 0.5, microseconds: 2 },
    { name: 'memcpy', launchCount: 0.5, microseconds: 1 },
    { name: 'f [1, 1, 1]', launchCount: 0.5, microseconds: 0.5 },
  ]);
});

test('computeIdleFraction uses only valid samples whose window is inside the interval', () => {
  const samples = [0, 0.5, 1, Number.NaN, 0].map((utilization, index) => ({ timeMs: 500 + 1000 * index, utilization }));
  expect(computeIdleFraction(samples, 0, 4000)).toBe(0.25);
  expect(computeIdleFraction(samples, 0, 900)).toBeUndefined();
});

test('describeGpu and monitorGpu parse the output of nvidia-smi', async () => {
  const directory = createTempDirectory();
  const script = '#!/bin/sh\ncase $2 in *name*) echo "A GPU, 1 MiB" ;; *) echo "75 %"; echo "[N/A]" ;; esac\n';
  writeFileSync(join(directory, 'nvidia-smi'), script, { mode: 0o755 });
  vi.stubEnv('PATH', directory);
  onTestFinished(() => vi.unstubAllEnvs());
  expect(describeGpu()).toBe('A GPU, 1 MiB');
  using monitor = monitorGpu();
  await expect.poll(() => monitor.getIdleFraction(-Infinity, Infinity)).toBe(0.25);
});

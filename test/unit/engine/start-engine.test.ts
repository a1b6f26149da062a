import { fileURLToPath } from 'node:url';
import { describe, expect, it, onTestFinished } from 'vitest';
import { SetupError } from '../../../src/common/errors.ts';
import { startEngine } from '../../../src/engine/start-engine.ts';
import { createEngineRequest, trackRequest } from '../../support/local-engine.ts';
import { writeTinyCheckpoint } from '../../support/tiny-models.ts';

async function startTestEngine(moduleName, runner, options) {
  const runnerModule = fileURLToPath(new URL(`../../support/${moduleName}.ts`, import.meta.url));
  const started = await startEngine({
    runner,
    runnerModule,
    prefixCache: true,
    speculation: false,
    maxQueue: 8,
    ...options,
  });
  onTestFinished(() => started.engine.close());
  return started.engine;
}

const startFaultyEngine = (fault) => startTestEngine('engine/faulty-runner', { fault });
const prompt = Array.from({ length: 40 }, (_, index) => index % 7);

describe('the engine on its own thread', () => {
  it('generates, reuses prefixes, reports statistics and resets the cache', async () => {
    const engine = await startTestEngine('scripted-runner', { script: [5, 6, 7], endToken: 1 });
    const runRequest = () => trackRequest(engine, createEngineRequest(prompt, { stopTokenIds: [1] })).done;
    expect(await runRequest()).toMatchObject({ cachedTokens: 0, tokens: [[5, 6, 7, 1]], reasons: ['stop'] });
    expect(await runRequest()).toMatchObject({ cachedTokens: 39, tokens: [[5, 6, 7, 1]] });
    expect(engine.getStats()).toMatchObject({ promptTokens: 80, reusedTokens: 39, computedTokens: 41, activePages: 0 });
    await engine.resetCache();
    expect(engine.getStats().cachedPages).toBe(0);
    expect((await runRequest()).cachedTokens).toBe(0);
    expect(process.env.ORT_DISABLE_TELEMETRY).toBe('1');
  });

  it('reports the progress of the load before it is ready', async () => {
    const reports = [];
    const runner = { directory: writeTinyCheckpoint('llama'), device: 'cpu', kvTokens: 1024 };
    await startTestEngine('', runner, { runnerModule: undefined, onLoadProgress: (report) => reports.push(report) });
    const doneBytes = reports.map((report) => report.doneBytes);
    expect(new Set(doneBytes).size).toBeGreaterThan(10);
    expect(doneBytes).toEqual(doneBytes.toSorted((a, b) => a - b));
    expect([doneBytes[0], doneBytes.at(-1)]).toEqual([0, reports[0].totalBytes]);
  });

  it('expires a lease while idle', async () => {
    const engine = await startTestEngine('scripted-runner', {});
    await trackRequest(
      engine,
      createEngineRequest(prompt, { leases: [{ tokenCount: 40, ttlMs: Infinity, name: 'doc' }] }),
    ).done;
    expect(await engine.listLeases()).toMatchObject([{ id: 'doc', expiresAtMs: Infinity }]);
    await engine.renewLease('', 'doc', 50);
    await expect.poll(() => engine.getStats().liveLeases).toBe(0);
  });

  it('runs at most 16 steps per iteration of the event loop that reads its outputs', async () => {
    const engine = await startTestEngine('scripted-runner', {});
    const result = trackRequest(engine, createEngineRequest([1], { maxTokens: 500 }));
    while (result.reasons.length === 0) {
      const receivedCount = result.tokens[0].length;
      await new Promise(setImmediate);
      expect(result.tokens[0].length - receivedCount).toBeLessThanOrEqual(16);
    }
  });

  it('handles commands between steps, and fails open requests when closed', async () => {
    const engine = await startTestEngine('scripted-runner', { delayMs: 5 });
    const [canceled, openRequest] = [1, 2].map((token) =>
      trackRequest(engine, createEngineRequest([token], { maxTokens: 4000 })),
    );
    await expect.poll(() => engine.getStats().runningSequences).toBe(2);
    canceled.handle.cancel();
    const receivedCount = canceled.events.length;
    await expect.poll(() => engine.getStats().runningSequences).toBe(1);
    await engine.close();
    expect(canceled.events).toHaveLength(receivedCount);
    expect(openRequest.failure).toMatch(/shutting down/);
  });

  it.each([true, false])('drafts only if speculation is true (%s)', async (speculation) => {
    const engine = await startTestEngine('fake-runner', {}, { speculation });
    for (const _ of [1, 2]) await trackRequest(engine, createEngineRequest(prompt)).done;
    expect(engine.getStats().acceptedDraftTokens > 0).toBe(speculation);
  });

  it('distinguishes a SetupError from another error and from a thread exit', async () => {
    await expect(startFaultyEngine('setup')).rejects.toStrictEqual(new SetupError('The weights are missing.'));
    await expect(startFaultyEngine('bug')).rejects.toBeInstanceOf(TypeError);
    await expect(startFaultyEngine('exit')).rejects.toThrow(/exited with code 3/);
  });

  it.each([
    ['setup', new SetupError('The weights are missing.')],
    ['bug', new TypeError('Unexpected failure.')],
  ])('reports the cause (%s) when the thread exits before the event loop runs', async (fault, expected) => {
    const exitFlag = new Int32Array(new SharedArrayBuffer(4));
    const starting = startTestEngine('engine/faulty-runner', { fault, exitFlag });
    expect(Atomics.wait(exitFlag, 0, 0, 30_000)).not.toBe('timed-out');
    // Stay blocked through the thread's teardown, so that its last message and its exit are emitted in one tick.
    Atomics.wait(exitFlag, 0, 1, 300);
    await expect(starting).rejects.toMatchObject({ name: expected.name, message: expected.message });
  });

  it('fails open and later requests when its thread exits', async () => {
    const engine = await startFaultyEngine('exit in a step');
    const result = trackRequest(engine, createEngineRequest(prompt));
    expect((await engine.crashed).message).toMatch(/exited with code 3/);
    expect(result.failure).toMatch(/engine stopped/);
    expect(() => trackRequest(engine, createEngineRequest(prompt))).toThrow(
      expect.objectContaining({ code: 'engine_failed' }),
    );
  });
});

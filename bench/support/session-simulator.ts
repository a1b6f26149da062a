// Runs conversations through the real engine core on a virtual clock, which a cost model advances after each step.

import { EngineCore, type EngineCoreOptions } from '../../src/engine/engine-core.ts';
import type { KvConnector } from '../../src/engine/kv-connector/kv-connector.ts';
import { forEachEvent } from '../../src/engine/protocol.ts';
import { KvCacheManager, type KvCacheOptions } from '../../src/kv-cache/kv-cache-manager.ts';
import type { ModelRunnerInput, RunnerLimits } from '../../src/runner/runner.ts';
import type { Conversation } from '../../src/tools/bench/conversation.ts';
import { createSeededTokens } from '../../src/tools/bench/seeded-random.ts';
import { createEngineRequest } from './engine-requests.ts';
import { loadRunner } from './null-runner.ts';

/** A step takes the sum of these costs. Attention costs are per position of a sequence's context. */
export interface DeviceModel {
  readonly limits: Partial<RunnerLimits> & Pick<RunnerLimits, 'pageSize'>;
  readonly stepMs: number;
  readonly tokenMs: number;
  readonly attentionMsPerToken: number;
  readonly attentionMsPerSequence: number;
}

/** Fitted to SmolLM2-135M's step times on two cores, in docs/performance.md. */
export const CPU_DEVICE: DeviceModel = {
  limits: { pageSize: 128, maxBatchTokens: 512 },
  stepMs: 5.5,
  tokenMs: 1.25,
  attentionMsPerToken: 4.3e-4,
  attentionMsPerSequence: 5e-4,
};

/** An estimate for an 8B model, from an H100's memory bandwidth and FLOP/s. */
export const GPU_DEVICE: DeviceModel = {
  limits: { pageSize: 64, maxBatchTokens: 2048 },
  stepMs: 6,
  tokenMs: 0.025,
  attentionMsPerToken: 1e-6,
  attentionMsPerSequence: 4.4e-5,
};

export interface SimulatedSession {
  readonly turns: Conversation;
  /** Without it, the session starts once fewer than `concurrency` such sessions are open. */
  readonly arrivalMs?: number;
  readonly tenant?: string;
  readonly priority?: number;
}

export interface SimulationOptions extends Pick<KvCacheOptions, 'eviction'>, Pick<EngineCoreOptions, 'admission'> {
  readonly device: DeviceModel;
  readonly poolTokens: number;
  readonly concurrency?: number;
  readonly createConnector?: (kvCache: KvCacheManager) => KvConnector;
}

export interface SimulatedRequest {
  readonly session: SimulatedSession;
  readonly promptTokens: number;
  readonly arrivalMs: number;
  cachedTokens: number;
  ttftMs?: number;
  finishMs: number;
}

interface Client {
  readonly session: SimulatedSession;
  turnIndex: number;
  tokens: Int32Array;
  dueMs: number;
}

/** It has no state between steps, so all simulations share it. */
const { runner } = loadRunner();

function getStepMs(device: DeviceModel, { sequences }: ModelRunnerInput): number {
  let stepMs = device.stepMs;
  for (const { tokens, position } of sequences) {
    const attentionMs = device.attentionMsPerToken * (position + tokens.length / 2);
    stepMs += tokens.length * (device.tokenMs + attentionMs) + device.attentionMsPerSequence * position;
  }
  return stepMs;
}

function appendSegment(client: Client, key: string, tokenCount: number): void {
  const tokens = new Int32Array(client.tokens.length + tokenCount);
  tokens.set(client.tokens);
  tokens.set(createSeededTokens(key, tokenCount), client.tokens.length);
  client.tokens = tokens;
}

function createCore(
  { device, poolTokens, eviction, admission, createConnector }: SimulationOptions,
  clock: { nowMs: number },
) {
  const pageCount = Math.floor(poolTokens / device.limits.pageSize);
  const limits = { ...runner.limits, ...device.limits, pageCount, maxModelLength: poolTokens };
  const submit = (input: ModelRunnerInput) => {
    clock.nowMs += getStepMs(device, input);
    runner.submit(input);
  };
  const getTimeMs = () => clock.nowMs;
  const kvCache = new KvCacheManager(limits, { prefixCache: true, eviction }, getTimeMs);
  return new EngineCore(
    { ...runner, limits, submit },
    kvCache,
    { speculation: false, admission },
    createConnector?.(kvCache),
    getTimeMs,
  );
}

/** Sends each session's turns as `reprise bench --api tokens` does. */
export function simulateSessions(sessions: readonly SimulatedSession[], options: SimulationOptions) {
  const clock = { nowMs: 0 };
  const core = createCore(options, clock);
  const createClient = (session: SimulatedSession): Client => {
    return { session, turnIndex: 0, tokens: new Int32Array(), dueMs: session.arrivalMs ?? clock.nowMs };
  };
  const backlog = sessions.filter(({ arrivalMs }) => arrivalMs === undefined);
  const openLoopSessions = sessions.filter(({ arrivalMs }) => arrivalMs !== undefined);
  const idleClients = new Set(
    [...backlog.splice(0, options.concurrency ?? Infinity), ...openLoopSessions].map(createClient),
  );
  const requests: SimulatedRequest[] = [];
  const clientsByRequest: Client[] = [];

  function submitTurn(client: Client): void {
    const { session, dueMs } = client;
    const { segments, outputTokens } = session.turns[client.turnIndex]!;
    for (const { key, tokenCount } of segments) appendSegment(client, key, tokenCount);
    const { tenant, priority } = session;
    const request = { ...createEngineRequest(client.tokens, outputTokens), tenant, priority };
    core.handleCommand({ type: 'submit', id: requests.length, request });
    requests.push({ session, promptTokens: client.tokens.length, arrivalMs: dueMs, cachedTokens: 0, finishMs: 0 });
    clientsByRequest.push(client);
    idleClients.delete(client);
  }

  function finishTurn(client: Client): void {
    const { turns, arrivalMs } = client.session;
    const { segments, outputTokens } = turns[client.turnIndex++]!;
    const nextTurn = turns[client.turnIndex];
    if (nextTurn) {
      appendSegment(client, `${segments.at(-1)!.key}/reply`, outputTokens);
      client.dueMs = clock.nowMs + (nextTurn.thinkTimeMs ?? 0);
      idleClients.add(client);
    } else if (arrivalMs === undefined && backlog.length > 0) {
      idleClients.add(createClient(backlog.shift()!));
    }
  }

  for (;;) {
    for (const client of idleClients) if (client.dueMs <= clock.nowMs) submitTurn(client);
    core.step();
    forEachEvent(core.takeOutputs(), (id, event) => {
      const request = requests[id]!;
      if (event.type === 'failed') throw new Error(event.message);
      if (event.type === 'started') request.cachedTokens = event.cachedTokens;
      if (event.type === 'token') request.ttftMs ??= clock.nowMs - request.arrivalMs;
      if (event.type !== 'finished') return;
      request.finishMs = clock.nowMs;
      finishTurn(clientsByRequest[id]!);
    });
    if (core.hasWork) continue;
    const dueTimesMs = Array.from(idleClients, ({ dueMs }) => dueMs);
    const wakeMs = Math.min(clock.nowMs + (core.getWakeDelayMs() ?? Infinity), ...dueTimesMs);
    if (wakeMs === Infinity) return { requests, heldCount: core.getStats().heldRequests };
    clock.nowMs = Math.max(clock.nowMs, wakeMs);
  }
}

export function summarizeRequests(requests: readonly SimulatedRequest[]) {
  const sumBy = (getValue: (request: SimulatedRequest) => number) =>
    requests.reduce((sum, request) => sum + getValue(request), 0);
  const ttftsMs = Float64Array.from(requests, ({ ttftMs }) => ttftMs ?? Infinity).sort();
  return {
    totalMs: Math.max(...requests.map(({ finishMs }) => finishMs)),
    hitRate: sumBy(({ cachedTokens }) => cachedTokens) / sumBy(({ promptTokens }) => promptTokens),
    meanLatencyMs: sumBy(({ finishMs, arrivalMs }) => finishMs - arrivalMs) / requests.length,
    medianTtftMs: ttftsMs[ttftsMs.length >> 1]!,
    maxTtftMs: ttftsMs.at(-1)!,
  };
}

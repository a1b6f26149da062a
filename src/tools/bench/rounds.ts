import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import autocannon from 'autocannon';
import { SetupError } from '../../common/errors.ts';
import type { StreamingClient, TimedCompletion } from './client.ts';
import { type Conversation, type PromptSegment, renderPrompt } from './conversation.ts';
import type { HttpWorkload, LoadPattern, PromptWorkload } from './workloads.ts';

export interface RequestSample extends TimedCompletion {
  /** Identifies the request within its round. */
  readonly key: string;
  readonly requestedTokens: number;
}

/** One timed pass of a workload on one server. */
export interface RoundResult {
  readonly totalMs: number;
  readonly clientCpuMs: number;
  readonly latenciesMs: readonly number[];
  /** Empty for an `HttpWorkload`. */
  readonly samples: readonly RequestSample[];
  readonly warmUpSamples?: readonly RequestSample[];
  /** Undefined if the server does not report it. */
  readonly acceptedDraftCount?: number;
}

export interface RoundOptions {
  readonly runKey: string;
  readonly roundKey: string;
  readonly vocabSize?: number;
  onProgress(phase: 'warming' | 'timing', completedCount: number, totalCount: number): void;
}

export async function runPromptRound(
  client: StreamingClient,
  workload: PromptWorkload,
  options: RoundOptions,
): Promise<RoundResult> {
  const runPhase = async (phase: 'warming' | 'timing', conversations: readonly Conversation[], load: LoadPattern) => {
    const samples: RequestSample[] = [];
    const totalCount = conversations.flat().length;
    options.onProgress(phase, 0, totalCount);
    await applyLoad(conversations, load, async (conversation, signal) => {
      const history: PromptSegment[] = [];
      for (const { segments, outputTokens, thinkTimeMs } of conversation) {
        if (thinkTimeMs) await sleep(thinkTimeMs, undefined, { signal });
        history.push(...segments);
        const prompt = renderPrompt(history, workload.promptFormat, options.vocabSize);
        const completion = await client.complete(prompt, outputTokens, workload.samplingFields);
        const key = `${history.at(-1)!.key}/reply`;
        history.push({ key, tokenCount: outputTokens, role: 'assistant', text: completion.text });
        samples.push({ ...completion, key, requestedTokens: outputTokens });
        options.onProgress(phase, samples.length, totalCount);
      }
    });
    return samples;
  };

  const { warmUp, timed } = workload.buildConversations(options.runKey, options.roundKey);
  const warmUpSamples = warmUp.length > 0 ? await runPhase('warming', warmUp, { concurrency: warmUp.length }) : [];
  const draftCountBefore = await client.readAcceptedDraftCount();
  const getElapsed = startTimers();
  const samples = await runPhase('timing', timed, workload.load);
  const elapsed = getElapsed();
  const draftCountAfter = await client.readAcceptedDraftCount();
  return {
    ...elapsed,
    samples,
    warmUpSamples,
    latenciesMs: samples.map((sample) => sample.latencyMs),
    acceptedDraftCount:
      draftCountBefore === undefined || draftCountAfter === undefined ? undefined : draftCountAfter - draftCountBefore,
  };
}

async function applyLoad<Job>(
  jobs: readonly Job[],
  load: LoadPattern,
  runJob: (job: Job, signal: AbortSignal) => Promise<void>,
): Promise<void> {
  // After a failure, the timers of later arrivals and turns must not keep the process alive.
  const abortController = new AbortController();
  const { signal } = abortController;
  setMaxListeners(0, signal);
  const queue = jobs.values();
  const runWorker = async () => {
    for (const job of queue) await runJob(job, signal);
  };
  const completions =
    'concurrency' in load
      ? Array.from({ length: load.concurrency }, runWorker)
      : jobs.map((job, index) => sleep(load.arrivalsMs[index], job, { signal }).then(() => runJob(job, signal)));
  await Promise.all(completions).finally(() => abortController.abort());
}

export async function runHttpRound(
  client: StreamingClient,
  { requestCount, connectionCount }: HttpWorkload,
  options: RoundOptions,
): Promise<RoundResult> {
  const url = `${client.baseUrl}/models`;
  const latenciesMs: number[] = [];
  options.onProgress('timing', 0, requestCount);
  const getElapsed = startTimers();
  // autocannon reports at its next tick, so the round's end time is taken from the last response.
  let elapsedAtLastResponse = getElapsed();
  const result = await new Promise<autocannon.Result>((resolve, reject) => {
    const loadOptions = {
      url,
      connections: connectionCount,
      amount: requestCount,
      headers: client.headers,
      bailout: 1,
      sampleInt: 50,
    };
    autocannon({ ...loadOptions, timeout: client.timeoutMs / 1000 }, (error, autocannonResult) =>
      error ? reject(error) : resolve(autocannonResult),
    ).on('response', (_connection, _status, _bytes, latencyMs) => {
      latenciesMs.push(latencyMs);
      elapsedAtLastResponse = getElapsed();
    });
  });
  if (result.errors + result.non2xx > 0) {
    throw new SetupError(
      `${client.name} (${url}): ${result.non2xx} requests rejected, ${result.errors} failed or timed out`,
    );
  }
  options.onProgress('timing', requestCount, requestCount);
  return { ...elapsedAtLastResponse, latenciesMs, samples: [] };
}

function startTimers(): () => Pick<RoundResult, 'totalMs' | 'clientCpuMs'> {
  const startCpuUsage = process.cpuUsage();
  const startMs = performance.now();
  return () => {
    const { user, system } = process.cpuUsage(startCpuUsage);
    return { totalMs: performance.now() - startMs, clientCpuMs: (user + system) / 1000 };
  };
}

import { randomBytes } from 'node:crypto';
import { availableParallelism, cpus } from 'node:os';
import { type Endpoint, StreamingClient } from './client.ts';
import { renderPrompt } from './conversation.ts';
import type { BenchResults, Row } from './results.ts';
import { type RoundOptions, type RoundResult, runHttpRound, runPromptRound } from './rounds.ts';
import { getRoundMetricMs, summarizeRounds } from './summary.ts';
import { selectWorkloads, type Workload, type WorkloadInfo, type WorkloadOptions } from './workloads.ts';

export interface BenchOptions extends WorkloadOptions {
  readonly server: Endpoint;
  readonly baseline?: Endpoint;
  readonly repeats?: number;
  /** Part of every prompt's seed. Random by default, so that no prompt is cached from an earlier run. */
  readonly runId?: string;
  readonly vocabSize?: number;
  readonly timeoutMs?: number;
  onProgress?(progress: BenchProgress): void;
  /** Called as each row completes, so that the caller can keep it if a later workload fails. */
  onRow?(row: Row): void;
}

export type BenchProgress = {
  readonly info: WorkloadInfo;
  readonly server: string;
  /** 1-based, across all workloads and servers. */
  readonly round: number;
  readonly roundCount: number;
} & (
  | { readonly phase: 'warming' | 'timing'; readonly completedCount: number; readonly totalCount: number }
  | { readonly phase: 'finished'; readonly metricMs: number }
);

/** Runs each workload on `server` and `baseline` alternately. Rejects with a `SetupError` if a request fails. */
export async function runBench(options: BenchOptions): Promise<BenchResults> {
  const { repeats = 3, seed = 1, runId = randomBytes(4).toString('hex'), vocabSize } = options;
  const workloads = await selectWorkloads({ ...options, seed });
  const endpoints = options.baseline ? [options.server, options.baseline] : [options.server];
  const clients = endpoints.map((endpoint) => new StreamingClient(endpoint, options.timeoutMs));
  const clientMachine = `${cpus()[0]?.model.trim() ?? process.arch}, ${availableParallelism()} cores`;
  const roundCount = workloads.length * repeats * clients.length;
  let round = 0;

  const measureWorkload = async (workload: Workload): Promise<Row> => {
    const { info } = workload;
    const startedAt = new Date().toISOString();
    const servers = clients.map((client) => ({ client, rounds: [] as RoundResult[] }));
    for (let repeat = 0; repeat < repeats; repeat++) {
      // The order alternates between repeats, so that drift in machine speed affects both servers equally.
      for (const { client, rounds } of repeat % 2 === 0 ? servers : servers.toReversed()) {
        const progressBase = { info, server: client.name, round: ++round, roundCount };
        const runKey = `${seed}/${runId}/${info.workload}/${info.description}`;
        const result = await runRound(client, workload, {
          runKey,
          roundKey: `${runKey}/${repeat}`,
          vocabSize,
          onProgress: (phase, completedCount, totalCount) =>
            options.onProgress?.({ ...progressBase, phase, completedCount, totalCount }),
        });
        rounds.push(result);
        options.onProgress?.({ ...progressBase, phase: 'finished', metricMs: getRoundMetricMs(result, info.metric) });
      }
    }
    const [server, baseline] = servers.map(({ client: { name, baseUrl, model }, rounds }) => ({
      name,
      url: baseUrl,
      model: model!,
      ...summarizeRounds(workload, rounds),
    }));
    const api = workload.kind === 'prompts' ? workload.promptFormat : undefined;
    return { ...info, api, seed, runId, startedAt, clientMachine, server: server!, peer: baseline };
  };

  try {
    for (const client of clients) await client.resolveModel();
    for (const client of clients) await warmUpServer(client, workloads, `${seed}/${runId}/wake`, vocabSize);
    const rows: Row[] = [];
    for (const workload of workloads) {
      const row = await measureWorkload(workload);
      rows.push(row);
      options.onRow?.(row);
    }
    return { version: 1, rows };
  } finally {
    await Promise.all(clients.map((client) => client.close()));
  }
}

function runRound(client: StreamingClient, workload: Workload, options: RoundOptions): Promise<RoundResult> {
  return workload.kind === 'http' ? runHttpRound(client, workload, options) : runPromptRound(client, workload, options);
}

/** Sends one untimed request per prompt format and sampling mode, to absorb one-time costs and to fail early. */
async function warmUpServer(client: StreamingClient, workloads: readonly Workload[], key: string, vocabSize?: number) {
  const promptWorkloads = workloads.filter((workload) => workload.kind === 'prompts');
  const byMode = new Map(
    promptWorkloads.map((each) => [JSON.stringify([each.promptFormat, each.samplingFields]), each]),
  );
  for (const { promptFormat, samplingFields } of byMode.values()) {
    const prompt = renderPrompt([{ key, tokenCount: 32, role: 'user' }], promptFormat, vocabSize);
    await client.complete(prompt, 8, samplingFields);
  }
}

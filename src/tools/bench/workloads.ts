import { SetupError } from '../../common/errors.ts';
import { formatCount, pluralize } from '../../common/format.ts';
import { readMooncakeTrace, TRACE_BLOCK_TOKENS } from '../../observability/trace/mooncake.ts';
import { buildAgentSessions, countSessionTokens } from './agent-sessions.ts';
import type { SamplingFields } from './client.ts';
import type { Conversation, PromptFormat, PromptSegment } from './conversation.ts';
import type { Row } from './results.ts';
import { createPoissonArrivalsMs } from './seeded-random.ts';
import { SUITES, type SuiteEntry, shrinkEntry, type WorkloadShape } from './suites.ts';

export interface WorkloadOptions {
  readonly suite?: keyof typeof SUITES;
  /** Names from any suite, `http`, `trace` or `agent-sessions`. */
  readonly workload?: readonly string[];
  readonly api?: PromptFormat;
  readonly seed?: number;
  readonly concurrency?: number;
  /** Poisson arrivals per second. Selects an open loop. */
  readonly rate?: number;
  readonly requests?: number;
  readonly prefixTokens?: readonly number[];
  readonly newTokens?: number;
  readonly outputTokens?: number;
  /** Divides the sizes of the suites' workloads. The other size options take precedence. */
  readonly shrink?: number;
  /** The server's KV capacity, which sizes `agent-sessions`. */
  readonly poolTokens?: number;
  /** The median think time of `agent-sessions`, in seconds. */
  readonly thinkTime?: number;
  readonly trace?: string;
  readonly traceShrink?: number;
  readonly traceSpeed?: number;
}

/** A closed loop keeps `concurrency` conversations in flight. An open loop starts each at its time in `arrivalsMs`. */
export type LoadPattern = { readonly concurrency: number } | { readonly arrivalsMs: readonly number[] };

export type WorkloadInfo = Pick<Row, 'workload' | 'variant' | 'title' | 'description' | 'metric' | 'ttftPoint'>;

export interface PromptWorkload {
  readonly kind: 'prompts';
  readonly info: WorkloadInfo;
  readonly promptFormat: PromptFormat;
  readonly load: LoadPattern;
  readonly samplingFields?: SamplingFields;
  /** Whether the warm-up sends the same conversations as the timed phase. */
  readonly isRepeated?: boolean;
  /** Prompt tokens per round that cannot be cached. */
  readonly uncachedTokens: number;
  /** Prompt tokens per request that the warm-up has already sent. */
  readonly warmedTokens: number;
  /** Content seeded by `runKey` is identical in every round. Content seeded by `roundKey` is unique to the round. */
  buildConversations(runKey: string, roundKey: string): { warmUp: Conversation[]; timed: Conversation[] };
}

export interface HttpWorkload {
  readonly kind: 'http';
  readonly info: WorkloadInfo;
  readonly requestCount: number;
  readonly connectionCount: number;
}

export type Workload = PromptWorkload | HttpWorkload;

/** Long enough to occupy all slots at once on a server with per-slot caches, so that every slot is warmed. */
const WARM_UP_OUTPUT_TOKENS = 8;
/** The histories of the concurrent agent sessions, as a multiple of the pool. */
const WORKING_SET_RATIO = 2;
export const AGENT_SESSIONS_TITLE = 'Agents that exceed the KV cache';

export async function selectWorkloads(options: WorkloadOptions): Promise<Workload[]> {
  const entries = Object.values(SUITES)
    .flat()
    .map((entry) => shrinkEntry(entry, options.shrink ?? 1));
  const workloads: Workload[] = [];
  for (const name of new Set(options.workload ?? getDefaultNames(options))) {
    const matches = entries.filter((entry) => entry.name === name);
    if (name === 'http') workloads.push(createHttpWorkload(options));
    else if (name === 'trace') workloads.push(await createTraceWorkload(options));
    else if (name === 'agent-sessions') workloads.push(createAgentWorkload(options));
    else if (matches.length > 0)
      workloads.push(...matches.flatMap((entry) => createSyntheticWorkloads(entry, options)));
    else {
      const knownNames = [...new Set(entries.map((entry) => entry.name)), 'http', 'trace', 'agent-sessions'];
      throw new SetupError(`Unknown --workload "${name}". Expected one of: ${knownNames.join(', ')}.`);
    }
  }
  return workloads;
}

function getDefaultNames({ suite, trace }: WorkloadOptions): string[] {
  const selectedSuite = suite ?? (trace ? undefined : 'standard');
  const names = selectedSuite ? SUITES[selectedSuite].map((entry) => entry.name) : [];
  return [...names, ...(selectedSuite === 'standard' ? ['http'] : []), ...(trace ? ['trace'] : [])];
}

function selectLoad(
  options: WorkloadOptions,
  conversationCount: number,
  defaultLoad: LoadPattern,
): { load: LoadPattern; loadDescription: string } {
  const { rate, concurrency, seed } = options;
  if (rate) {
    const arrivalsMs = createPoissonArrivalsMs(`${seed}/arrivals`, conversationCount, rate);
    return { load: { arrivalsMs }, loadDescription: `Poisson at ${rate} a second` };
  }
  const load = concurrency ? { concurrency } : defaultLoad;
  if ('arrivalsMs' in load) return { load, loadDescription: `at ${options.traceSpeed ?? 1}x the recorded pace` };
  const effectiveConcurrency = Math.min(load.concurrency, conversationCount);
  return { load: { concurrency: effectiveConcurrency }, loadDescription: `${effectiveConcurrency} at once` };
}

/** In an open loop the arrival times determine a round's duration, so latency is compared instead. */
const getMetric = (load: LoadPattern) => ('arrivalsMs' in load ? 'latency' : 'total');

function createSyntheticWorkloads(entry: SuiteEntry, options: WorkloadOptions): PromptWorkload[] {
  const conversationCount = options.requests ?? entry.shape.conversationCount;
  const prefixCount = Math.min(entry.shape.prefixCount, conversationCount);
  const prefixLengths =
    prefixCount === 0 ? [0] : (options.prefixTokens ?? entry.prefixSweep ?? [entry.shape.prefixTokens]);
  const { newTokens = entry.shape.newTokens, outputTokens = entry.shape.outputTokens } = options;
  const { load, loadDescription } = selectLoad(options, conversationCount, { concurrency: entry.shape.concurrency });
  const concurrency = 'concurrency' in load ? load.concurrency : entry.shape.concurrency;
  const measuresTtft = entry.shape.outputTokens === 1;

  return prefixLengths.map((prefixTokens) => {
    const shape = {
      ...entry.shape,
      conversationCount,
      prefixCount,
      prefixTokens,
      newTokens,
      outputTokens,
      concurrency,
    };
    const coldTokens =
      (shape.isWarm ? 0 : prefixCount * prefixTokens) + conversationCount * shape.turnCount * newTokens;
    return {
      kind: 'prompts',
      info: {
        workload: entry.name,
        variant:
          entry.prefixSweep || prefixLengths.length > 1
            ? `${shape.isWarm ? 'warm' : 'cold'} ${prefixTokens}`
            : undefined,
        title: entry.title,
        description: describeShape(shape, loadDescription),
        metric: measuresTtft ? 'ttft' : getMetric(load),
        ttftPoint: measuresTtft ? { prefixTokens, warm: shape.isWarm } : undefined,
      },
      promptFormat: options.api ?? entry.promptFormat,
      load,
      samplingFields: entry.samplingFields,
      isRepeated: shape.isRepeated,
      uncachedTokens: shape.isRepeated ? 0 : coldTokens,
      warmedTokens: shape.isWarm ? prefixTokens : 0,
      buildConversations: (runKey, roundKey) => buildShapeConversations(shape, runKey, roundKey),
    };
  });
}

function describeShape(shape: WorkloadShape, loadDescription: string): string {
  const prefix = `${shape.isWarm ? 'warm' : 'cold'} ${formatCount(shape.prefixTokens)}-token prefix`;
  const parts = [
    shape.turnCount > 1
      ? `${pluralize(shape.conversationCount, 'chat')} of ${shape.turnCount} turns`
      : pluralize(shape.conversationCount, 'request'),
    shape.prefixCount > 0 && pluralize(shape.prefixCount, prefix, `${prefix}es`),
    `${formatCount(shape.newTokens)} new`,
    `${formatCount(shape.outputTokens)} out`,
    shape.conversationCount > 1 && loadDescription,
    shape.isRepeated && 'sent before',
  ];
  return parts.filter(Boolean).join(', ');
}

function buildShapeConversations(shape: WorkloadShape, runKey: string, roundKey: string) {
  const instruction: PromptSegment[] = shape.instruction
    ? [{ key: 'instruction', tokenCount: 0, role: 'user', text: shape.instruction }]
    : [];
  const createConversation = (index: number, label: string, outputTokens: number): Conversation => {
    const key = `${shape.isWarm ? runKey : roundKey}/prefix/${index % shape.prefixCount}`;
    const prefix: PromptSegment[] =
      shape.prefixCount > 0 ? [{ key, tokenCount: shape.prefixTokens, role: shape.prefixRole }] : [];
    return Array.from({ length: shape.turnCount }, (_, turn) => {
      const newSegment: PromptSegment = {
        key: `${roundKey}/${label}/${index}/${turn}`,
        tokenCount: shape.newTokens,
        role: 'user',
      };
      return { segments: [...(turn === 0 ? prefix : []), ...instruction, newSegment], outputTokens };
    });
  };
  const createConversations = (length: number, label: string, outputTokens: number) =>
    Array.from({ length }, (_, index) => createConversation(index, label, outputTokens));
  const warmUpCount = shape.isWarm ? Math.max(shape.prefixCount, shape.concurrency) : 0;
  const timed = createConversations(shape.conversationCount, 'timed', shape.outputTokens);
  return {
    warmUp: shape.isRepeated ? timed : createConversations(warmUpCount, 'warm-up', WARM_UP_OUTPUT_TOKENS),
    timed,
  };
}

function createAgentWorkload(options: WorkloadOptions): PromptWorkload {
  const { poolTokens, concurrency = 8, requests: sessionCount = concurrency, thinkTime = 1 } = options;
  if (!poolTokens) {
    throw new SetupError("The agent-sessions workload needs the size of the server's KV cache: add --pool-tokens N.");
  }
  const { load, loadDescription } = selectLoad(options, sessionCount, { concurrency });
  const historyTokens = Math.round((WORKING_SET_RATIO * poolTokens) / Math.min(concurrency, sessionCount));
  const { newTokens, outputTokens } = options;
  const shape = { sessionCount, historyTokens, thinkTimeMs: 1000 * thinkTime, newTokens, outputTokens };
  const buildSessions = (contentKey: string) => buildAgentSessions(shape, `${options.seed}/sessions`, contentKey);
  const sessions = buildSessions('');
  const longestTokens = sessions.reduce((max, session) => Math.max(max, countSessionTokens(session)), 0);
  if (longestTokens > poolTokens) {
    throw new SetupError(
      `An agent session reaches ${formatCount(longestTokens)} tokens, which exceeds --pool-tokens ${poolTokens}. ` +
        'Raise --concurrency and --requests, or lower --new-tokens and --output-tokens.',
    );
  }
  const turns = sessions.flat();
  const description = [
    `${pluralize(sessionCount, 'session')} of about ${formatCount(historyTokens)} tokens`,
    pluralize(turns.length, 'turn'),
    `${thinkTime} s think time`,
    loadDescription,
  ].join(', ');
  return {
    kind: 'prompts',
    info: { workload: 'agent-sessions', title: AGENT_SESSIONS_TITLE, description, metric: getMetric(load) },
    promptFormat: options.api ?? 'tokens',
    load,
    uncachedTokens: turns.flatMap(({ segments }) => segments).reduce((sum, { tokenCount }) => sum + tokenCount, 0),
    warmedTokens: 0,
    buildConversations: (_runKey, roundKey) => ({ warmUp: [], timed: buildSessions(roundKey) }),
  };
}

async function createTraceWorkload(options: WorkloadOptions): Promise<PromptWorkload> {
  const { trace, traceShrink = 1, traceSpeed = 1 } = options;
  if (!trace) throw new SetupError('The trace workload needs a file: add --trace FILE.');
  const requests = (await readMooncakeTrace(trace)).slice(0, options.requests);
  const arrivalsMs = requests.map(({ arrivalMs }) => (arrivalMs - requests[0]!.arrivalMs) / traceSpeed);
  const { load, loadDescription } = selectLoad(options, requests.length, { arrivalsMs });
  const scaleLength = (tokens: number) => Math.max(1, Math.round(tokens / traceShrink));
  const getBlockTokenCount = (promptTokens: number, index: number) =>
    scaleLength(Math.min(TRACE_BLOCK_TOKENS, promptTokens - index * TRACE_BLOCK_TOKENS));
  const blocks = requests.map(({ blockIds, promptTokens }) =>
    blockIds.map((id, index) => [id, getBlockTokenCount(promptTokens, index)] as const),
  );

  return {
    kind: 'prompts',
    info: {
      workload: 'trace',
      title: 'Trace replay',
      description: `${pluralize(requests.length, 'request')}, lengths divided by ${traceShrink}, ${loadDescription}`,
      metric: getMetric(load),
    },
    promptFormat: options.api ?? 'tokens',
    load,
    uncachedTokens: [...new Map(blocks.flat()).values()].reduce((sum, tokens) => sum + tokens, 0),
    warmedTokens: 0,
    buildConversations: (_runKey, roundKey) => ({
      warmUp: [],
      timed: requests.map((request, index) => [
        {
          segments: blocks[index]!.map(([id, tokenCount]) => ({
            key: `${roundKey}/block/${id}`,
            tokenCount,
            role: 'user',
          })),
          outputTokens: options.outputTokens ?? scaleLength(request.outputTokens),
        },
      ]),
    }),
  };
}

function createHttpWorkload({ requests = 5000, concurrency = 8 }: WorkloadOptions): HttpWorkload {
  const connections = Math.min(concurrency, requests);
  const description = `${pluralize(requests, 'request')} for /v1/models, ${pluralize(connections, 'connection')}`;
  return {
    kind: 'http',
    // Not total time: autocannon drops a request each time that a server closes a connection, so the counts differ.
    info: { workload: 'http', title: 'HTTP layer alone', description, metric: 'latency' },
    requestCount: requests,
    connectionCount: connections,
  };
}

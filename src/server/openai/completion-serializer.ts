import type { FastifyReply } from 'fastify';
import { collectGeneration } from '../../generation/collect-generation.ts';
import type {
  ChoiceEvent,
  CollectedChoice,
  Finish,
  Generation,
  GenerationRequest,
  LogprobEntry,
  Usage,
} from '../../generation/generation.ts';
import type { AppState } from '../http/app-state.ts';
import { handleGeneration } from '../http/handle-generation.ts';
import type { ScalarFields } from '../http/read-body.ts';
import { formatSseFrame, serializeSseFrame } from '../http/sse.ts';
import { formatOpenAiError } from './error.ts';
import type { SamplingFields } from './sampling-fields.ts';

/** The parts of the response format that differ between chat and text completions. */
export interface CompletionFormat {
  readonly idPrefix: string;
  readonly bodyObjectType: string;
  readonly chunkObjectType: string;
  formatChoice(choice: CollectedChoice): object;
  formatDelta(event: ChoiceEvent, isFirst: boolean): object;
  formatLogprobs(logprobs: readonly LogprobEntry[]): object;
}

/** Runs `request` and sends the response, as a stream if `body.stream` is set. */
export function sendCompletion(
  reply: FastifyReply,
  appState: AppState,
  {
    format,
    body,
    request,
  }: { format: CompletionFormat; body: ScalarFields<SamplingFields>; request: GenerationRequest },
): Promise<void> {
  const commonFields = {
    id: `${format.idPrefix}-${reply.request.id}`,
    object: body.stream ? format.chunkObjectType : format.bodyObjectType,
    created: Math.floor(Date.now() / 1000),
    model: appState.model.name,
  };
  const context = { commonFields, format, hasLogprobs: request.topLogprobs !== undefined };
  return handleGeneration(reply, appState, request, {
    id: commonFields.id,
    isStreaming: body.stream === true,
    discardsEvents: true,
    serializeBody: (generation) => buildBody(generation, context),
    serializeStream: (generation) => serializeChunks(generation, context, body.stream_options),
    // SGLang's load generator parses SSE comments as JSON, and vLLM's counts any chunk as the first token.
    formatKeepAliveFrame: () => '\n',
    formatErrorFrame: (error) => formatSseFrame(formatOpenAiError(error)),
  });
}

interface SerializerContext {
  readonly commonFields: object;
  readonly format: CompletionFormat;
  readonly hasLogprobs: boolean;
}

async function buildBody(
  generation: Generation,
  { commonFields, format, hasLogprobs }: SerializerContext,
): Promise<object> {
  const { choices, usage } = await collectGeneration(generation);
  return {
    ...commonFields,
    choices: choices.map((choice, index) => ({
      index,
      ...format.formatChoice(choice),
      logprobs: hasLogprobs ? format.formatLogprobs(choice.logprobs) : null,
      finish_reason: formatFinishReason(choice.finish!),
    })),
    usage: formatUsage(usage),
  };
}

async function* serializeChunks(
  generation: Generation,
  context: SerializerContext,
  options: SamplingFields['stream_options'],
) {
  const { commonFields, format, hasLogprobs } = context;
  const startedChoices = new Set<number>();
  let usage!: Usage;
  for await (const event of generation.events) {
    usage = event.usage;
    if (event.type === 'started') continue;
    const choice = {
      index: event.choiceIndex,
      ...format.formatDelta(event, !startedChoices.has(event.choiceIndex)),
      logprobs: event.type === 'text' && hasLogprobs ? format.formatLogprobs(event.logprobs) : null,
      finish_reason: event.type === 'finished' ? formatFinishReason(event.finish) : null,
    };
    startedChoices.add(event.choiceIndex);
    const cumulativeUsage = options?.continuous_usage_stats ? formatUsage(usage) : null;
    const data = { ...commonFields, choices: [choice], usage: options?.include_usage ? cumulativeUsage : undefined };
    for (const chunk of serializeSseFrame(data)) yield chunk;
  }
  if (options?.include_usage) yield formatSseFrame({ ...commonFields, choices: [], usage: formatUsage(usage) });
  yield 'data: [DONE]\n\n';
}

function formatFinishReason({ reason }: Finish): string {
  return reason === 'length' ? 'length' : reason === 'toolCalls' ? 'tool_calls' : 'stop';
}

function formatUsage({ promptTokens, cachedTokens, cacheWriteTokens, outputTokens, reasoningTokens }: Usage): object {
  return {
    prompt_tokens: promptTokens,
    completion_tokens: outputTokens,
    total_tokens: promptTokens + outputTokens,
    prompt_tokens_details: { cached_tokens: cachedTokens, cache_write_tokens: cacheWriteTokens },
    completion_tokens_details: { reasoning_tokens: reasoningTokens },
  };
}

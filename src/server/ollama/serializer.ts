import { mapLazily } from '../../common/json/json-chunks.ts';
import { toUnparsedJson } from '../../common/json/unparsed-json.ts';
import { accumulateEvent, collectGeneration, createCollectedChoice } from '../../generation/collect-generation.ts';
import type { CollectedChoice, Generation, Usage } from '../../generation/generation.ts';
import type { ChatMessage } from '../../tokenizer/chat.ts';
import { parseToolArguments } from '../../tokenizer/template/template-json.ts';
import type { ApiError } from '../http/api-error.ts';
import type { ResponseSerializer } from '../http/handle-generation.ts';
import { formatNdjsonFrame, NDJSON_FORMAT, serializeNdjsonFrame } from '../http/ndjson.ts';
import { formatTokenLogprob } from '../openai/logprobs.ts';
import { measureDurations } from '../protocol/generation-durations.ts';
import { encodeContext } from './context.ts';

/** All of a choice, or the part of it that one chunk carries. */
type Output = Partial<Readonly<Pick<CollectedChoice, 'text' | 'reasoning' | 'toolCalls'>>> & {
  readonly logprobs?: Readonly<CollectedChoice['logprobs']>;
};

export interface ResponseOptions {
  readonly route: 'chat' | 'generate';
  readonly model: string;
}

export interface SerializerOptions extends ResponseOptions {
  readonly id: string;
  readonly isStreaming: boolean;
  /** On the clock of `performance.now()`. */
  readonly arrivalMs: number;
  /** If set, the last chunk has a `context` with these messages and the response. */
  readonly contextMessages?: readonly ChatMessage[];
}

export function formatOllamaError({ message }: ApiError): object {
  return { error: message };
}

export function toNanoseconds(durationMs: number): number {
  return Math.round(durationMs * 1e6);
}

export function createOllamaSerializer(options: SerializerOptions): ResponseSerializer {
  return {
    id: options.id,
    isStreaming: options.isStreaming,
    buffersToolCalls: true,
    streamFormat: NDJSON_FORMAT,
    async serializeBody(generation) {
      const { choices, usage } = await collectGeneration(generation);
      return { ...formatChunk(choices[0]!, options), ...formatSummary(generation, choices[0]!, usage, options) };
    },
    serializeStream: (generation) => serializeChunks(generation, options),
    // The Python and Go clients fail on a blank line.
    formatKeepAliveFrame: () => formatNdjsonFrame(formatChunk({}, options)),
    formatErrorFrame: (error) => formatNdjsonFrame(formatOllamaError(error)),
  };
}

async function* serializeChunks(generation: Generation, options: SerializerOptions): AsyncIterable<string> {
  const choice = createCollectedChoice();
  let usage!: Usage;
  for await (const event of generation.events) {
    usage = event.usage;
    if (event.type === 'started') continue;
    accumulateEvent(choice, event);
    if (event.type === 'reasoning') yield formatNdjsonFrame(formatChunk({ reasoning: event.text }, options));
    if (event.type === 'text' && (event.text !== '' || event.logprobs.length > 0))
      for (const chunk of serializeNdjsonFrame(formatChunk(event, options))) yield chunk;
  }
  // A call's `arguments` is an object, so it cannot be streamed. Some clients ignore the message of the last chunk.
  const { toolCalls } = choice;
  if (toolCalls.length > 0) yield* serializeNdjsonFrame(formatChunk({ toolCalls }, options));
  yield* serializeNdjsonFrame({ ...formatChunk({}, options), ...formatSummary(generation, choice, usage, options) });
}

export function formatChunk(output: Output, { route, model }: ResponseOptions): object {
  const { text = '', reasoning, toolCalls = [], logprobs = [] } = output;
  const thinking = reasoning || undefined;
  return {
    model,
    created_at: new Date().toISOString(),
    ...(route === 'chat'
      ? { message: { role: 'assistant', ...formatContent(text, toolCalls), thinking } }
      : { response: text, thinking }),
    done: false,
    logprobs: logprobs.length > 0 ? mapLazily(logprobs, formatTokenLogprob) : undefined,
  };
}

/** A call whose arguments are malformed or truncated has no form in `tool_calls`, so it is appended to the content. */
function formatContent(text: string, toolCalls: CollectedChoice['toolCalls']): object {
  const calls: object[] = [];
  let content = text;
  for (const { id, name, argumentsJson } of toolCalls) {
    const parsed = parseToolArguments(argumentsJson);
    if (!parsed) content += `{"name": ${JSON.stringify(name)}, "arguments": ${argumentsJson}}`;
    else calls.push({ id: `call_${id}`, function: { index: calls.length, name, arguments: toUnparsedJson(parsed) } });
  }
  return { content, tool_calls: calls.length > 0 ? calls : undefined };
}

function formatSummary(
  generation: Generation,
  { text, finish }: CollectedChoice,
  usage: Usage,
  { arrivalMs, contextMessages }: SerializerOptions,
): object {
  const { prefillMs, decodeMs } = measureDurations(generation);
  return {
    done: true,
    done_reason: finish!.reason === 'length' ? 'length' : 'stop',
    context: contextMessages && encodeContext([...contextMessages, { role: 'assistant', content: text }]),
    total_duration: toNanoseconds(performance.now() - arrivalMs),
    load_duration: 0,
    prompt_eval_count: usage.promptTokens,
    prompt_eval_cached_count: usage.cachedTokens,
    prompt_eval_duration: toNanoseconds(prefillMs),
    eval_count: usage.outputTokens,
    eval_duration: toNanoseconds(decodeMs),
  };
}

import Type, { type Static } from 'typebox';
import { isJsonObject } from '../../common/json/json-file.ts';
import { collectGeneration } from '../../generation/collect-generation.ts';
import type { Finish, Generation, Usage } from '../../generation/generation.ts';
import type { App, AppState } from '../http/app-state.ts';
import { handleGeneration, type ResponseSerializer } from '../http/handle-generation.ts';
import { readBody } from '../http/read-body.ts';
import { formatSseFrame } from '../http/sse.ts';
import { measureDurations } from '../protocol/generation-durations.ts';
import { Count, describeStreamableResponse } from '../protocol/response-schema.ts';
import { AnyObject, stringEnum } from '../protocol/schema.ts';
import { formatOpenAiError } from './error.ts';
import { INFILL_READER, InfillBody } from './infill-request.ts';
import { OpenAiError } from './response-schemas.ts';

const STOP_TYPES = { endToken: 'eos', toolCalls: 'eos', stopString: 'word', length: 'limit' } as const;

const InfillChunk = Type.Object({
  index: Count,
  content: Type.String(),
  stop: Type.Boolean(),
  tokens_predicted: Count,
  tokens_evaluated: Count,
});
const InfillResult = Type.Object({
  ...InfillChunk.properties,
  model: Type.String(),
  stop_type: stringEnum(['eos', 'word', 'limit']),
  stopping_word: Type.String(),
  truncated: Type.Boolean(),
  tokens_cached: Count,
  timings: Type.Object({
    cache_n: Count,
    prompt_n: Count,
    prompt_ms: Type.Number(),
    prompt_per_token_ms: Type.Number(),
    prompt_per_second: Type.Number(),
    predicted_n: Count,
    predicted_ms: Type.Number(),
    predicted_per_token_ms: Type.Number(),
    predicted_per_second: Type.Number(),
  }),
});
const SelectedFields = Type.Unsafe<object>({ ...AnyObject, description: "With 'response_fields'" });

/** llama.cpp's fill-in-the-middle route, in llama.cpp's format. */
export function addInfillRoute(app: App, appState: AppState): void {
  const response = describeStreamableResponse(
    Type.Union([InfillResult, SelectedFields]),
    Type.Union([InfillChunk, InfillResult, OpenAiError, SelectedFields]),
  );
  const schema = { summary: 'Fill in the middle', body: InfillBody, response: { 200: response } };
  app.post('/infill', { schema }, async (request, reply) => {
    const { fields, value } = await readBody(request, appState, INFILL_READER, undefined);
    await handleGeneration(reply, appState, value.request, {
      id: request.id,
      isStreaming: fields.stream === true,
      ...createInfillSerializer(appState.model.name, value.responseFields),
    });
  });
}

function createInfillSerializer(
  model: string,
  responseFields: readonly string[],
): Omit<ResponseSerializer, 'id' | 'isStreaming'> {
  function formatResult(generation: Generation, content: string, finish: Finish, usage: Usage): object {
    const result: Static<typeof InfillResult> = {
      ...formatChunk(content, usage),
      stop: true,
      model,
      stop_type: STOP_TYPES[finish.reason],
      stopping_word: finish.reason === 'stopString' ? finish.stopString : '',
      truncated: finish.reason === 'length' && finish.isContextWindowFull === true,
      // The length of the sequence's KV, not the part that was reused. The last token has no KV.
      tokens_cached: usage.promptTokens + Math.max(usage.outputTokens - 1, 0),
      timings: formatTimings(generation, usage),
    };
    return responseFields.length > 0 ? selectFields(result, responseFields) : result;
  }
  return {
    discardsEvents: true,
    async serializeBody(generation) {
      const { choices, usage } = await collectGeneration(generation);
      return formatResult(generation, choices[0]!.text, choices[0]!.finish!, usage);
    },
    async *serializeStream(generation) {
      for await (const event of generation.events) {
        if (event.type === 'text') yield formatSseFrame(formatChunk(event.text, event.usage));
        if (event.type === 'finished') yield formatSseFrame(formatResult(generation, '', event.finish, event.usage));
      }
    },
    formatKeepAliveFrame: () => '\n',
    formatErrorFrame: (error) => formatSseFrame(formatOpenAiError(error)),
  };
}

function formatChunk(content: string, { outputTokens, promptTokens }: Usage): Static<typeof InfillChunk> {
  return { index: 0, content, stop: false, tokens_predicted: outputTokens, tokens_evaluated: promptTokens };
}

function formatTimings(generation: Generation, { promptTokens, cachedTokens, outputTokens }: Usage) {
  const { prefillMs, decodeMs } = measureDurations(generation);
  const computedTokens = promptTokens - cachedTokens;
  return {
    cache_n: cachedTokens,
    prompt_n: computedTokens,
    prompt_ms: prefillMs,
    prompt_per_token_ms: prefillMs / Math.max(computedTokens, 1),
    prompt_per_second: (1000 * computedTokens) / prefillMs,
    predicted_n: outputTokens,
    predicted_ms: decodeMs,
    predicted_per_token_ms: decodeMs / Math.max(outputTokens, 1),
    predicted_per_second: (1000 * outputTokens) / decodeMs,
  };
}

/** Each path, such as `timings/prompt_n`, becomes one key. A path that `result` does not have is omitted. */
function selectFields(result: object, paths: readonly string[]): object {
  const getMember = (value: unknown, key: string) =>
    isJsonObject(value) && Object.hasOwn(value, key) ? value[key] : undefined;
  return Object.fromEntries(paths.map((path) => [path, path.split('/').reduce<unknown>(getMember, result)]));
}

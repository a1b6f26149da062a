import { collectGeneration } from '../../generation/collect-generation.ts';
import type { Generation, GenerationEvent } from '../../generation/generation.ts';
import { countChoices } from '../../generation/generation.ts';
import type { ServedModel } from '../../generation/served-model.ts';
import { createFieldError } from '../http/api-error.ts';
import { formatTokenLogprob } from '../openai/logprobs.ts';
import { countOmittedAttachments } from '../protocol/attachments.ts';
import type { ReaderOptions } from '../protocol/dialect.ts';
import { parseJsonWithSource } from '../protocol/json-source.ts';
import { readSavedRequests } from '../protocol/saved-requests.ts';
import type * as Api from './api.d.ts';

/** `body` is parsed by the OpenAI dialect, so it gives the same prompt and the same errors as over HTTP. */
export async function generate(
  { model, readerOptions }: { readonly model: ServedModel; readonly readerOptions: ReaderOptions },
  body: Api.GenerateRequest,
  { signal, onText, ...otherOptions }: Api.GenerateOptions,
): Promise<Api.Reply> {
  const [unknownOption] = Object.entries(otherOptions).find(([, value]) => value !== undefined) ?? [];
  if (unknownOption)
    throw createFieldError(unknownOption, 'is not an option of generate. Request fields go in its first argument');
  const entry = parseJsonWithSource(JSON.stringify({ body, dialect: 'openai' }, rejectLossyValue));
  const { request } = readSavedRequests(entry, readerOptions)[0]!;
  const choiceCount = countChoices(request);
  if (choiceCount > 1) {
    throw createFieldError('n', `must be 1, with one prompt, got ${choiceCount} choices. Make several calls instead`);
  }
  const generation = await model.generate({ ...request, streaming: onText && 'text' }, { signal });
  const { choices, usage } = await collectGeneration({ choiceCount: 1, events: forwardTextDeltas(generation, onText) });
  const { text, reasoning, toolCalls, logprobs, finish } = choices[0]!;
  const { promptTokens, cachedTokens, outputTokens } = usage;
  const omittedAttachmentCount = countOmittedAttachments(request.prompts);
  return {
    text,
    reasoning: Reflect.get(body, 'include_reasoning') === false ? '' : reasoning,
    toolCalls: toolCalls.map(({ id, name, argumentsJson }) => ({
      id,
      type: 'function',
      function: { name, arguments: argumentsJson },
    })),
    ...(request.topLogprobs !== undefined && { logprobs: logprobs.map(formatTokenLogprob) }),
    ...(omittedAttachmentCount > 0 && { omittedAttachmentCount }),
    finishReason: finish!.reason,
    usage: { promptTokens, cachedTokens, outputTokens },
  };
}

/** `JSON.stringify` cannot represent these: most would become null or `{}`, and be ignored. */
function rejectLossyValue(key: string, value: unknown): unknown {
  if (Number.isNaN(value) || value instanceof Map || value instanceof Set || typeof value === 'bigint') {
    throw createFieldError(key, 'must be a JSON value, not NaN, a bigint, a Map or a Set');
  }
  return value;
}

async function* forwardTextDeltas(
  { events }: Generation,
  onText?: (delta: string) => void,
): AsyncIterable<GenerationEvent> {
  for await (const event of events) {
    if (event.type === 'text' && event.text !== '') onText?.(event.text);
    yield event;
  }
}

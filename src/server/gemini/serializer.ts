import { collectGeneration } from '../../generation/collect-generation.ts';
import type { CollectedChoice, Generation, Usage } from '../../generation/generation.ts';
import { parseToolArguments, serializeTemplateJson } from '../../tokenizer/template/template-json.ts';
import type { ResponseSerializer } from '../http/handle-generation.ts';
import { formatSseFrame } from '../http/sse.ts';
import { formatGeminiError } from './error.ts';
import { encodeThoughtSignature } from './thought-signature.ts';

/** `reasoning` is shown as a thought, and `signedReasoning` is encoded in the first call's signature. */
type Candidate = Partial<Omit<CollectedChoice, 'logprobs'>> & { readonly signedReasoning?: string };

export interface ContentSerializerOptions {
  /** `array` is `streamGenerateContent` without `alt=sse`: a JSON array of chunks. */
  readonly framing: 'object' | 'sse' | 'array';
  readonly includesThoughts: boolean;
  readonly commonFields: { readonly modelVersion: string; readonly responseId: string };
}

export function createContentSerializer({
  framing,
  includesThoughts,
  commonFields,
}: ContentSerializerOptions): ResponseSerializer {
  const serializeResponse = (candidates: object[], usage: Usage) =>
    serializeTemplateJson({ candidates, usageMetadata: formatUsageMetadata(usage), ...commonFields });
  return {
    id: commonFields.responseId,
    isStreaming: framing === 'sse',
    buffersToolCalls: true,
    async serializeBody(generation) {
      const { choices, usage } = await collectGeneration(generation);
      const candidates = choices.map((choice) => ({
        ...choice,
        reasoning: includesThoughts ? choice.reasoning : '',
        signedReasoning: choice.reasoning,
      }));
      const json = serializeResponse(candidates.map(formatCandidate), usage);
      return framing === 'array' ? `[${json}]` : json;
    },
    async *serializeStream(generation) {
      for await (const { delta, index, usage } of generateCandidateDeltas(generation, includesThoughts)) {
        yield `data: ${serializeResponse([formatCandidate(delta, index)], usage)}\n\n`;
      }
    },
    // Google's Python SDK parses any other line as the start of an error.
    formatKeepAliveFrame: () => '\n',
    formatErrorFrame: (error) => formatSseFrame(formatGeminiError(error)),
  };
}

/** A function call's `args` is an object and cannot be streamed, so a candidate's calls are sent in its last chunk. */
async function* generateCandidateDeltas({ events, choiceCount }: Generation, includesThoughts: boolean) {
  const calls = Array.from({ length: choiceCount }, (): CollectedChoice['toolCalls'] => []);
  const reasoningTexts = calls.map(() => '');
  for await (const event of events) {
    if (event.type === 'started') continue;
    const { choiceIndex: index, usage } = event;
    const toolCalls = calls[index]!;
    if (event.type === 'reasoning') reasoningTexts[index] += event.text;
    if (event.type === 'toolCall') toolCalls.push({ id: event.id, name: event.name, argumentsJson: '' });
    else if (event.type === 'toolArguments') toolCalls[event.callIndex]!.argumentsJson += event.json;
    else if (event.type === 'finished') {
      yield { delta: { toolCalls, signedReasoning: reasoningTexts[index], finish: event.finish }, index, usage };
    } else if (event.text !== '' && (event.type === 'text' || includesThoughts)) {
      yield { delta: { [event.type]: event.text }, index, usage };
    }
  }
}

function formatCandidate(
  { reasoning, signedReasoning, text, toolCalls = [], finish }: Candidate,
  index: number,
): object {
  const calls = toolCalls.flatMap(({ id, name, argumentsJson }) => {
    const args = parseToolArguments(argumentsJson);
    return args ? { functionCall: { id: `call_${id}`, name, args } } : [];
  });
  if (calls[0] && signedReasoning)
    Object.assign(calls[0], { thoughtSignature: encodeThoughtSignature(signedReasoning) });
  const parts = [...(reasoning ? [{ text: reasoning, thought: true }] : []), ...(text ? [{ text }] : []), ...calls];
  const stopReason = calls.length < toolCalls.length ? 'MALFORMED_FUNCTION_CALL' : 'STOP';
  return {
    // The SDKs omit a response with no parts from the chat history.
    content: { role: 'model', parts: parts.length > 0 ? parts : [{ text: '' }] },
    finishReason: finish && (finish.reason === 'length' ? 'MAX_TOKENS' : stopReason),
    index,
  };
}

function formatUsageMetadata({ promptTokens, cachedTokens, outputTokens, reasoningTokens }: Usage): object {
  return {
    promptTokenCount: promptTokens,
    cachedContentTokenCount: cachedTokens,
    candidatesTokenCount: outputTokens - reasoningTokens,
    thoughtsTokenCount: reasoningTokens,
    totalTokenCount: promptTokens + outputTokens,
    promptTokensDetails: [{ modality: 'TEXT', tokenCount: promptTokens }],
    cacheTokensDetails: [{ modality: 'TEXT', tokenCount: cachedTokens }],
  };
}

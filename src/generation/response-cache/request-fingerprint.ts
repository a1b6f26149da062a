import { createHash, type Hash } from 'node:crypto';
import { isUnparsedJson } from '../../common/json/unparsed-json.ts';
import { flattenInBatches } from '../../common/threads/batched-clone.ts';
import { type Coroutine, runInSlices } from '../../common/threads/time-slices.ts';
import type { GenerationRequest } from '../generation.ts';

/** A longer string is hashed after its batch, this many code units at a time. */
const CHUNK_CHARACTERS = 2 ** 16;

export function* computeFingerprint(...values: unknown[]): Coroutine<string> {
  const hash = createHash('sha256');
  for (const batch of flattenInBatches(values)) {
    const deferred: (string | Int32Array)[] = [];
    hash.update(JSON.stringify(batch.map((entry) => describeEntry(entry, deferred))));
    for (const content of deferred) yield* hashInChunks(hash, content);
    yield;
  }
  return hash.digest('base64');
}

/** Returns a JSON value that identifies `entry`, except for large contents, which it appends to `deferred`. */
function describeEntry(entry: unknown, deferred: (string | Int32Array)[]): unknown {
  const isLongString = typeof entry === 'string' && entry.length > CHUNK_CHARACTERS;
  if (isLongString || isUnparsedJson(entry) || entry instanceof Int32Array) {
    deferred.push(isUnparsedJson(entry) ? entry.valueOf() : (entry as string | Int32Array));
    return { type: isLongString ? 'string' : entry.constructor.name, length: deferred.at(-1)!.length };
  }
  if (entry instanceof Number) return { float: Object.is(+entry, -0) ? '-0' : String(entry) };
  const isUnrepresentable = typeof entry === 'bigint' || (typeof entry === 'number' && !Number.isFinite(entry));
  return isUnrepresentable ? { number: String(entry) } : entry;
}

function* hashInChunks(hash: Hash, content: string | Int32Array): Coroutine {
  for (let start = 0; start < content.length; start += CHUNK_CHARACTERS) {
    const chunk = content.slice(start, start + CHUNK_CHARACTERS);
    hash.update(typeof chunk === 'string' ? JSON.stringify(chunk) : chunk);
    yield;
  }
}

/** Hashes every field except those listed here, so that a new field can cause a miss but never a false hit. */
export function computeRequestFingerprint(request: GenerationRequest): Promise<string> {
  return runInSlices(
    computeFingerprint({
      ...request,
      breakpoints: undefined,
      vendorRules: undefined,
      blockEnds: undefined,
      streaming: undefined,
      priority: undefined,
    }),
  );
}

export function isDeterministic({ sampling }: GenerationRequest): boolean {
  return sampling?.temperature === 0 || sampling?.topK === 1 || sampling?.seed !== undefined;
}

/** Splits a chat request into the text of its final user message and the rest of the request. */
export function splitLastUserMessage(
  request: GenerationRequest,
): { question: string; rest: GenerationRequest } | undefined {
  const [prompt, secondPrompt] = request.prompts;
  if (secondPrompt || prompt?.kind !== 'chat') return undefined;
  const { messages, generationPromptMode } = prompt.chat;
  const last = messages.at(-1);
  if (generationPromptMode !== 'add' || last?.role !== 'user' || !last.content) return undefined;
  // A shared placeholder would make unrelated questions similar.
  if (last.omittedAttachmentCount) return undefined;
  const chat = { ...prompt.chat, messages: messages.with(-1, { ...last, content: '' }) };
  return { question: last.content, rest: { ...request, prompts: [{ kind: 'chat', chat }] } };
}

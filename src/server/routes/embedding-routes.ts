import type { FastifyReply } from 'fastify';
import Type from 'typebox';
import {
  EMBEDDING_DIMENSIONS,
  EMBEDDING_MODEL,
  type Embedder,
  MAX_EMBEDDING_TOKENS,
} from '../../generation/embedding/embedder.ts';
import { ApiError, createFieldError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { type RouteBodyReader, readBody } from '../http/read-body.ts';
import { createDisconnectSignal } from '../http/send-response.ts';
import { Count } from '../protocol/response-schema.ts';
import { optional, stringEnum, typeUnion } from '../protocol/schema.ts';
import { defineRequestObject, defineUnsupportedFields } from '../protocol/unsupported-fields.ts';

export const MAX_EMBEDDING_INPUTS = 2048;

const EmbeddingsBody = defineRequestObject(
  {
    input: typeUnion(Type.String(), Type.Array(Type.Unknown(), { minItems: 1, maxItems: MAX_EMBEDDING_INPUTS })),
    model: optional(Type.String()),
    encoding_format: optional(stringEnum(['float', 'base64'])),
    dimensions: optional(Type.Integer()),
  },
  {
    ...defineUnsupportedFields('messages truncate_prompt_tokens lora lora_path embed_overrides'),
    ...defineUnsupportedFields('add_special_tokens use_activation normalize', [true]),
    padding: ['do_not_pad', false],
    embd_normalize: [2],
    embed_dtype: ['float32'],
    endianness: ['native', 'little'],
  },
);

const EmbeddingList = Type.Object({
  object: Type.Literal('list'),
  data: Type.Array(
    Type.Object({
      object: Type.Literal('embedding'),
      index: Count,
      embedding: Type.Unsafe<Float32Array | string>(typeUnion(Type.Array(Type.Number()), Type.String())),
    }),
  ),
  model: Type.String(),
  usage: Type.Object({ prompt_tokens: Count, total_tokens: Count }),
});

/** `field` is the text's location in the request, which errors name. */
export interface InputText {
  readonly text: string;
  readonly field: string;
}

export const EMBEDDINGS_READER: RouteBodyReader<typeof EmbeddingsBody, InputText[]> = {
  name: 'embeddings',
  schema: EmbeddingsBody,
  modelNames: [EMBEDDING_MODEL],
  read: ({ input }) => readTexts(input),
};

export function addEmbeddingRoutes(app: App, appState: AppState): void {
  const schema = { summary: 'Create embeddings', body: EmbeddingsBody, response: { 200: EmbeddingList } };
  app.post('/v1/embeddings', { schema }, async (request, reply) => {
    requireEmbedder(appState);
    const { fields: body, value: texts } = await readBody(request, appState, EMBEDDINGS_READER, undefined);
    const { vectors, tokenCount } = await embedTexts(reply, appState, texts, { dimensions: body.dimensions });
    const data = vectors.map((vector, index) => ({
      object: 'embedding' as const,
      index,
      embedding: body.encoding_format === 'base64' ? Buffer.from(vector.buffer).toString('base64') : vector,
    }));
    const usage = { prompt_tokens: tokenCount, total_tokens: tokenCount };
    return { object: 'list' as const, data, model: EMBEDDING_MODEL, usage };
  });
}

function requireEmbedder({ embedder }: AppState): Embedder {
  if (!embedder) throw new ApiError('not_found', 'Embeddings are disabled. Start the server with --embeddings.');
  return embedder;
}

/** Embeds `texts` in order, and charges the vectors to the request's memory budget. */
export async function embedTexts(
  reply: FastifyReply,
  appState: AppState,
  texts: readonly InputText[],
  { dimensions, truncates }: { readonly dimensions?: number | null; readonly truncates?: boolean },
): Promise<{ vectors: Float32Array[]; tokenCount: number }> {
  const embedder = requireEmbedder(appState);
  if ((dimensions ?? EMBEDDING_DIMENSIONS) !== EMBEDDING_DIMENSIONS)
    throw createFieldError('dimensions', `must be ${EMBEDDING_DIMENSIONS} for ${EMBEDDING_MODEL}, got ${dimensions}`);
  const signal = createDisconnectSignal(reply);
  const vectors: Float32Array[] = [];
  let tokenCount = 0;
  for (const { text, field } of texts) {
    signal.throwIfAborted();
    const embedding = await embedder.embed(text, MAX_EMBEDDING_TOKENS, { truncates });
    if (!embedding) {
      const message = `'${field}' exceeds the limit of ${MAX_EMBEDDING_TOKENS} tokens of ${EMBEDDING_MODEL}.`;
      throw new ApiError('context_length_exceeded', message, field);
    }
    vectors.push(embedding.vector);
    reply.request.memory.chargeResponse(embedding.vector.byteLength);
    tokenCount += embedding.tokenCount;
  }
  return { vectors, tokenCount };
}

export function readTexts(input: string | unknown[]): InputText[] {
  return (Array.isArray(input) ? input : [input]).map((text, index) => {
    const field = Array.isArray(input) ? `input[${index}]` : 'input';
    // Token ids from a client come from OpenAI's tokenizer, not from this model's.
    if (typeof text !== 'string') throw createFieldError(field, 'must be text, not token ids');
    if (text === '') throw createFieldError(field, 'must not be empty');
    return { text, field };
  });
}

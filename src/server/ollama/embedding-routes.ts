import Type from 'typebox';
import { EMBEDDING_MODEL } from '../../generation/embedding/embedder.ts';
import type { App, AppState } from '../http/app-state.ts';
import { type RouteBodyReader, readBody } from '../http/read-body.ts';
import { OptionalBoolean, OptionalString, optional, typeUnion } from '../protocol/schema.ts';
import { embedTexts, type InputText, MAX_EMBEDDING_INPUTS, readTexts } from '../routes/embedding-routes.ts';
import { EmbedResponse, LegacyEmbeddingResponse } from './response-schemas.ts';
import { toNanoseconds } from './serializer.ts';

const EmbedBody = Type.Object({
  model: OptionalString,
  input: optional(typeUnion(Type.String(), Type.Array(Type.String(), { maxItems: MAX_EMBEDDING_INPUTS }))),
  truncate: OptionalBoolean,
  dimensions: optional(Type.Integer()),
});
const LegacyEmbeddingBody = Type.Object({ model: OptionalString, prompt: OptionalString });

// A request without text only asks Ollama to load the model.

export const OLLAMA_EMBED_READER: RouteBodyReader<typeof EmbedBody, InputText[]> = {
  name: 'ollamaEmbed',
  schema: EmbedBody,
  modelNames: [EMBEDDING_MODEL],
  read: ({ input }) => (input ? readTexts(input) : []),
};

export const OLLAMA_LEGACY_EMBEDDING_READER: RouteBodyReader<typeof LegacyEmbeddingBody, InputText[]> = {
  name: 'ollamaLegacyEmbedding',
  schema: LegacyEmbeddingBody,
  modelNames: [EMBEDDING_MODEL],
  read: ({ prompt }) => (prompt ? [{ text: prompt, field: 'prompt' }] : []),
};

export function addEmbeddingRoutes(app: App, appState: AppState): void {
  const schema = { summary: 'Ollama: create embeddings', body: EmbedBody, response: { 200: EmbedResponse } };
  app.post('/api/embed', { schema }, async (request, reply) => {
    const arrivalMs = performance.now();
    const { fields, value: texts } = await readBody(request, appState, OLLAMA_EMBED_READER, undefined);
    const options = { dimensions: fields.dimensions || undefined, truncates: fields.truncate !== false };
    const { vectors, tokenCount } = await embedTexts(reply, appState, texts, options);
    return {
      model: EMBEDDING_MODEL,
      embeddings: vectors,
      total_duration: toNanoseconds(performance.now() - arrivalMs),
      load_duration: 0,
      prompt_eval_count: tokenCount,
    };
  });
  const legacySchema = {
    summary: 'Ollama: create one embedding',
    body: LegacyEmbeddingBody,
    response: { 200: LegacyEmbeddingResponse },
  };
  app.post('/api/embeddings', { schema: legacySchema }, async (request, reply) => {
    const { value: texts } = await readBody(request, appState, OLLAMA_LEGACY_EMBEDDING_READER, undefined);
    const { vectors } = await embedTexts(reply, appState, texts, { truncates: true });
    return { embedding: vectors[0] ?? [] };
  });
}

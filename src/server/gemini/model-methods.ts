import Type from 'typebox';
import { quoteValue } from '../../common/errors.ts';
import { estimateJsonBytes } from '../../common/json/json-chunks.ts';
import { compactRequest } from '../../generation/compact-request.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import { ApiError, createFieldError, toApiError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { handleGeneration } from '../http/handle-generation.ts';
import { validateModelName } from '../http/model-name.ts';
import { setOmittedAttachmentsHeader } from '../http/omitted-attachments.ts';
import { type RouteBodyReader, readBody } from '../http/read-body.ts';
import { ModelMethodBody } from './body.ts';
import { throwCacheNotFound } from './cached-contents.ts';
import { normalizeBody } from './normalize-body.ts';
import { readGenerateRequest } from './request.ts';
import { ModelMethodResponse } from './response-schemas.ts';
import { createContentSerializer } from './serializer.ts';

export const MODEL_METHODS = ['generateContent', 'streamGenerateContent', 'countTokens'];

const schema = {
  summary: 'Gemini: generate content or count tokens',
  // A model's name is not escaped, so it may contain slashes and colons.
  params: Type.Object({ '*': Type.String({ description: `MODEL:METHOD, one of ${MODEL_METHODS.join(', ')}` }) }),
  querystring: Type.Object({ alt: Type.Optional(Type.String()) }),
  body: ModelMethodBody,
  response: { 200: ModelMethodResponse },
};

/** The reader's context is the model name. */
export const MODEL_METHOD_READER: RouteBodyReader<typeof ModelMethodBody, GenerationRequest, string> = {
  name: 'modelMethod',
  schema: ModelMethodBody,
  normalize: normalizeBody,
  read: (body, modelName) => readGenerateRequest(body.generateContentRequest ?? body, modelName),
  compact: compactRequest,
};

export function addModelMethodRoute(app: App, appState: AppState, version: string): void {
  const { model } = appState;
  app.post(`${version}/models/*`, { schema }, async (httpRequest, reply) => {
    const { params, query, tenant, id } = httpRequest;
    const colonIndex = params['*'].lastIndexOf(':');
    const method = params['*'].slice(colonIndex + 1);
    if (colonIndex < 0 || !MODEL_METHODS.includes(method)) {
      throw new ApiError(
        'not_found',
        `The path must end in MODEL:METHOD, where METHOD is one of ${MODEL_METHODS.join(', ')}; got ${quoteValue(params['*'])}.`,
      );
    }
    const modelName = params['*'].slice(0, colonIndex);
    validateModelName(httpRequest, appState, modelName);
    const { fields: body, value: request } = await readBody(httpRequest, appState, MODEL_METHOD_READER, modelName);
    if (body.generateContentRequest && method !== 'countTokens') {
      throw createFieldError('generateContentRequest', `is supported only by countTokens, not by ${method}`);
    }
    // The request uses as much memory as one with the cache's contents in its body.
    const cache = request.namedCacheId === undefined ? undefined : model.namedCaches.get(tenant, request.namedCacheId);
    if (cache) httpRequest.memory.chargeInput(estimateJsonBytes(cache.chat));
    if (method === 'countTokens') {
      setOmittedAttachmentsHeader(reply, request.prompts);
      const counts = await model.countTokens({ ...request, tenant }).catch(rethrowAsGeminiError);
      return { totalTokens: counts.promptTokens, cachedContentTokenCount: counts.namedCacheTokens || undefined };
    }
    const serializer = createContentSerializer({
      framing: method === 'generateContent' ? 'object' : query.alt === 'sse' ? 'sse' : 'array',
      includesThoughts: body.generationConfig?.thinkingConfig?.includeThoughts === true,
      commonFields: { modelVersion: model.name, responseId: id },
    });
    await handleGeneration(reply, appState, request, serializer).catch(rethrowAsGeminiError);
    return reply;
  });
}

function rethrowAsGeminiError(error: unknown): never {
  const apiError = toApiError(error);
  if (apiError.code === 'not_found') throwCacheNotFound();
  throw apiError;
}

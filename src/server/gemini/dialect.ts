import type { Static } from 'typebox';
import type { ServedModel } from '../../generation/served-model.ts';
import { validateModelName } from '../http/model-name.ts';
import { validateBody } from '../http/validate-body.ts';
import type { Dialect } from '../protocol/dialect.ts';
import { AnyObject } from '../protocol/schema.ts';
import { GenerateBody } from './body.ts';
import { addCachedContentRoutes } from './cached-contents.ts';
import { formatGeminiError, getGeminiStatus } from './error.ts';
import { addModelMethodRoute, MODEL_METHODS } from './model-methods.ts';
import { normalizeBody } from './normalize-body.ts';
import { readGenerateRequest } from './request.ts';
import { GeminiError, GeminiModel, GeminiModelList } from './response-schemas.ts';

const GEMINI_URL_PATTERN = /^\/v1beta\/|^\/v1\/cachedContents|^\/v1\/models\/.*:(\w+Content|countTokens)\b|[?&]key=/;

function formatModelCard({ name, maxModelLength }: ServedModel, id = name): Static<typeof GeminiModel> {
  return {
    name: `models/${id}`,
    displayName: name,
    inputTokenLimit: maxModelLength,
    outputTokenLimit: maxModelLength,
    supportedGenerationMethods: [...MODEL_METHODS, 'createCachedContent'],
  };
}

const formatModelList = (model: ServedModel) => ({ models: model.names.map((name) => formatModelCard(model, name)) });

export const geminiDialect: Dialect = {
  name: 'gemini',
  matchesRequest: ({ headers, url = '' }) => 'x-goog-api-key' in headers || GEMINI_URL_PATTERN.test(url),
  formatError: formatGeminiError,
  getErrorStatus: getGeminiStatus,
  formatModelCard,
  formatModelList,
  toServedName: (name) => name.replace(/^models\//, ''),
  schemas: { error: GeminiError, modelList: GeminiModelList, modelCard: GeminiModel },
  addRoutes(app, appState) {
    for (const version of ['/v1', '/v1beta']) {
      addModelMethodRoute(app, appState, version);
      addCachedContentRoutes(app, appState, version);
    }
    app.get(
      '/v1beta/models',
      { schema: { summary: 'Gemini: list the model', response: { 200: GeminiModelList } } },
      async () => formatModelList(appState.model),
    );
    app.get<{ Params: { '*': string } }>(
      '/v1beta/models/*',
      { schema: { summary: 'Gemini: describe the model', response: { 200: GeminiModel } } },
      async (request) => {
        validateModelName(request, appState, request.params['*']);
        return formatModelCard(appState.model, request.params['*']);
      },
    );
  },
  savedRequestReaders: [
    {
      // The body can be validated only after `normalizeBody`.
      schema: AnyObject,
      matchesBody: (body) => 'contents' in body,
      read(rawBody: object) {
        const body = normalizeBody(rawBody);
        validateBody(GenerateBody, body);
        return readGenerateRequest(body as GenerateBody);
      },
    },
  ],
};

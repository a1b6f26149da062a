import { errorCodes, type FastifyRequest } from 'fastify';
import { isJsonObject, type JsonObject } from '../../common/json/json-file.ts';
import type { GenerationRequest } from '../../generation/generation.ts';
import { createFieldError } from '../http/api-error.ts';
import { validateBody } from '../http/validate-body.ts';
import { openAiDialect } from '../openai/dialect.ts';
import type { Dialect } from '../protocol/dialect.ts';
import { AnyObject } from '../protocol/schema.ts';
import { OLLAMA_CHAT_READER } from './chat-request.ts';
import { addEmbeddingRoutes } from './embedding-routes.ts';
import { OLLAMA_GENERATE_READER } from './generate-request.ts';
import { addGenerationRoutes } from './generation-routes.ts';
import { addModelRoutes } from './model-routes.ts';
import { OllamaError } from './response-schemas.ts';
import { formatOllamaError } from './serializer.ts';

/** Anthropic's clients also call paths under /api/. */
const OLLAMA_URL_PATTERN =
  /^\/api\/(chat|generate|embed|embeddings|tags|show|ps|version|pull|push|create|copy|delete|blobs|status|me|experimental)\b/;

export const ollamaDialect: Dialect = {
  name: 'ollama',
  matchesRequest: ({ url = '' }) => OLLAMA_URL_PATTERN.test(url),
  formatError: formatOllamaError,
  // The Go client parses each line as JSON, even without streaming.
  keepAlivePadding: ' ',
  // Ollama serves /v1/models in OpenAI's format.
  formatModelList: openAiDialect.formatModelList,
  formatModelCard: openAiDialect.formatModelCard,
  schemas: { ...openAiDialect.schemas, error: OllamaError },
  addRoutes(app, appState) {
    app.addContentTypeParser('*', { parseAs: 'buffer' }, acceptUntypedBody);
    addGenerationRoutes(app, appState);
    addModelRoutes(app, appState);
    addEmbeddingRoutes(app, appState);
  },
  savedRequestReaders: [{ schema: AnyObject, matchesBody: isOllamaBody, read: readSavedRequest }],
};

/**
 * Ollama's examples use `curl -d`, which declares a form. Any web page can send that type without a CORS preflight, so
 * it is accepted only without the Origin header, which browsers add to every POST request.
 */
async function acceptUntypedBody({ headers }: FastifyRequest, body: Buffer): Promise<Buffer> {
  if (headers.origin !== undefined) throw new errorCodes.FST_ERR_CTP_INVALID_MEDIA_TYPE();
  return body;
}

/** A chat without any of these fields is also a valid OpenAI chat, with the same prompt. */
function isOllamaBody(body: JsonObject): boolean {
  const hasField = (object: unknown, ...fields: string[]) =>
    isJsonObject(object) && fields.some((field) => field in object);
  if (hasField(body, 'max_tokens', 'input_prefix')) return false;
  if (!Array.isArray(body.messages))
    return 'prompt' in body && hasField(body, 'options', 'format', 'system', 'raw', 'context', 'images', 'think');
  const isOllamaCall = (call: { function?: JsonObject } | null) => isJsonObject(call?.function?.arguments);
  const isOllamaMessage = (message: { tool_calls?: unknown } | null) =>
    hasField(message, 'thinking', 'images', 'tool_name') ||
    (Array.isArray(message?.tool_calls) && message.tool_calls.some(isOllamaCall));
  return hasField(body, 'options', 'format') || body.messages.some(isOllamaMessage);
}

function readSavedRequest(body: JsonObject): GenerationRequest {
  const isChat = 'messages' in body;
  const reader = isChat ? OLLAMA_CHAT_READER : OLLAMA_GENERATE_READER;
  validateBody(reader.schema, body);
  const request = reader.read(body);
  if (request.prompts.length === 0) throw createFieldError(isChat ? 'messages' : 'prompt', 'must not be empty');
  return request;
}

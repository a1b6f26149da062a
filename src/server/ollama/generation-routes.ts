import type { FastifyReply } from 'fastify';
import type { GenerationRequest } from '../../generation/generation.ts';
import { createFieldError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { handleGeneration } from '../http/handle-generation.ts';
import { formatNdjsonFrame } from '../http/ndjson.ts';
import { readBody, type ScalarFields } from '../http/read-body.ts';
import { ChatBody, OLLAMA_CHAT_READER } from './chat-request.ts';
import { GenerateBody, OLLAMA_GENERATE_READER } from './generate-request.ts';
import { getTaggedName, isServedName } from './model-routes.ts';
import type { CommonFields } from './options.ts';
import { ChatResponse, GenerateResponse } from './response-schemas.ts';
import { createOllamaSerializer, formatChunk, type ResponseOptions } from './serializer.ts';

/** A number of seconds, or a Go duration such as `0m`. */
const ZERO_DURATION_PATTERN = /^0+(\.0*)?[a-zµ]*$/;

export function addGenerationRoutes(app: App, appState: AppState): void {
  app.post(
    '/api/chat',
    { schema: { summary: 'Ollama: generate a chat message', body: ChatBody, response: { 200: ChatResponse } } },
    async (request, reply) => {
      const { fields, value } = await readBody(request, appState, OLLAMA_CHAT_READER, undefined);
      await sendGeneration(reply, appState, { route: 'chat', body: fields, request: value });
    },
  );
  app.post(
    '/api/generate',
    { schema: { summary: 'Ollama: generate a completion', body: GenerateBody, response: { 200: GenerateResponse } } },
    async (request, reply) => {
      const { fields, value } = await readBody(request, appState, OLLAMA_GENERATE_READER, undefined);
      await sendGeneration(reply, appState, { route: 'generate', body: fields, request: value });
    },
  );
}

interface ParsedRequest extends Pick<ResponseOptions, 'route'> {
  readonly body: ScalarFields<CommonFields>;
  readonly request: GenerationRequest;
}

async function sendGeneration(reply: FastifyReply, appState: AppState, parsed: ParsedRequest): Promise<void> {
  const { route, body, request } = parsed;
  const { name, tokenizerMetadata } = appState.model;
  const options = { route, model: isServedName(appState.model, body.model) ? body.model! : getTaggedName(name) };
  const [prompt] = request.prompts;
  if (!prompt) {
    const reason = ZERO_DURATION_PATTERN.test(String(body.keep_alive)) ? 'unload' : 'load';
    // A client that asked for a stream reads this as its only line.
    const line = formatNdjsonFrame({ ...formatChunk({}, options), done: true, done_reason: reason });
    return void (await reply.type('application/json').send(line));
  }
  const chat = prompt.kind === 'chat' ? prompt.chat : undefined;
  // Clients match Ollama's wording, and then retry without `think`.
  if (chat?.thinking && !tokenizerMetadata.templateCapabilities.reasoningSyntax)
    throw createFieldError('think', `must be false or omitted: "${options.model}" does not support thinking`);
  const serializer = createOllamaSerializer({
    ...options,
    id: reply.request.id,
    isStreaming: body.stream !== false,
    arrivalMs: performance.now(),
    contextMessages: route === 'generate' ? chat?.messages : undefined,
  });
  await handleGeneration(reply, appState, request, serializer);
}

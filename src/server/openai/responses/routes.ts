import type { FastifyReply, FastifyRequest } from 'fastify';
import Type, { type Static } from 'typebox';
import { quoteValue, RequestError } from '../../../common/errors.ts';
import { createFieldError, recordRejection, toApiError } from '../../http/api-error.ts';
import type { App, AppState } from '../../http/app-state.ts';
import { handleGeneration } from '../../http/handle-generation.ts';
import { setOmittedAttachmentsHeader } from '../../http/omitted-attachments.ts';
import { readBody } from '../../http/read-body.ts';
import { sendBufferedStream } from '../../http/send-response.ts';
import { getReaderOptions } from '../../protocol/dialect.ts';
import { stringEnum } from '../../protocol/schema.ts';
import { getCacheDiagnostics } from './diagnostics.ts';
import { formatInputItem } from './input-item.ts';
import { readRequestWithoutBlocking } from './read-request-task.ts';
import { RESPONSES_READER, ResponsesBody } from './request.ts';
import { createInitialResponse } from './response-object.ts';
import {
  CreateResponseResult,
  DeletedResponse,
  InputItemList,
  InputTokenCount,
  StoredResponseJson,
} from './response-schemas.ts';
import { ResponsesApiSerializer } from './serializer.ts';
import { type ListedItem, type StoredHistory, StoredResponses } from './stored-responses.ts';

const params = Type.Object({ id: Type.String() });
const PaginationQuery = Type.Object({
  limit: Type.Optional(Type.String({ pattern: '^([1-9]\\d?|100)$' })),
  order: Type.Optional(stringEnum(['asc', 'desc'])),
  after: Type.Optional(Type.String()),
});

export function addResponsesRoutes(app: App, appState: AppState): void {
  const getStoredResponses = (request: FastifyRequest) => new StoredResponses(appState, request);
  app.post(
    '/v1/responses',
    { schema: { summary: 'Create a response', body: ResponsesBody, response: { 200: CreateResponseResult } } },
    async (request, reply) => {
      const { value: body } = await readBody(request, appState, RESPONSES_READER, undefined);
      await handleCreateResponse(body, getStoredResponses(request), reply, appState);
    },
  );
  app.post(
    '/v1/responses/input_tokens',
    { schema: { summary: 'Count input tokens', body: ResponsesBody, response: { 200: InputTokenCount } } },
    async (request, reply) => {
      const { tenant } = request;
      const { value: body } = await readBody(request, appState, RESPONSES_READER, undefined);
      const generationRequest = await toGenerationRequest(
        body,
        await getStoredResponses(request).loadHistory(body),
        tenant,
        appState,
      );
      setOmittedAttachmentsHeader(reply, generationRequest.prompts);
      const { promptTokens } = await appState.model.countTokens({ ...generationRequest, tenant });
      return { object: 'response.input_tokens' as const, input_tokens: promptTokens };
    },
  );
  const querystring = Type.Object({ stream: Type.Optional(stringEnum(['false'])) });
  app.get(
    '/v1/responses/:id',
    { schema: { summary: 'Get a stored response', params, querystring, response: { 200: StoredResponseJson } } },
    async (request) => {
      // Earlier versions stored responses without this field.
      return { access_programs: null, ...getStoredResponses(request).getResponse(request.params.id) };
    },
  );
  app.delete(
    '/v1/responses/:id',
    { schema: { summary: 'Delete a stored response', params, response: { 200: DeletedResponse } } },
    async (request) => {
      await getStoredResponses(request).delete(request.params.id);
      return { id: request.params.id, object: 'response', deleted: true } as const;
    },
  );
  const schema = {
    summary: "List a stored response's input",
    params,
    querystring: PaginationQuery,
    response: { 200: InputItemList },
  };
  app.get('/v1/responses/:id/input_items', { schema }, async (request) => {
    return paginateItems(await getStoredResponses(request).listInput(request.params.id), request.query);
  });
}

function toGenerationRequest(body: ResponsesBody, history: StoredHistory, tenant: string, appState: AppState) {
  const input = { body, history, options: getReaderOptions(appState) };
  return readRequestWithoutBlocking(input, appState.model.taskPool.getTaskRunner(tenant));
}

async function handleCreateResponse(
  body: ResponsesBody,
  storedResponses: StoredResponses,
  reply: FastifyReply,
  appState: AppState,
): Promise<void> {
  const { model } = appState;
  let history: StoredHistory;
  const response = createInitialResponse(`resp_${reply.request.id.replaceAll('-', '')}`, model.name, model.now(), body);
  const serializer = new ResponsesApiSerializer(body, response, async (trace) => {
    const comparedId = body.prompt_cache_options?.comparison_response_id;
    if (comparedId) {
      const comparison = trace && (await appState.explainer.compareWithRequest(trace, comparedId));
      const comparedResponse = storedResponses.findComparedResponse(comparedId);
      response.prompt_cache_diagnostics = getCacheDiagnostics(
        comparison,
        { current: response, previous: comparedResponse },
        appState,
      );
    }
    if (response.store) await storedResponses.put(response, history);
  });
  try {
    history = await storedResponses.loadHistory(body);
    await handleGeneration(
      reply,
      appState,
      await toGenerationRequest(body, history, reply.request.tenant, appState),
      serializer,
    );
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    // Codex compacts its history only if the overflow is reported inside a stream.
    const isCodex = /^codex/i.test(String(reply.request.headers.originator));
    if (error.code !== 'context_length_exceeded' || !isCodex || !serializer.isStreaming) {
      throw error.field === 'messages' ? new RequestError(error.code, error.message, 'input') : error;
    }
    const apiError = toApiError(error);
    recordRejection(appState.rejections, reply, { name: 'openai' }, apiError);
    await sendBufferedStream(reply, serializer.serializeRejection(apiError));
  }
}

function paginateItems(
  items: readonly ListedItem[],
  { limit = '20', order, after }: Static<typeof PaginationQuery>,
): Static<typeof InputItemList> {
  const ordered = order === 'asc' ? items : items.toReversed();
  const start = after === undefined ? 0 : ordered.findLastIndex(({ item }) => item.id === after) + 1;
  if (after !== undefined && start === 0)
    throw createFieldError('after', `must be the id of an item in this list, got ${quoteValue(after)}`);
  const page = ordered.slice(start, start + Number(limit));
  return {
    object: 'list',
    data: page.map(({ item, json }) => json ?? formatInputItem(item)),
    first_id: page[0]?.item.id ?? null,
    last_id: page.at(-1)?.item.id ?? null,
    has_more: start + page.length < ordered.length,
  };
}

import Type, { type Static } from 'typebox';
import { HOUR_MS } from '../../common/time-units.ts';
import { compactTool } from '../../generation/compact-request.ts';
import type { NamedCache, NamedCacheRequest } from '../../generation/prompt-cache/named-cache.ts';
import { VENDOR_RULES } from '../../generation/prompt-cache/vendor-rules.ts';
import { ApiError, createFieldError } from '../http/api-error.ts';
import type { App, AppState } from '../http/app-state.ts';
import { setOmittedAttachmentsHeader } from '../http/omitted-attachments.ts';
import { type RouteBodyReader, readBody } from '../http/read-body.ts';
import { createDisconnectSignal, sendJsonWithKeepAlive } from '../http/send-response.ts';
import { CacheBody, ExpiryBody } from './body.ts';
import { readExpiry } from './expiry.ts';
import { normalizeBody } from './normalize-body.ts';
import { readMessages, readTools } from './prompt.ts';
import { CACHE_NAME_PREFIX } from './request.ts';
import { CachedContent, CachedContentList } from './response-schemas.ts';

const DEFAULT_TTL_MS = HOUR_MS;
const MAX_PAGE_SIZE = 1000;

const params = Type.Object({ id: Type.String() });
const querystring = Type.Object({
  pageSize: Type.Optional(Type.String({ pattern: '^\\d+$' })),
  pageToken: Type.Optional(Type.String()),
});

/** Clients match this message to recreate their cache. Another tenant's cache gives the same error. */
export function throwCacheNotFound(): never {
  throw new ApiError('forbidden', 'CachedContent not found (or permission denied)');
}

export const CREATE_CACHE_READER: RouteBodyReader<typeof CacheBody, Pick<NamedCacheRequest, 'chat' | 'toolChoice'>> = {
  name: 'createCache',
  schema: CacheBody,
  normalize: normalizeBody,
  read(body) {
    const messages = readMessages(body);
    const { tools, toolChoice } = readTools(body);
    if (messages.length > 0 || tools) return { chat: { messages, tools }, toolChoice };
    throw createFieldError(
      'contents',
      'is required. The SDKs send contents, systemInstruction and ttl only from under config',
    );
  },
  compact: ({ chat, toolChoice }) => ({ chat: { ...chat, tools: chat.tools?.map(compactTool) }, toolChoice }),
};

export const UPDATE_CACHE_READER = { name: 'updateCache', schema: ExpiryBody, normalize: normalizeBody, read() {} };

export function addCachedContentRoutes(app: App, appState: AppState, version: string): void {
  const { model, keepAliveMs } = appState;
  const path = `${version}/cachedContents`;
  const caches = model.namedCaches;
  const response = { 200: CachedContent };

  app.post(
    path,
    { schema: { summary: 'Gemini: create a named cache', body: CacheBody, response } },
    async (httpRequest, reply) => {
      const { fields: body, value } = await readBody(httpRequest, appState, CREATE_CACHE_READER, undefined);
      setOmittedAttachmentsHeader(reply, [{ kind: 'chat', chat: { ...value.chat, generationPromptMode: 'none' } }]);
      const request = {
        tenant: httpRequest.tenant,
        ...value,
        expiresAtMs: readExpiry(body, model.now()) ?? model.now() + DEFAULT_TTL_MS,
        startsTtlAfterPrefill: !body.expireTime,
        labels: { model: body.model ?? `models/${model.name}`, displayName: body.displayName ?? '' },
        vendorRules: VENDOR_RULES.gemini,
      };
      await sendJsonWithKeepAlive(
        reply,
        caches.create(request, createDisconnectSignal(reply)).then(formatCachedContent),
        keepAliveMs,
      );
    },
  );

  app.get(
    path,
    { schema: { summary: 'Gemini: list named caches', querystring, response: { 200: CachedContentList } } },
    async ({ query, tenant }) => {
      const pageSize = Math.min(Number(query.pageSize) || MAX_PAGE_SIZE, MAX_PAGE_SIZE);
      const remaining = caches
        .list(tenant)
        .filter((cache) => getPageToken(cache) > (query.pageToken ?? ''))
        .sort((first, second) => (getPageToken(first) < getPageToken(second) ? -1 : 1));
      const page = remaining.slice(0, pageSize);
      const nextPageToken = remaining.length > pageSize ? getPageToken(page.at(-1)!) : undefined;
      return { cachedContents: page.map(formatCachedContent), nextPageToken };
    },
  );

  app.get(
    `${path}/:id`,
    { schema: { summary: 'Gemini: describe a named cache', params, response } },
    async ({ params: { id }, tenant }) => formatCachedContent(caches.get(tenant, id) ?? throwCacheNotFound()),
  );

  app.patch(
    `${path}/:id`,
    { schema: { summary: "Gemini: change a named cache's expiry", params, body: ExpiryBody, response } },
    async (request) => {
      const { fields } = await readBody(request, appState, UPDATE_CACHE_READER, undefined);
      const expiresAtMs = readExpiry(fields, model.now());
      if (expiresAtMs === undefined)
        throw createFieldError('ttl', 'or expireTime is required: only the expiry can change');
      return formatCachedContent(
        (await caches.renew(request.tenant, request.params.id, expiresAtMs)) ?? throwCacheNotFound(),
      );
    },
  );

  app.delete(
    `${path}/:id`,
    { schema: { summary: 'Gemini: delete a named cache', params, response: { 200: Type.Object({}) } } },
    async ({ params: { id }, tenant }) => ((await caches.delete(tenant, id)) ? {} : throwCacheNotFound()),
  );
}

/** The token is a sort key, not an offset, so it stays valid while the client deletes listed caches. */
function getPageToken({ createdAtMs, id }: NamedCache): string {
  return `${String(Math.floor(createdAtMs)).padStart(15, '0')}${id}`;
}

function formatCachedContent({
  id,
  labels,
  createdAtMs,
  updatedAtMs,
  expiresAtMs,
  tokenCount,
}: NamedCache): Static<typeof CachedContent> {
  return {
    name: CACHE_NAME_PREFIX + id,
    ...labels,
    createTime: new Date(createdAtMs).toISOString(),
    updateTime: new Date(updatedAtMs).toISOString(),
    expireTime: new Date(expiresAtMs).toISOString(),
    usageMetadata: { totalTokenCount: tokenCount },
  };
}

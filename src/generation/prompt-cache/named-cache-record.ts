import { parseOrderedJson } from '../../common/json/ordered-json.ts';
import { MAX_INLINE_JSON_LENGTH, stringifyOrderedJson } from '../../common/json/unparsed-json.ts';
import type { Tool } from '../input/conversation.ts';
import type { NamedCache } from './named-cache.ts';

/** A schema is stored as text, since `JSON.stringify` would lose its Maps, large integers and float formatting. */
type StoredTool = Tool & { readonly parametersJson?: string };

export type NamedCacheRecord = NamedCache & { readonly chat: { readonly tools?: readonly StoredTool[] } };

export function toCacheRecord(cache: NamedCache): NamedCacheRecord {
  const tools = cache.chat.tools?.map(({ parameters, ...tool }) =>
    parameters === undefined ? tool : { ...tool, parametersJson: stringifyOrderedJson(parameters) },
  );
  return { ...cache, chat: { ...cache.chat, tools } };
}

export function fromCacheRecord(record: NamedCacheRecord): NamedCache {
  const storedTools: readonly StoredTool[] | undefined = record.chat.tools;
  const totalLength = storedTools?.reduce((sum, { parametersJson = '' }) => sum + parametersJson.length, 0) ?? 0;
  // Large schemas stay unparsed, as they were when the cache was created.
  const parseSchema = totalLength > MAX_INLINE_JSON_LENGTH ? Object : parseOrderedJson;
  const tools = storedTools?.map(({ parametersJson, ...tool }) =>
    parametersJson === undefined ? tool : { ...tool, parameters: parseSchema(parametersJson) },
  );
  return { ...record, chat: { ...record.chat, tools } };
}

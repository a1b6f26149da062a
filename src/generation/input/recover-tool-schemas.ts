import { isDeepStrictEqual } from 'node:util';
import { parseOrderedJson } from '../../common/json/ordered-json.ts';
import type { NamedCache } from '../prompt-cache/named-cache.ts';
import type { Tool } from './conversation.ts';

const STRINGS_AND_BRACES = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}]/g;

export interface PrefixTokenizer {
  readonly encodePrefix: (cache: NamedCache) => Promise<{ readonly promptTokenIds: Int32Array }>;
  readonly detokenize: (tokens: Int32Array) => string;
}

/**
 * A format 1 record has `{}` for each tool's schema, but its lease has the tokens of the rendered tools. Resolves to
 * `cache` with the schemas parsed from `leaseTokens`, provided that it then renders to exactly those tokens.
 */
export async function recoverToolSchemas(
  cache: NamedCache,
  leaseTokens: Int32Array,
  { encodePrefix, detokenize }: PrefixTokenizer,
): Promise<NamedCache | undefined> {
  if (!cache.chat.tools?.some(hasEmptySchema)) return undefined;
  try {
    const text = detokenize(leaseTokens);
    const tools = cache.chat.tools.map((tool) =>
      hasEmptySchema(tool) ? { ...tool, parameters: parseOrderedJson(findSchemaJson(text, tool.name)) } : tool,
    );
    const recovered = { ...cache, chat: { ...cache.chat, tools } };
    return isDeepStrictEqual((await encodePrefix(recovered)).promptTokenIds, leaseTokens) ? recovered : undefined;
  } catch {
    // The template does not print schemas as JSON, or the tokens are another model's.
    return undefined;
  }
}

function hasEmptySchema({ parameters }: Tool): boolean {
  return isDeepStrictEqual(parameters, {}) || isDeepStrictEqual(parameters, new Map());
}

/** Returns an empty string if `text` has no schema for `toolName`. */
function findSchemaJson(text: string, toolName: string): string {
  const header = new RegExp(`"name":\\s*${RegExp.escape(JSON.stringify(toolName))}.*?"parameters":\\s*`, 's').exec(
    text,
  );
  const rest = header ? text.slice(header.index + header[0].length) : '';
  let depth = 0;
  for (const { 0: token, index } of rest.matchAll(STRINGS_AND_BRACES)) {
    if (token === '{') depth++;
    else if (token === '}' && --depth === 0) return rest.slice(0, index + 1);
  }
  return '';
}

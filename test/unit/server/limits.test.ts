import { readFileSync } from 'node:fs';
import { describe, expect, test } from 'vitest';
import { postChat, supportsField, WIRE_FORMATS } from '../../../bench/support/wire-formats.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { MAX_TASK_THREADS } from '../../../src/common/threads/task-pool.ts';
import { DEFAULT_LIMITS as GRAMMAR_LIMITS } from '../../../src/engine/structured-output/grammar-limits.ts';
import { MAX_SCHEMA_DEPTH } from '../../../src/engine/structured-output/schema/schema-graph.ts';
import { MAX_QUEUED_TEXTS } from '../../../src/generation/embedding/load-embedder.ts';
import { LIMITS } from '../../../src/generation/limits.ts';
import { RECORD_BYTES_PER_TENANT } from '../../../src/generation/records/tenant-records.ts';
import { MAX_LEASES_PER_TENANT } from '../../../src/kv-cache/leases/lease-admission-controller.ts';
import { MAX_BREAKPOINTS } from '../../../src/server/anthropic/breakpoints.ts';
import { MAX_IDEMPOTENCY_KEY_LENGTH } from '../../../src/server/http/idempotency.ts';
import { MAX_EMBEDDING_INPUTS } from '../../../src/server/routes/embedding-routes.ts';
import { MAX_UNBROKEN_LENGTH } from '../../../src/tokenizer/prompt-encoder.ts';
import { AGENT_TEMPLATE, startTestServer } from '../../support/test-server.ts';

test('docs/limits.md lists every limit with its value in the code', () => {
  const unlisted = new Set(Object.keys(LIMITS));
  const takeLimit = (name) => unlisted.delete(name) && LIMITS[name];
  const expected = [
    ...['bodyBytes', 'bodyBytesWithAttachments', 'bodyNodes', 'bodyDepth', 'summedJsonDepth'].map(takeLimit),
    ...['messages', 'expandedBytes', 'tools', 'namespaceCharacters'].map(takeLimit),
    MAX_UNBROKEN_LENGTH,
    ...['choices', 'stopStrings', 'stopStringCharacters', 'stopTokens', 'logitBiasEntries', 'topLogprobs'].map(
      takeLimit,
    ),
    ...[
      takeLimit('cacheSaltCharacters'),
      MAX_IDEMPOTENCY_KEY_LENGTH,
      MAX_BREAKPOINTS,
      takeLimit('detokenizedTokens'),
      MAX_EMBEDDING_INPUTS,
    ],
    ...[
      takeLimit('schemaCharacters'),
      MAX_SCHEMA_DEPTH,
      GRAMMAR_LIMITS.compileTimeoutMs,
      GRAMMAR_LIMITS.operationTimeoutMs,
    ],
    ...['logprobs', 'unreadBytes', 'stallTimeoutSeconds', 'tenantMemoryBytes', 'tenantConcurrentEncodings'].map(
      takeLimit,
    ),
    ...[MAX_LEASES_PER_TENANT, RECORD_BYTES_PER_TENANT],
    ...[GRAMMAR_LIMITS.maxThreads, MAX_TASK_THREADS, MAX_QUEUED_TEXTS],
  ];
  const rows = readFileSync(resolvePackagePath('docs/limits.md'), 'utf8').matchAll(/\| ([\d,]+) +\| [^|]+\|$/gm);
  expect([...rows].map(([, value]) => Number(value.replaceAll(',', '')))).toEqual(expected);
  expect([...unlisted]).toEqual([]);
});

const server = await startTestServer({ scripted: true, chatTemplatePath: AGENT_TEMPLATE });
const createList = (count, createItem) => Array.from({ length: count }, (_, index) => createItem(index));
const createTools = (count) => createList(count, (index) => ({ name: `t${index}`, parameters: { type: 'object' } }));
const withExtra = (extra) => ({ transformJson: (json) => json.replace('{', `{"extra":${extra},`) });
const withNesting = (depth) => withExtra('['.repeat(depth - 1) + ']'.repeat(depth - 1));

describe.each(Object.keys(WIRE_FORMATS))('in the %s format', (dialect) => {
  async function sendChat({ transformJson, ...chat }) {
    const response = await postChat(
      server.url,
      dialect,
      { turns: ['Hi'], maxTokens: 1, stream: true, ...chat },
      { transformJson },
    );
    const text = await response.text();
    return response.ok ? 'accepted' : JSON.parse(text).error.message;
  }
  const overflow = /context length|too long|exceeds the maximum/;

  test.each([
    ['body bytes', () => ({ system: 'x'.repeat(LIMITS.bodyBytes) }), LIMITS.bodyBytes],
    ['body nodes', () => withExtra(`[${'[],'.repeat(LIMITS.bodyNodes)}0]`), LIMITS.bodyNodes],
    ['nesting', () => withNesting(LIMITS.bodyDepth + 1), LIMITS.bodyDepth],
    ['messages', () => ({ turns: createList(LIMITS.messages + 1, String) }), LIMITS.messages],
    ['tools', () => ({ tools: createTools(LIMITS.tools + 1) }), LIMITS.tools],
    ['schema size', () => ({ schema: { enum: ['x'.repeat(LIMITS.schemaCharacters)] } }), LIMITS.schemaCharacters],
    ...(supportsField(dialect, 'choices')
      ? [['choices', () => ({ choices: LIMITS.choices + 1 }), LIMITS.choices]]
      : []),
    ...(supportsField(dialect, 'stop')
      ? [
          ['stop strings', () => ({ stop: createList(LIMITS.stopStrings + 1, String) }), LIMITS.stopStrings],
          ['stop length', () => ({ stop: ['x'.repeat(LIMITS.stopStringCharacters + 1)] }), LIMITS.stopStringCharacters],
        ]
      : []),
  ])('exceeding the limit on %s is rejected before the request reaches the engine', async (_, chat, limit) => {
    const submitted = server.submitted.length;
    expect(await sendChat(chat())).toMatch(new RegExp(`\\b${limit}\\b`));
    expect(server.submitted).toHaveLength(submitted);
  });

  test('values at the limits are accepted, and brackets in strings do not count as nesting', async () => {
    const stop = createList(LIMITS.stopStrings, (index) => String(index).padEnd(LIMITS.stopStringCharacters, 'x'));
    const turns = [`\\"${'['.repeat(200)}\\`, '{'.repeat(200), '?'];
    expect(await sendChat({ ...withNesting(LIMITS.bodyDepth), turns, stop, choices: LIMITS.choices })).toBe('accepted');
    // This request exceeds only the tiny model's context window.
    expect(await sendChat({ tools: createTools(LIMITS.tools) })).toMatch(overflow);
  });
});

import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeEach, expect, it } from 'vitest';
import { formatStartupSummary } from '../../../../src/cli/startup-summary.ts';
import { formatLogLine } from '../../../../src/observability/explain/request-log.ts';
import { ANTHROPIC, startExplainServer } from '../../../support/explain/explain-server.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';
import { createUniqueText } from '../../../support/vendor-server.ts';

const cacheGroups = { hasFullAttention: true, recurrent: { pagesPerState: 4 } };
const limits = { cacheGroups, pageCount: 512 };
const server = await startExplainServer({ limits });
beforeEach(() => server.reset());

const createUserMessages = (content) => [{ role: 'user', content }];
const SYSTEM_LENGTH = 400;
/** The tokens of `<|im_start|>system\n…<|im_end|>\n<|im_start|>user\n`. */
const QUESTION_START = SYSTEM_LENGTH + 16;
const createChat = (system, question) => ({
  messages: [{ role: 'system', content: system }, ...createUserMessages(question)],
});

function evictCheckpoints() {
  const { checkpoints } = server.engine.kvCache.getInternalsForTesting().tree;
  for (const checkpoint of [...checkpoints.evictable]) checkpoints.delete(checkpoint);
}

it('names the tokens after the last checkpoint, in the explanation, the log, the metrics and the report', async () => {
  const document = createUniqueText(800);
  const [first, second, third] = await Array.fromAsync('xyz', (letter) =>
    server.explain({ prompt: document + letter.repeat(400) }, { path: '/v1/completions' }),
  );
  const lostTokens = 800 - 512;
  expect(second).toMatchObject({
    reason: 'missing_checkpoint',
    lostTokens,
    missingCheckpointTokens: lostTokens,
    comparedWith: first.id,
    tokens: { reused: 512 },
  });
  const { nodes } = await server.engine.snapshotTree(100);
  expect(nodes.filter(({ start }) => start >= 800).map(({ reuseCount }) => reuseCount)).not.toContain(1);
  expect(second.fix).toContain('breakpoint');
  expect(third).toMatchObject({ reason: 'hit', lostTokens: 0, tokens: { reused: 800 } });
  expect(third).not.toHaveProperty('missingCheckpointTokens');
  expect(JSON.parse(formatLogLine(second, 'model'))).toMatchObject({
    cause: 'missing_checkpoint',
    missingCheckpointTokens: lostTokens,
  });
  expect((await server.get('/cache/causes')).causes).toMatchObject([{ cause: 'missing_checkpoint', lostTokens }]);
  expect(await server.readMetrics()).toMatchObject({
    reprise_missing_checkpoint_tokens_total: lostTokens,
    'reprise_cache_lost_tokens_total{tenant="",feature="",cause="missing_checkpoint"}': lostTokens,
  });
});

it('reports an evicted checkpoint neither as an evicted prefix nor as a changed prompt', async () => {
  const system = createUniqueText(SYSTEM_LENGTH);
  const { id } = await server.explain({ system, messages: createUserMessages('Why?') }, ANTHROPIC);
  evictCheckpoints();
  const body = {
    system,
    messages: createUserMessages('How?'),
    max_tokens: 1,
    diagnostics: { previous_message_id: id },
  };
  const message = await server.postJson(ANTHROPIC.path, body);
  expect(message.diagnostics).toBeNull();
  expect(await server.get(`/cache/requests/${message.id}`)).toMatchObject({
    reason: 'missing_checkpoint',
    lostTokens: QUESTION_START,
  });
});

it('still reports evicted pages as an eviction', async () => {
  const chat = createChat(createUniqueText(SYSTEM_LENGTH), 'Why?');
  await server.explain(chat);
  await server.evictUnleasedPages();
  expect((await server.explain(chat)).reason).toBe('evicted');
});

it('counts a request as a hit although two questions start with the same word', async () => {
  const instructions = createUniqueText(SYSTEM_LENGTH);
  const createResponse = (input, fields) =>
    server.postJson('/v1/responses', { instructions, input, max_output_tokens: 16, ...fields });
  const { id } = await createResponse('Why me?');
  const response = await createResponse('Why not?', { prompt_cache_options: { comparison_response_id: id } });
  expect(response.prompt_cache_diagnostics).toEqual({ type: 'cache_hit' });
  expect(await server.get(`/cache/requests/${response.id}`)).toMatchObject({
    reason: 'hit',
    missingCheckpointTokens: 4,
  });
});

it('shows the checkpoints in the cache routes, the metrics and the start-up summary', async () => {
  const { tokens } = await server.explain(createChat(createUniqueText(SYSTEM_LENGTH), 'Why?'));
  const tree = await server.get('/cache/tree');
  expect(tree.nodes.flatMap(({ checkpoints }) => checkpoints ?? [])).toEqual([
    QUESTION_START,
    tokens.prompt - 1,
    tokens.prompt,
  ]);
  expect([tree.checkpointCount, (await server.get('/cache')).tenants[0].checkpoints]).toEqual([3, 3]);
  // A sequence needs two states beside its KV.
  const poolTokens = (512 - 2 * 4) * 16;
  expect(await server.get('/cache/overview')).toMatchObject({
    poolTokens,
    cacheGroups: 'full attention, recurrent state',
    load: { pages: { total: 512, inCheckpoints: 12 } },
  });
  expect(await server.readMetrics()).toMatchObject({
    reprise_checkpoints: 3,
    reprise_kv_checkpoint_pages: 12,
    reprise_kv_capacity_tokens: poolTokens,
  });
  const summary = await formatStartupSummary(
    { ...server, runnerDescription: { kvBytes: 512 * 2 ** 20, notes: [] } },
    {},
  );
  expect(summary).toContain('Groups   full attention, recurrent state; a checkpoint takes up to 4.0 MiB of the cache');
});

it("keeps a public prefix's checkpoints, and takes a marker's although its lease is denied", async () => {
  const system = createUniqueText(SYSTEM_LENGTH);
  const publicPrefixPath = join(createTempDirectory(), 'public.json');
  writeFileSync(publicPrefixPath, JSON.stringify(createChat(system, 'Hi')));
  const other = await startExplainServer({ limits, publicPrefixPath, tenantLeaseShare: 0.001 });
  await other.evictUnleasedPages();
  expect((await other.explain(createChat(system, 'Why?'))).tokens.reused).toBe(QUESTION_START);

  const marked = { type: 'text', text: createUniqueText(300), cache_control: { type: 'ephemeral' } };
  const [first, second] = await Array.fromAsync(['Why?', 'How?'], (text) =>
    other.explain({ messages: createUserMessages([marked, { type: 'text', text }]) }, ANTHROPIC),
  );
  expect([first.tokens.written, second.tokens.reused]).toEqual([0, '|user\n'.length + 300]);
});

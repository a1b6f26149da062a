import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Writable } from 'node:stream';
import { expect, it } from 'vitest';
import {
  createContentGenerator,
  createSystemMessage,
  createUserMessage,
} from '../../../../bench/support/chat-content.ts';
import { readPrices } from '../../../../src/observability/explain/prices.ts';
import { createLineWriter } from '../../../../src/observability/explain/request-log.ts';
import { ANTHROPIC, createBreakpointBlock, startExplainServer } from '../../../support/explain/explain-server.ts';
import { readAlertRules, readDashboardQueries } from '../../../support/metrics/queries.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

function writePricesFile(text) {
  const path = join(createTempDirectory(), 'prices.json');
  writeFileSync(path, text);
  return path;
}

const lines = [];
const pricesPath = writePricesFile('\ufeff{"anthropic": {"input": 1e6, "read": 1e5, "write": 2e6, "output": 5e6}}\r\n');
const server = await startExplainServer({ pricesPath, servedModelName: 'tiny', writeLog: (line) => lines.push(line) });
const { generateProse } = createContentGenerator(3);
const systemText = generateProse(1100);
const supportOptions = { ...ANTHROPIC, headers: { 'x-feature': 'support', 'x-api-key': 'hunter2' } };
const sendQuestion = (text) =>
  server.explain(
    { system: [createBreakpointBlock(systemText)], messages: [createUserMessage(text)], cache_salt: 'pepper' },
    supportOptions,
  );
const [write, read] = [await sendQuestion('First?'), await sendQuestion('Second?')];
for (const time of ['09:15', '09:16'])
  await server.explain({ messages: [createSystemMessage(`${time} ${systemText}`), createUserMessage('Hi')] });
await server.explain({ messages: [createSystemMessage('Unrelated'), createUserMessage('Hi')] });
const samples = await server.readMetrics();

it('prices a write and a read from the table', () => {
  const { prompt, written } = write.tokens;
  expect(written).toBeGreaterThan(1100);
  expect(write.cost).toEqual({ withCache: prompt + written + 5, withoutCache: prompt + 5 });
  expect(read.cost.withCache).toBeCloseTo(read.tokens.prompt - 0.9 * read.tokens.reused + 5);
});

it('counts tokens, reasons, sections, time and cost by tenant and feature', () => {
  const getSample = (name, labels = '') => samples[`reprise_${name}_total{tenant="",feature="support"${labels}}`];
  expect(getSample('cache_requests', ',reason="hit"')).toBe(1);
  expect(getSample('cache_requests', ',reason="evicted"')).toBe(0);
  expect(getSample('cache_lost_tokens', ',cause="timestamp"')).toBe(0);
  expect(getSample('cache_warnings', ',kind="cold_burst"')).toBe(0);
  for (const kind of Object.keys(read.tokens)) {
    expect(getSample('cache_tokens', `,kind="${kind}"`)).toBe(write.tokens[kind] + read.tokens[kind]);
  }
  expect(getSample('cache_section_tokens', ',section="system",kind="reused"')).toBe(read.sections[0].tokens);
  expect(getSample('prefill_saved_seconds')).toBeCloseTo(
    (read.tokens.reused * write.time.prefillMs) / write.tokens.prompt / 1000,
    9,
  );
  expect(getSample('cost_dollars', ',cache="with"')).toBeCloseTo(write.cost.withCache + read.cost.withCache);
  expect(getSample('output_cost_dollars')).toBe(10);
  expect(samples['reprise_cache_lost_tokens_total{tenant="",feature="",cause="timestamp"}']).toBeGreaterThan(1100);
});

it('serves the llm_cache series, in which reusing only the template preamble is a miss', () => {
  const getSample = (name, provider, labels = '') =>
    samples[`llm_${name}{provider="${provider}",model="tiny"${labels}}`];
  const names = ['hits', 'misses', 'read_tokens', 'creation_tokens'].map((name) => `cache_${name}_total`);
  expect(names.map((name) => getSample(name, 'anthropic'))).toEqual([1, 1, read.tokens.reused, write.tokens.written]);
  expect(names.map((name) => getSample(name, 'openai'))).toEqual([0, 3, 0, 0]);
  const getDurationCount = (provider, status) =>
    getSample('request_duration_seconds_count', provider, `,cache_status="${status}"`);
  expect([
    getDurationCount('anthropic', 'hit'),
    getDurationCount('anthropic', 'creation'),
    getDurationCount('openai', 'miss'),
  ]).toEqual([1, 1, 3]);
});

it("counts a named cache's token-hours, and prices them", async () => {
  const config = { systemInstruction: 'Be brief.', ttl: '7200s' };
  const { usageMetadata } = await server.gemini3.caches.create({ model: 'any', config });
  server.advanceMinutes(60);
  const laterSamples = await server.readMetrics();
  const tokenHours = laterSamples['reprise_named_cache_token_hours_total{tenant=""}'];
  expect(tokenHours).toBeCloseTo(usageMetadata.totalTokenCount, 1);
  expect(laterSamples['reprise_named_cache_cost_dollars_total{tenant=""}']).toBeCloseTo((tokenHours * 4.5) / 1e6, 9);
});

it('logs one line for each request, with no text, salt or key', () => {
  const records = lines.slice(0, 5).map((line) => JSON.parse(line));
  expect(records.map(({ reason }) => reason)).toEqual(['first_seen', 'hit', 'first_seen', 'diverged', 'first_seen']);
  expect(records[1]).toMatchObject({ id: read.id, feature: 'support', model: 'tiny', tokens: read.tokens });
  expect(records[3].cause).toBe('timestamp');
  expect(lines.join()).not.toMatch(new RegExp(`hunter2|pepper|Second|${systemText.slice(0, 12)}|\n`));
});

it('drops log lines when the reader has stalled', () => {
  const stalled = new Writable({ write() {} });
  const writeLine = createLineWriter(stalled);
  for (let count = 0; count < 3000; count++) writeLine('x'.repeat(1000));
  expect(stalled.writableLength).toBeGreaterThan(1e6);
  expect(stalled.writableLength).toBeLessThan(1.1e6);
});

it('bounds the feature label', async () => {
  const getFeatureLabel = async (feature) =>
    (await server.explain({ messages: [createUserMessage('Hi')] }, { headers: { 'x-feature': feature } })).feature;
  expect([await getFeatureLabel('a"b}'), await getFeatureLabel('x'.repeat(65))]).toEqual(['other', 'other']);
  const labels = [];
  for (let count = 0; count < 33; count++) labels.push(await getFeatureLabel(`f${count}`));
  expect([...labels.slice(-3), await getFeatureLabel('support')]).toEqual(['f30', 'other', 'other', 'support']);
});

it.each([
  ['{"acme": {}}', '"acme" is not one of: openai, anthropic, gemini'],
  ['{"openai": {"cached": 1}}', '"cached" is not one of: input, read'],
  ['{"openai": {"input": "2.5"}}', 'openai.input must be a non-negative number'],
  ['{"openai": {"input": -1}}', 'openai.input must be a non-negative number'],
  ['{"openai": 3}', 'openai must be an object'],
])('rejects the prices %s', (text, message) => {
  expect(() => readPrices(writePricesFile(text))).toThrow(message);
});

it('has a series for each name, label and label value in the Grafana dashboard and the alerts', async () => {
  await server.gemini3.caches.create({ model: 'any', config: { systemInstruction: 'Be brief.' } });
  await server.explain({ messages: [createUserMessage('Hi')], max_tokens: 2 });
  const served = Object.keys(await server.readMetrics());
  const queries = [...readDashboardQueries(), readAlertRules()].join('\n');
  const selectors = [...queries.matchAll(/(?:by \(([^)]*)\) \((?:\w+\()?)?(?<!:)\b(reprise_\w+)(?:\{([^}]*)\})?/g)];
  expect(selectors.length).toBeGreaterThan(40);
  for (const [selector, grouped = '', name, matchers = ''] of selectors) {
    const expectedLabels = [...`${grouped},${matchers}`.matchAll(/(\w+)(?:=~?"([^"]*)")?/g)].map(
      ([, label, value = '$']) => new RegExp(`[{,]${label}="(${value.startsWith('$') ? '.*' : value})"`),
    );
    const isServed = (series) => series.split('{')[0] === name && expectedLabels.every((label) => label.test(series));
    expect(served.some(isServed), selector).toBe(true);
  }
});

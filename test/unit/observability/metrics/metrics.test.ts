import { readFileSync } from 'node:fs';
import { expect, it } from 'vitest';
import { resolvePackagePath } from '../../../../src/common/package-path.ts';
import { startTestServer } from '../../../support/test-server.ts';

const server = await startTestServer({ limits: { pageCount: 8 } });
const sendCompletion = (prompt) => server.postJson('/v1/completions', { prompt, max_tokens: 3, ignore_eos: true });

it('counts tokens, pages and latencies by cache status', async () => {
  for (const prompt of ['a'.repeat(40), 'a'.repeat(40), `aa${'b'.repeat(38)}`]) await sendCompletion(prompt);
  await server.readMetrics();
  const samples = await server.readMetrics();
  expect(samples).toMatchObject({
    reprise_prompt_tokens_total: 120,
    reprise_reused_tokens_total: 41,
    reprise_computed_tokens_total: 79,
    reprise_generated_tokens_total: 9,
    'reprise_time_to_first_token_seconds_count{cache_status="miss"}': 1,
    'reprise_time_to_first_token_seconds_count{cache_status="hit"}': 1,
    'reprise_time_to_first_token_seconds_count{cache_status="partial"}': 1,
    reprise_inter_token_seconds_count: 6,
    reprise_queue_seconds_count: 3,
    'reprise_request_seconds_count{outcome="completed"}': 3,
    'reprise_kv_pages{state="active"}': 0,
    reprise_kv_capacity_tokens: 128,
  });
  expect(samples['reprise_kv_pages{state="cached"}'] + samples['reprise_kv_pages{state="free"}']).toBe(8);
  await sendCompletion('c'.repeat(120));
  expect((await server.readMetrics()).reprise_evicted_tokens_total).toBeGreaterThan(0);
});

it('serves the metrics that docs/metrics.md lists', async () => {
  const response = await fetch(`${server.url}/metrics`);
  expect(response.headers.get('content-type')).toMatch(/^text\/plain; version=0.0.4/);
  const extractNames = (text, pattern) => [...text.matchAll(pattern)].map(([, name]) => name).sort();
  const docs = readFileSync(resolvePackagePath('docs/metrics.md'), 'utf8');
  expect(extractNames(await response.text(), /^# TYPE (\S+)/gm)).toEqual(extractNames(docs, /^\| `([\w:]+)`/gm));
});

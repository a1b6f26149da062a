import { afterAll, beforeEach, expect, it } from 'vitest';
import { createContentGenerator } from '../../../bench/support/chat-content.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { startServer } from '../../../src/server/start-server.ts';
import { createExplainClient } from '../../support/explain/explain-server.ts';
import {
  createCacheMissPairs,
  generateAgentTraffic,
  generateChatTraffic,
  generateRagTraffic,
} from '../../support/explain/traffic.ts';

// A diagnosis depends on the tokenizer and the template, not on the weights.
const { url, close } = await startServer({
  port: 0,
  runnerModule: resolvePackagePath('test/support/fake-runner.ts'),
  runner: { vocabularySize: 49_152, maxModelLength: 8192, pageCount: 8192 },
});
const server = createExplainClient(url);
beforeEach(server.reset);
afterAll(() => close());

it.each(Object.entries(createCacheMissPairs(7)))(
  "diagnoses %s with the default model's tokenizer",
  async (_, { cause, bodies }) => {
    const { id } = await server.explain(bodies[0]);
    const second = await server.explain(bodies[1]);
    expect(second).toMatchObject({ comparedWith: id, divergence: { cause, token: second.tokens.reused } });
  },
);

it.each([generateChatTraffic, generateRagTraffic, generateAgentTraffic])(
  'reports no causes or warnings for %o',
  async (generateTraffic) => {
    for (const body of generateTraffic(createContentGenerator(11), 30)) await server.explain(body);
    expect(await server.get('/cache/causes')).toMatchObject({
      causes: [],
      warnings: [],
      totals: { byReason: { hit: 29 } },
    });
  },
);

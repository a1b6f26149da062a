import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { beforeEach, describe, expect, it } from 'vitest';
import {
  createAssistantMessage,
  createContentGenerator,
  createSystemMessage,
  createUserMessage,
} from '../../../../bench/support/chat-content.ts';
import {
  ANTHROPIC,
  createBreakpointBlock,
  getWarningKinds,
  startExplainServer,
} from '../../../support/explain/explain-server.ts';
import {
  createCacheMissPairs,
  generateAgentTraffic,
  generateChatTraffic,
  generateRagTraffic,
} from '../../../support/explain/traffic.ts';
import { AGENT_TEMPLATE } from '../../../support/test-server.ts';
import { createTempDirectory } from '../../../support/tiny-models.ts';

const { generateProse, generateQuestion } = createContentGenerator(1);

describe.each([
  ['its own template', undefined],
  ['a template with tools and reasoning', AGENT_TEMPLATE],
])('a model with %s', async (_, chatTemplatePath) => {
  const server = await startExplainServer({ chatTemplatePath });
  beforeEach(server.reset);

  it.each(Object.entries(createCacheMissPairs(7)))('diagnoses %s', async (_name, { cause, bodies }) => {
    const first = await server.explain(bodies[0]);
    expect(first.reason).toBe('first_seen');
    const second = await server.explain(bodies[1]);
    expect(second).toMatchObject({ reason: 'diverged', comparedWith: first.id, divergence: { cause } });
    expect(second.divergence.token).toBe(second.tokens.reused);
    expect(second.lostTokens).toBeGreaterThan(450);
    expect(second.lostTokens).toBeLessThanOrEqual(second.tokens.prompt - second.tokens.reused);
  });

  it.each([generateChatTraffic, generateRagTraffic, generateAgentTraffic])(
    'reports no causes or warnings for %o',
    async (generateTraffic) => {
      for (const body of generateTraffic(createContentGenerator(11), 30)) await server.explain(body);
      const { causes, warnings, totals } = await server.get('/cache/causes');
      expect({ causes, warnings, ...totals.byReason }).toMatchObject({
        causes: [],
        warnings: [],
        first_seen: 1,
        hit: 29,
      });
    },
  );
});

const server = await startExplainServer();
beforeEach(server.reset);

it('reports the location of a change and an excerpt of both prompts', async () => {
  const instructions = generateProse(600);
  const createBody = (time) => ({
    messages: [createSystemMessage(`Café rules. It is ${time}.\n${instructions}`), createUserMessage('Hi')],
  });
  await server.explain(createBody('09:15'));
  const { divergence, fix } = await server.explain(createBody('09:42'));
  expect(divergence).toMatchObject({ section: 'system', place: { at: 'message', message: 0, offset: 21 } });
  expect(divergence.excerpt).toEqual({
    shared: expect.stringMatching(/Café rules. It is 09:$/),
    previous: `15.\n${instructions}`.slice(0, 60),
    current: `42.\n${instructions}`.slice(0, 60),
  });
  expect(fix).toMatch(/^Move the date or time/);
});

it('reports dynamic_first for static text after a long dynamic part, from the eighth request', async () => {
  const instructions = generateProse(700);
  const causes = [];
  for (let index = 0; index < 9; index++) {
    causes.push(
      (
        await server.explain({
          messages: [createUserMessage(`${generateProse(900)}\n${instructions}\n${generateQuestion()}`)],
        })
      ).divergence?.cause,
    );
  }
  expect(causes).toEqual([...Array(7).fill(undefined), 'dynamic_first', 'dynamic_first']);
});

it('diagnoses a change in a raw prompt', async () => {
  const instructions = generateProse(600);
  const explainCompletion = (day) =>
    server.explain({ prompt: `2030-01-0${day} ${instructions}` }, { path: '/v1/completions' });
  await explainCompletion(1);
  expect(await explainCompletion(2)).toMatchObject({ sections: [], divergence: { cause: 'timestamp', token: 9 } });
});

it('attributes the divergence to the template when the messages are unchanged', async () => {
  const chatTemplatePath = join(createTempDirectory(), 'counting.jinja');
  writeFileSync(
    chatTemplatePath,
    '{{ messages | length }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}',
  );
  const countingServer = await startExplainServer({ chatTemplatePath });
  const messages = [createSystemMessage(generateProse(600)), createUserMessage('Hi')];
  await countingServer.explain({ messages });
  const next = await countingServer.explain({
    messages: [...messages, createAssistantMessage('Hello'), createUserMessage('Go on')],
  });
  expect(next.divergence.cause).toBe('template');
});

it('counts a new question after a shared prefix as a hit, but not reuse of the template preamble alone', async () => {
  const reasons = [];
  for (const messages of [
    [createUserMessage('One?')],
    [createUserMessage('Two?')],
    [createUserMessage('Two?')],
    [createSystemMessage('Be brief.'), createUserMessage('A?')],
    [createSystemMessage('Be brief.'), createUserMessage('B?')],
  ]) {
    reasons.push((await server.explain({ messages })).reason);
  }
  expect(reasons).toEqual(['first_seen', 'first_seen', 'hit', 'first_seen', 'hit']);
});

describe('a prefix that is no longer cached', async () => {
  const smallServer = await startExplainServer({ limits: { pageCount: 256 }, eviction: 'lru' });

  it('is reported as evicted if it had no lease', async () => {
    const body = { messages: [createSystemMessage(generateProse(1200)), createUserMessage('Hi')] };
    const first = await smallServer.explain(body);
    await smallServer.evictUnleasedPages();
    const { reason, lostTokens, tokens, comparedWith } = await smallServer.explain(body);
    expect([reason, comparedWith, lostTokens]).toEqual(['evicted', first.id, tokens.prompt - tokens.reused - 1]);
  });

  it('is reported as expired if its lease timed out', async () => {
    const body = { system: [createBreakpointBlock(generateProse(1200))], messages: [createUserMessage('Hi')] };
    await smallServer.explain(body, ANTHROPIC);
    await smallServer.evictUnleasedPages();
    expect((await smallServer.explain(body, ANTHROPIC)).reason).toBe('hit');
    smallServer.advanceMinutes(6);
    await smallServer.evictUnleasedPages();
    expect((await smallServer.explain(body, ANTHROPIC)).reason).toBe('expired');
  });
});

describe('warnings', () => {
  async function collectWarnings(count, buildBody, options = ANTHROPIC) {
    const warnings = [];
    for (let index = 0; index < count; index++)
      warnings.push(getWarningKinds(await server.explain(buildBody(index), options)).join());
    return warnings;
  }
  const instructions = generateProse(1200);

  it('are absent where the breakpoints are placed correctly', async () => {
    expect(
      await collectWarnings(3, () => ({
        system: [createBreakpointBlock(instructions)],
        messages: [createUserMessage([createBreakpointBlock(generateQuestion())])],
      })),
    ).toEqual(['', '', '']);
  });

  it('report a prefix with no cache_control', async () => {
    expect(
      await collectWarnings(2, () => ({ system: instructions, messages: [createUserMessage(generateQuestion())] })),
    ).toEqual(['', 'no_breakpoint']);
  });

  it('report a prefix under the minimum', async () => {
    const buildBody = () => ({
      model: 'claude-haiku-4-5',
      system: [createBreakpointBlock(instructions)],
      messages: [createUserMessage(generateQuestion())],
    });
    expect(await collectWarnings(2, buildBody)).toEqual(['', 'under_minimum']);
  });

  it('report a breakpoint after changing text', async () => {
    const buildBody = () => ({
      system: instructions,
      messages: [createUserMessage([createBreakpointBlock(generateQuestion())])],
    });
    expect(await collectWarnings(2, buildBody)).toEqual(['', 'breakpoint_after_change']);
  });

  it('report cache writes that expire unread', async () => {
    const buildBody = () => {
      server.advanceMinutes(2);
      return { messages: [createUserMessage([createBreakpointBlock(generateProse(1200))])] };
    };
    expect(await collectWarnings(4, buildBody)).toEqual(['', '', '', 'writes_never_read']);
  });

  it('report the fourth retry of a truncated prompt, but not warm-up requests', async () => {
    const buildBody = (max_tokens) => () => ({
      messages: [createUserMessage('Write it all')],
      max_tokens,
      min_tokens: max_tokens,
    });
    expect(await collectWarnings(6, buildBody(1), {})).toEqual(Array(6).fill(''));
    expect(await collectWarnings(6, buildBody(4), {})).toEqual(['', '', '', '', 'retry_loop', 'retry_loop']);
  });

  it('report a stampede on a cold prefix, with no request diagnosed as evicted', async () => {
    const manualServer = await startExplainServer({ manual: true });
    const requests = Array.from({ length: 6 }, () =>
      manualServer.explain({ messages: [createSystemMessage(instructions), createUserMessage(generateQuestion())] }),
    );
    await expect.poll(() => manualServer.submitted.length).toBe(6);
    for (let step = 0; step < 100; step++) manualServer.engine.step();
    const explanations = await Promise.all(requests);
    expect(explanations.map(({ reason }) => reason).sort()).toEqual(['first_seen', ...Array(5).fill('hit')]);
    expect(explanations.flatMap(getWarningKinds)).toEqual(Array(3).fill('cold_burst'));
  });

  it('report a named cache that costs more than it saves', async () => {
    const {
      gemini3: { caches, models },
    } = server;
    const { name } = await caches.create({ model: 'any', config: { systemInstruction: instructions, ttl: '7200s' } });
    const readNamedCache = () =>
      models.generateContent({
        model: 'any',
        contents: generateQuestion(),
        config: { cachedContent: name, maxOutputTokens: 1 },
      });
    await readNamedCache();
    server.advanceMinutes(20);
    expect((await server.get('/cache/causes')).warnings).toMatchObject([{ kind: 'idle_named_cache', requests: 1 }]);
    await readNamedCache();
    expect((await server.get('/cache/causes')).warnings).toEqual([]);
  });
});

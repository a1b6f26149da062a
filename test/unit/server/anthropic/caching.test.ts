import { describe, expect, it } from 'vitest';
import { AGENT_TEMPLATE } from '../../../support/test-server.ts';
import { createUniqueText, startVendorServer } from '../../../support/vendor-server.ts';

const createCacheControl = (ttl) => ({ type: 'ephemeral', ttl });
const createBreakpointBlock = (text, ttl) => ({ type: 'text', text, cache_control: createCacheControl(ttl) });
const createUserMessage = (content = 'Hello') => ({ role: 'user', content });
/** A control token and "system\n". */
const SYSTEM_HEADER_TOKENS = 8;

function createSender({ anthropic }) {
  return async (fields) => {
    const body = { model: 'claude-sonnet-4-5', messages: [createUserMessage()], ...fields };
    const { input_tokens: promptTokens } = await anthropic.messages.countTokens(body);
    const { usage } = await (body.stream
      ? anthropic.messages.stream({ max_tokens: 1, ...body }).finalMessage()
      : anthropic.messages.create({ max_tokens: 1, ...body }));
    const { cache_read_input_tokens: read, cache_creation_input_tokens: written, cache_creation: split } = usage;
    expect(usage.input_tokens + read + written).toBe(promptTokens);
    expect(split.ephemeral_5m_input_tokens + split.ephemeral_1h_input_tokens).toBe(written);
    return { read, written, oneHourTokens: split.ephemeral_1h_input_tokens, promptTokens };
  };
}

describe('cache_control', async () => {
  const server = await startVendorServer({ chatTemplatePath: AGENT_TEMPLATE });
  const sendMessage = createSender(server);
  async function sendCold(fields) {
    server.advanceMinutes(61);
    await server.model.resetPrefixCache();
    return sendMessage(fields);
  }

  it.each([false, true])('splits cache writes by TTL, with stream: %s', async (stream) => {
    const body = {
      system: [createBreakpointBlock(createUniqueText(300), '1h'), createBreakpointBlock(createUniqueText(200))],
      stream,
    };
    const oneHourTokens = SYSTEM_HEADER_TOKENS + 300;
    const cold = await sendCold(body);
    expect(cold).toMatchObject({ read: 0, oneHourTokens, written: oneHourTokens + 201 });
    expect(await sendMessage(body)).toMatchObject({ read: cold.promptTokens - 1, written: 0 });
  });

  const call = { type: 'tool_use', id: 'toolu_1', name: 'look', input: { at: 'CALL' } };
  const result = { type: 'tool_result', tool_use_id: 'toolu_1', content: 'RESULT' };
  const buildAgentRequest = ({ tool, use = call, toolResult = result, last = 'LAST', ...fields }) => ({
    tools: [{ name: 'look', input_schema: { type: 'object', title: 'TOOL' }, ...tool }],
    system: 'SYSTEM',
    messages: [
      createUserMessage('FIRST'),
      { role: 'assistant', content: [use] },
      createUserMessage([toolResult].concat(last === 'LAST' ? { type: 'text', text: last } : last)),
    ],
    ...fields,
  });
  const cacheControl = { cache_control: createCacheControl() };

  it.each([
    ['a tool', { tool: cacheControl }, 'TOOL', 'SYSTEM'],
    ['a call', { use: { ...call, ...cacheControl } }, 'CALL', 'RESULT'],
    ['a result', { toolResult: { ...result, ...cacheControl } }, 'RESULT', 'LAST'],
    [
      'text in a result',
      { toolResult: { ...result, content: [createBreakpointBlock('HEAD'), { type: 'text', text: 'TAIL' }] } },
      'HEAD',
      'TAIL',
    ],
    ['the request', cacheControl, 'LAST', '<think>'],
  ])('writes up to a breakpoint on %s', async (_location, fields, inside, outside) => {
    const { written } = await sendCold(buildAgentRequest(fields));
    expect(server.getLastPrompt().slice(0, written)).toContain(inside);
    expect(server.getLastPrompt().slice(0, written)).not.toContain(outside);
  });

  it('hits without a breakpoint, and does not render `cache_control` into the prompt', async () => {
    const text = createUniqueText(300);
    const { promptTokens, written } = await sendCold({ system: text });
    expect(written).toBe(0);
    expect((await sendMessage({ system: [createBreakpointBlock(text)] })).read).toBe(promptTokens - 1);
  });

  it('warms with max_tokens 0', async () => {
    const body = {
      model: 'any',
      system: [createBreakpointBlock(createUniqueText(300))],
      messages: [createUserMessage('warm-up')],
      max_tokens: 0,
    };
    expect(await server.anthropic.messages.create(body)).toMatchObject({
      content: [],
      stop_reason: 'max_tokens',
      usage: { output_tokens: 0 },
    });
    expect((await sendMessage({ system: body.system })).read).toBeGreaterThan(300);
    await expect(server.anthropic.messages.create({ ...body, stream: true })).rejects.toThrow(/max_tokens/);
  });

  it('keeps a leased prefix under eviction pressure until it expires, and renews it on each hit', async () => {
    const [fiveMinuteSystem, oneHourSystem, unleasedSystem] = [
      [createBreakpointBlock(createUniqueText(600))],
      [createBreakpointBlock(createUniqueText(600), '1h')],
      createUniqueText(600),
    ];
    await sendCold({ system: fiveMinuteSystem });
    await sendMessage({ system: oneHourSystem });
    await sendMessage({ system: unleasedSystem });
    async function isCachedAfter(system, minutes) {
      server.advanceMinutes(minutes);
      await server.evictUnleasedPages();
      return (await sendMessage({ system })).read >= 600;
    }
    expect(await isCachedAfter(unleasedSystem, 0)).toBe(false);
    expect(await isCachedAfter(fiveMinuteSystem, 4.9)).toBe(true);
    expect(await isCachedAfter(fiveMinuteSystem, 4.9)).toBe(true);
    expect(await isCachedAfter(fiveMinuteSystem, 5.1)).toBe(false);
    expect(await isCachedAfter(oneHourSystem, 45)).toBe(true);
    expect(await isCachedAfter(oneHourSystem, 60.1)).toBe(false);
  });

  it('reports no write if the lease quota is exhausted', async () => {
    await sendCold({});
    const responses = [];
    for (let index = 0; index < 4; index++)
      responses.push(await sendMessage({ system: [createBreakpointBlock(createUniqueText(2500))] }));
    expect(responses[0].written).toBeGreaterThan(2400);
    expect(responses[3].written).toBe(0);
  });

  const createBreakpointBlocks = (count) => Array.from({ length: count }, () => createBreakpointBlock('text'));
  it.each([
    [{ system: createBreakpointBlocks(5) }, 'A maximum of 4 blocks with cache_control may be provided. Found 5.'],
    [{ system: createBreakpointBlocks(4), ...cacheControl }, 'Found 5.'],
    [
      { system: [createBreakpointBlock('a'), createBreakpointBlock('b', '1h')] },
      "a ttl='1h' cache_control block must not come after a ttl='5m'",
    ],
    [
      { messages: [createUserMessage([createBreakpointBlock('a', '1h')])], ...cacheControl },
      'has the ttl 5m, which differs',
    ],
    [{ system: [createBreakpointBlock('a', '2h')] }, "'system[0].cache_control.ttl' must be one of: 5m, 1h"],
  ])('rejects breakpoints that Anthropic rejects (%#)', async (fields, message) => {
    await expect(sendMessage(fields)).rejects.toMatchObject({ status: 400, message: expect.stringContaining(message) });
  });

  it('accepts four breakpoints, a top-level one that repeats the last, and null', async () => {
    const system = [...createBreakpointBlocks(3), { type: 'text', text: 'text', cache_control: null }];
    expect(
      (
        await sendCold({
          system,
          messages: [createUserMessage([createBreakpointBlock('last', null)])],
          ...cacheControl,
        })
      ).written,
    ).toBeGreaterThan(0);
  });
});

describe('--usage vendor', async () => {
  const server = await startVendorServer({ usage: 'vendor' });
  const sendMessage = createSender(server);
  const noCacheUsage = { read: 0, written: 0 };

  it('counts only up to breakpoints, separately for each model, until they expire', async () => {
    const system = [createBreakpointBlock(createUniqueText(1100))];
    const prefix = SYSTEM_HEADER_TOKENS + 1100;
    expect(await sendMessage({ system })).toMatchObject({ read: 0, written: prefix });
    expect(await sendMessage({ system })).toMatchObject({ read: prefix, written: 0 });
    expect(await sendMessage({ system: system[0].text })).toMatchObject(noCacheUsage);
    expect(await sendMessage({ system, model: 'claude-sonnet-4-6' })).toMatchObject({ read: 0, written: prefix });
    server.advanceMinutes(5.1);
    expect(await sendMessage({ system })).toMatchObject({ read: 0, written: prefix });
  });

  it.each([
    ['claude-opus-5', 512],
    ['claude-sonnet-4-5', 1024],
    ['claude-opus-4-7', 2048],
  ])("applies %s's minimum of %i tokens", async (model, minimum) => {
    const sendWithLength = (tokens) =>
      sendMessage({ model, system: [createBreakpointBlock(createUniqueText(tokens - SYSTEM_HEADER_TOKENS))] });
    expect(await sendWithLength(minimum - 1)).toMatchObject(noCacheUsage);
    expect((await sendWithLength(minimum)).written).toBe(minimum);
  });

  it.each([
    [19, true],
    [20, false],
  ])('finds an entry %i blocks before a breakpoint: %s', async (distance, isFound) => {
    const text = createUniqueText(1100);
    const { written } = await sendMessage({ messages: [createUserMessage([createBreakpointBlock(text)])] });
    const interveningBlocks = Array.from({ length: distance - 1 }, () => ({ type: 'text', text: 'more' }));
    const { read } = await sendMessage({
      messages: [createUserMessage([{ type: 'text', text }, ...interveningBlocks, createBreakpointBlock('end')])],
    });
    expect(read).toBe(isFound ? written : 0);
  });

  it('counts consecutive tool calls, and consecutive tool results, as one block each', async () => {
    const text = createUniqueText(1100);
    const { written } = await sendMessage({ messages: [createUserMessage([createBreakpointBlock(text)])] });
    const ids = Array.from({ length: 12 }, (_, index) => `toolu_${index}`);
    const messages = [
      createUserMessage(text),
      { role: 'assistant', content: ids.map((id) => ({ type: 'tool_use', id, name: 'look', input: {} })) },
      createUserMessage(ids.map((id) => ({ type: 'tool_result', tool_use_id: id, content: 'ok' }))),
    ];
    expect((await sendMessage({ messages, cache_control: createCacheControl() })).read).toBe(written);
  });
});

import { describe, expect, it, vi } from 'vitest';
import { deserializeBatches, serializeBatches } from '../../../../src/common/threads/batched-clone.ts';
import { runToCompletion } from '../../../../src/common/threads/time-slices.ts';
import { computeChatLayout, encodeConversation } from '../../../../src/generation/input/encode-conversation.ts';
import { MAX_INLINE_COST } from '../../../../src/generation/input/render-cost.ts';
import { decodeRawText } from '../../../../src/generation/output/detokenizer.ts';
import { createTokenizerStub, createUserMessage, FAMILIES } from '../../../support/tokenizer/fixtures.ts';

const createSystemMessage = (content) => ({ role: 'system', content });
const tools = ['weather', 'clock'].map((name) => ({ name, description: 'Looks', parameters: { type: 'object' } }));
const BILLING_HEADER = 'x-anthropic-billing-header: cc_version=2.1; cch=abc;\n';
const TOOL_LOOP = [
  createSystemMessage(`${BILLING_HEADER}Be brief`),
  createUserMessage('Rain or shine'),
  { role: 'assistant', content: '', toolCalls: [{ id: 'call_1', name: 'weather', argumentsJson: '{"z":1,"a":2}' }] },
  { role: 'assistant', content: '', toolCalls: [{ id: 'toolu_abcdefghi', name: 'clock', argumentsJson: '' }] },
  { role: 'tool', toolCallId: 'call_1', content: 'Drizzle' },
  { role: 'tool', toolCallId: 'toolu_abcdefghi', content: 'Noon' },
  createSystemMessage('Hurry up'),
  { role: 'assistant', content: 'Wet at twelve' },
  createUserMessage('Thank you'),
];
const buildConversation = (count) => ({ messages: TOOL_LOOP.slice(0, count), tools, generationPromptMode: 'add' });

describe.each(FAMILIES)('a tool loop for %s', (family) => {
  const tokenizer = createTokenizerStub(family);
  const renderPrompt = async (chat) =>
    decodeRawText(tokenizer, (await encodeConversation(tokenizer, chat, [], '')).tokens);

  it('renders all content in order, and only appends during the loop', async () => {
    const [first, second] = await Promise.all([buildConversation(2), buildConversation(7)].map(renderPrompt));
    expect(second).toMatch(/Be brief.*Rain or shine.*\{"z": 1, "a": 2\}.*Drizzle.*Noon.*Hurry up/s);
    expect(first).toMatch(/weather.*clock/s);
    expect(first).not.toContain('billing');
    expect(second.slice(0, first.length)).toBe(first);
  });

  it('returns the same tokens and counts when rendered on a task thread', async () => {
    // The task's module keeps the template of the first model that it sees, so each family gets an instance.
    const task = await import(`../../../../src/generation/input/render-conversation-task.ts?${family}`);
    const runTask = vi.fn(async (_modulePath, input) => {
      const received = runToCompletion(deserializeBatches(runToCompletion(serializeBatches(input))));
      return runToCompletion(serializeBatches(task.runTask(received)));
    });
    const locations = [
      { at: 'tool', tool: 1 },
      ...TOOL_LOOP.flatMap((_, message) => [undefined, 0, 3].map((offset) => ({ at: 'message', message, offset }))),
      ...Array(MAX_INLINE_COST).fill({ at: 'tool', tool: tools.length }),
    ];
    const encode = (taskRunner) =>
      encodeConversation(tokenizer, buildConversation(9), locations, '', taskRunner, { breakpointCount: 30 });
    const expected = await encode(undefined);
    expect(expected.forks.stableTokenCounts).toHaveLength(30);
    expect(await encode(runTask)).toEqual(expected);
    expect(runTask).toHaveBeenCalledOnce();
  });

  it('maps each location to a token count, without changing the prompt', async () => {
    const ends = [
      [{ at: 'message', message: 0, offset: BILLING_HEADER.length + 2 }, /Be$/],
      [{ at: 'message', message: 1 }, /shine$/],
      [{ at: 'message', message: 3 }, /clock[^D]*$/],
      [{ at: 'message', message: 5 }, /Noon$/],
      [{ at: 'end' }, /Thank you$/],
    ];
    const locations = ends.map(([location]) => location);
    const { tokens, tokenCounts } = await encodeConversation(tokenizer, buildConversation(9), locations, '');
    expect(decodeRawText(tokenizer, tokens)).toBe(await renderPrompt(buildConversation(9)));
    for (const [index, [, end]] of ends.entries()) {
      expect(decodeRawText(tokenizer, tokens.subarray(0, tokenCounts[index]))).toMatch(end);
    }
  });

  it('splits the prompt into contiguous sections, and maps a token to its message', async () => {
    const { tokens, sections, locateToken } = await computeChatLayout(tokenizer, buildConversation(9), '');
    const texts = sections.map(({ start, end }) => decodeRawText(tokenizer, tokens.subarray(start, end)));
    const getSectionText = (expectedKind) => texts.filter((_, index) => sections[index].kind === expectedKind).join('');
    expect(texts.join('')).toBe(decodeRawText(tokenizer, tokens));
    const samples = { tools: 'Looks', system: 'Be brief', history: 'Drizzle', lastTurn: 'Thank you' };
    for (const [kind, sample] of Object.entries(samples)) expect(getSectionText(kind)).toContain(sample);
    const indexAfterRain = tokens.findIndex((_, index) =>
      decodeRawText(tokenizer, tokens.subarray(0, index)).endsWith('Rain'),
    );
    expect(locateToken(indexAfterRain)).toEqual({ at: 'message', message: 1, offset: 4 });
    expect(locateToken(tokens.length)).toEqual({ at: 'end' });
  });

  it('finds the end of a call whose arguments are not an object', async () => {
    const call = { role: 'assistant', content: '', toolCalls: [{ id: 'call_1', name: 'clock', argumentsJson: '12' }] };
    const chat = { messages: [createUserMessage('When'), call, TOOL_LOOP[4]], tools, generationPromptMode: 'add' };
    const { tokens, tokenCounts } = await encodeConversation(tokenizer, chat, [{ at: 'message', message: 1 }], '');
    expect(decodeRawText(tokenizer, tokens.subarray(0, tokenCounts[0]))).toMatch(/When.*clock.*1/s);
  });

  it.each([undefined, tools])('renders a chat that the assistant opens (%#)', async (chatTools) => {
    const turns = [{ role: 'assistant', content: 'Welcome' }, createUserMessage('Where'), ...TOOL_LOOP.slice(2, 6)];
    for (const leading of [[], [createSystemMessage('Be brief')]]) {
      const render = (messages) =>
        renderPrompt({ messages: [...leading, ...messages], tools: chatTools, generationPromptMode: 'add' });
      const prompt = await render(turns.slice(0, 2));
      expect(prompt).toMatch(/Welcome.+Where/s);
      const asUser = await render([createUserMessage('Welcome'), { role: 'assistant', content: 'Yes' }, turns[1]]);
      expect(prompt.split('Welcome')[0]).not.toBe(asUser.split('Welcome')[0]);
      if (chatTools) expect(await render(turns.slice(2))).toMatch(/"z": 1.*Drizzle.*Noon/s);
    }
  });

  it('renders tools and a system prompt with no user message', async () => {
    expect(await renderPrompt({ ...buildConversation(1), generationPromptMode: 'none' })).toMatch(
      /clock.*Be brief|Be brief.*clock/s,
    );
  });
});

import { describe, expect, it, vi } from 'vitest';
import { getCommonPrefixLength } from '../../../../src/common/radix.ts';
import { runToCompletion } from '../../../../src/common/threads/time-slices.ts';
import { encodeConversation } from '../../../../src/generation/input/encode-conversation.ts';
import { findSharedOffset } from '../../../../src/tokenizer/shared-offset.ts';
import {
  createTestEncoder,
  createTokenizerStub,
  createUserMessage,
  FAMILIES,
} from '../../../support/tokenizer/fixtures.ts';

const SYSTEM_MESSAGE = { role: 'system', content: 'Answer in the fewest words.' };
const TOOLS = ['weather', 'clock'].map((name) => ({ name, description: 'Looks', parameters: { type: 'object' } }));
const ANSWER = { role: 'assistant', content: 'It rains.', reasoning: 'Look outside.' };
const createToolStep = (index, reasoning) => [
  {
    role: 'assistant',
    content: '',
    reasoning,
    toolCalls: [{ id: `call_${index}`, name: 'clock', argumentsJson: '{}' }],
  },
  { role: 'tool', toolCallId: `call_${index}`, content: `Hour ${index}` },
];
const createHistory = (turnCount) =>
  Array.from({ length: turnCount }, (_, index) => [createUserMessage(`Day ${index}?`), ANSWER]).flat();

/** Its role headers end in a space, it does not trim, and its generation prompt opens a block that history omits. */
const PLAIN_TEMPLATE = `{% for message in messages %}{{ message.role }}: {{ message.content }}\n\n{% endfor %}
{%- if add_generation_prompt %}assistant: (think)\n{% endif %}`;

const TOKENIZERS = [
  ...FAMILIES.map((family) => [family, createTokenizerStub(family)]),
  ...['qwen3', 'gemma3'].map((family) => [
    `${family} with plain headers`,
    createTokenizerStub(family, { template: PLAIN_TEMPLATE }),
  ]),
];

function encode(tokenizer, messages, fields, breakpoints = []) {
  const conversation = { messages, generationPromptMode: 'add', ...fields };
  return encodeConversation(tokenizer, conversation, breakpoints, '', undefined, {
    breakpointCount: breakpoints.length,
  });
}

describe.each(TOKENIZERS)('the forks of a prompt for %s', (_name, tokenizer) => {
  /** Requires a fork exactly where the two prompts diverge, except from the last token, where the engine has one. */
  async function expectFork(messages, laterMessages, fields) {
    const { tokens, forks } = await encode(tokenizer, messages, fields);
    const sharedLength = getCommonPrefixLength(tokens, (await encode(tokenizer, laterMessages, fields)).tokens);
    if (sharedLength < tokens.length - 1) expect(forks.positions).toContain(sharedLength);
    expect(new Set(forks.positions).size).toBeLessThanOrEqual(6);
  }

  it.each([
    ['is it raining?', 'when is noon?'],
    ['the time?', 'is it raining?'],
    ['is it raining?', '\nwhen is noon?'],
    ['\n\nis it raining?', 'when is noon?'],
    ['  is it raining?', 'when is noon?'],
  ])('include the start of the question %j, for %j', async (question, otherQuestion) => {
    for (const fields of [{}, { tools: TOOLS }]) {
      for (const history of [[], createHistory(7)]) {
        const messages = [SYSTEM_MESSAGE, ...history, createUserMessage(question)];
        await expectFork(messages, messages.with(-1, createUserMessage(otherQuestion)), fields);
      }
    }
  });

  it('include the start of the first question, and of one that a warm-up lacks', async () => {
    const laterMessages = [SYSTEM_MESSAGE, createUserMessage('when is noon?')];
    await expectFork([SYSTEM_MESSAGE, ...createHistory(7), createUserMessage('Now?')], laterMessages);
    await expectFork([SYSTEM_MESSAGE], laterMessages);
  });

  it.each([true, false])('include where the next request rewrites a tool loop, with thinking %s', async (thinking) => {
    const fields = { tools: TOOLS, thinking };
    const messages = [SYSTEM_MESSAGE, ...createHistory(7), createUserMessage('When?')];
    for (const reasoning of [undefined, 'Ask the clock.', undefined]) {
      await expectFork(messages, [...messages, ANSWER, createUserMessage('Why?')], fields);
      await expectFork(messages, [...messages, ...createToolStep(9)], fields);
      messages.push(...createToolStep(messages.length, reasoning));
    }
  });

  it('include a position before each breakpoint that any continuation shares', async () => {
    const breakpoints = [{ at: 'message', message: 0 }];
    for (const ending of ['here', 'here.', 'here").', 'here ']) {
      const document = createUserMessage(`The text ends ${ending}`);
      const variants = [[], [createUserMessage('Why?')], [createUserMessage('\nWhy?')]];
      const prompts = await Promise.all(
        variants.map((rest) => encode(tokenizer, [document, ...rest], {}, breakpoints)),
      );
      for (const { tokens, tokenCounts, forks } of prompts.slice(0, ending.endsWith(' ') ? 1 : undefined)) {
        const sharedLengths = prompts.map((other) => getCommonPrefixLength(tokens, other.tokens));
        expect(forks.stableTokenCounts[0]).toBeLessThanOrEqual(Math.min(...sharedLengths));
        expect(forks.stableTokenCounts[0]).toBeGreaterThanOrEqual(tokenCounts[0] - 3);
      }
    }
  });
});

describe('fork probes', () => {
  const tokenizer = createTokenizerStub('qwen3');

  it('add the end of the prompt only if the template may drop the reasoning of the response', async () => {
    const hasForkAtEnd = async (stub, thinking) => {
      const { tokens, forks } = await encode(stub, [createUserMessage('When?')], { tools: TOOLS, thinking });
      return forks.positions.includes(tokens.length);
    };
    expect(await hasForkAtEnd(tokenizer, true)).toBe(true);
    expect(await hasForkAtEnd(tokenizer, false)).toBe(false);
    expect(await hasForkAtEnd(createTokenizerStub('qwen2'), true)).toBe(false);
  });

  it('end before stripped whitespace, since the tokenizer prepends a space to the text after it', () => {
    const fork = { offset: '<|user|>\n'.length, continuation: 'for' };
    const coroutine = findSharedOffset(createTestEncoder('legacy').tokenizer, '<|user|>\n123', fork, '');
    expect(runToCompletion(coroutine)).toBe('<|user|>'.length);
  });

  it('render a long history only once', async () => {
    const render = vi.spyOn(tokenizer.template, 'render');
    await encode(tokenizer, [SYSTEM_MESSAGE, ...createHistory(100), createUserMessage('When?')], { tools: TOOLS });
    const [first, ...others] = render.mock.calls.map(([chat]) => chat.messages.length);
    render.mockRestore();
    expect(first).toBe(202);
    expect(others.reduce((sum, count) => sum + count)).toBeLessThan(50);
  });

  it('are skipped if the template rejects them', async () => {
    const template = `{% if messages | length > 1 %}{{ raise_exception('One message') }}{% endif %}Q\n{{ messages[0].content | trim }}`;
    const { forks } = await encode(createTokenizerStub('qwen3', { template }), [createUserMessage('When?')]);
    expect(forks.positions).toEqual([2]);
  });

  it('find the tokens of a raw prompt that appended text cannot change', async () => {
    const encodeText = (text) => tokenizer.encodeTextWithForks(text, { addSpecialTokens: true }, '');
    const { tokens, forks } = await encodeText('The answer is ');
    const sharedLength = getCommonPrefixLength(tokens, (await encodeText('The answer is there')).tokens);
    expect([sharedLength, forks.stableTokenCounts[0]]).toEqual([tokens.length - 1, tokens.length - 1]);
  });
});

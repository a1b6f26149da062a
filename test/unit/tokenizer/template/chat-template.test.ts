import { afterEach, expect, test, vi } from 'vitest';
import { parseOrderedJson } from '../../../../src/common/json/ordered-json.ts';
import {
  createChat,
  createTestEncoder,
  createUserMessage,
  getRecordedChat,
} from '../../../support/tokenizer/fixtures.ts';

afterEach(() => vi.useRealTimers());

test('tojson preserves key order and number formats', () => {
  const json = '{"z": 1.0, "10": 9007199254740993, "2": [1e-07, -0.0, 7], "<é>": "\\n雨"}';
  const { renderChat } = createTestEncoder('smollm2', { template: '{{ tools[0] | tojson }}' });
  expect(renderChat({ ...createChat(), tools: structuredClone([parseOrderedJson(json)]) })).toBe(json);
});

test.each([
  ['that is truncated', '{"a": '],
  ['nested too deeply', '['.repeat(5000) + ']'.repeat(5000)],
  ['with a 5,000-digit integer', '1'.repeat(5000)],
])('JSON %s is a syntax error', (_name, json) => {
  expect(() => parseOrderedJson(json)).toThrow(SyntaxError);
});

test('a chat with tools encodes identically in every encoder instance', () => {
  const encodings = Array.from({ length: 20 }, () =>
    createTestEncoder('qwen2').encodeChat(getRecordedChat('two calls')).join(),
  );
  expect(new Set(encodings).size).toBe(1);
});

test('the rendered date changes at midnight unless templateDate is set, and a date in a message never changes', () => {
  const encoders = [createTestEncoder('llama3', { templateDate: undefined }), createTestEncoder('llama3')];
  const renderDatesAt = (time) => {
    vi.setSystemTime(new Date(time));
    return encoders.map(({ renderChat }) =>
      renderChat(createChat(createUserMessage('01 Mar 2020'))).match(/\d\d \w+ \d{4}/g),
    );
  };
  const pinned = ['04 Jan 2027', '01 Mar 2020'];
  expect(renderDatesAt('2030-12-31T23:59')).toEqual([['31 Dec 2030', '01 Mar 2020'], pinned]);
  expect(renderDatesAt('2031-01-01T00:01')).toEqual([['01 Jan 2031', '01 Mar 2020'], pinned]);
});

test.each([
  [true, 'Hm.'],
  [true, undefined],
  [false, undefined],
])(
  'consecutive Qwen3 prompts share the prefix through the last assistant header (thinking: %s, reasoning: %s)',
  (enable_thinking, reasoning) => {
    const { encodeChat } = createTestEncoder('qwen3');
    const messages = [createUserMessage('Question 0')];
    for (let turn = 1; turn <= 5; turn++) {
      const tokensThroughHeader = encodeChat(createChat(...messages));
      const promptTokenIds = encodeChat({ ...createChat(...messages), templateArguments: { enable_thinking } });
      messages.push({ role: 'assistant', content: `Answer ${turn}`, reasoning }, createUserMessage(`Question ${turn}`));
      const nextPromptTokens = encodeChat({ ...createChat(...messages), templateArguments: { enable_thinking } });
      const sharedCount = nextPromptTokens.findIndex((token, index) => token !== promptTokenIds[index]);
      expect(sharedCount).toBe(tokensThroughHeader.length);
    }
  },
);

test.each(['messages', 'bos_token', 'raise_exception'])('a template argument cannot replace %s', (name) => {
  const chat = { ...createChat(createUserMessage('Hi')), templateArguments: { [name]: '' } };
  expect(() => createTestEncoder('llama3').encodeChat(chat)).toThrow(`variable ${name} cannot be set`);
});

test('a last message that the template drops cannot be continued', () => {
  const { encodeChat } = createTestEncoder('smollm2', { template: 'Nothing' });
  expect(() => encodeChat(getRecordedChat('an open reply'))).toThrow('cannot be continued');
});

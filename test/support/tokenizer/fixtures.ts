import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { parseOrderedJson } from '../../../src/common/json/ordered-json.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { runToCompletion } from '../../../src/common/threads/time-slices.ts';
import { PromptEncoder } from '../../../src/tokenizer/prompt-encoder.ts';
import { createTokenDecoder, getTokenBytes } from '../../../src/tokenizer/token-table.ts';
import { readTokenizerFiles } from '../../../src/tokenizer/tokenizer-files.ts';

export const FAMILIES = ['smollm2', 'llama3', 'qwen2', 'qwen3', 'mistral', 'legacy', 'gemma3'];
export const getFixturePath = (...parts) => join(resolvePackagePath('test/fixtures/text'), ...parts);
export const readFixture = (...parts) => JSON.parse(readFileSync(getFixturePath(...parts), 'utf8'));
export const CASES = readFixture('cases.json');

export const createUserMessage = (content) => ({ role: 'user', content });
export const createChat = (...messages) => ({ messages, generationPromptMode: 'add' });

/** The fixtures store `generationPromptMode` as `ending` (with `reply` for `add`), and `tools` as JSON text. */
export function parseRecordedChat({ ending, toolsJson, ...chat }) {
  return {
    tools: toolsJson && parseOrderedJson(toolsJson),
    ...chat,
    generationPromptMode: ending === 'reply' ? 'add' : ending,
  };
}

export const getRecordedChat = (name) => parseRecordedChat(CASES.chats[name]);

export function decodeAll(decoder, tokens) {
  return Array.from(tokens, (token) => decoder.push(token)).join('') + decoder.flush();
}

/** Creates a fixture's `PromptEncoder` on this thread, without the worker. */
export function createTestEncoder(family, { cache, template, ...options } = {}) {
  const files = readTokenizerFiles(getFixturePath(family));
  const templates = template === undefined ? files.templates : new Map([['default', template]]);
  const encoder = new PromptEncoder({ ...files, templates }, { templateDate: CASES.day, ...options }, cache);
  const { tokenizer } = encoder;
  const encodeChat = (chat, scopeKey = '') => [
    ...runToCompletion(encoder.encode({ kind: 'chat', chat, scopeKey })).tokens,
  ];
  return {
    encoder,
    tokenizer,
    encodeChat,
    encodeText: (text, scopeKey = '') => [
      ...runToCompletion(encoder.encode({ kind: 'text', text, addSpecialTokens: false, scopeKey })).tokens,
    ],
    renderChat: (chat) => decodeAll(createTokenDecoder(tokenizer.tokenTable, { atTextStart: true }), encodeChat(chat)),
  };
}

/** The part of a `TokenizerClient` that encodes prompts, on this thread. */
export function createTokenizerStub(family, options) {
  const { encoder, tokenizer } = createTestEncoder(family, options);
  const encode = async (request) => runToCompletion(encoder.encode(request));
  return {
    template: encoder.template,
    templateCapabilities: encoder.template.capabilities,
    templateConfig: encoder.templateConfig,
    tokenTable: tokenizer.tokenTable,
    getTokenBytes: (token) => getTokenBytes(tokenizer.tokenTable, token),
    encodeChatWithLocations: (chat, locations, scopeKey, forkQuery) =>
      encode({ kind: 'chat', chat, locations, scopeKey, forkQuery }),
    encodeRenderedChat: (renderedChat, scopeKey) => encode({ kind: 'renderedChat', renderedChat, scopeKey }),
    encodeTextWithForks: (text, options, scopeKey) =>
      encode({ kind: 'text', text, ...options, scopeKey, findsForks: true }),
  };
}

/** Defines tests that compare a `TokenizerClient` with the output of test/support/oracles/record_text.py. */
export function defineParityTests(getTokenizer, recorded) {
  test.each(CASES.texts.map((text, index) => [index, text]))('encodes and decodes text %i', async (index, text) => {
    const tokens = await getTokenizer().encodeText(text, { addSpecialTokens: true }, '');
    expect([...tokens]).toEqual(recorded.texts[index].tokens);
    const decoder = getTokenizer().createDecoder({ skipSpecialTokens: true, atTextStart: true });
    expect(decodeAll(decoder, tokens)).toBe(recorded.texts[index].text);
  });

  test.each(Object.entries(recorded.chats))('encodes %s', async (name, { tokens, refusal: expectedError }) => {
    const encoding = getTokenizer().encodeChat(getRecordedChat(name), '');
    if (expectedError) await expect(encoding).rejects.toThrow(expectedError);
    else expect([...(await encoding)]).toEqual(tokens);
  });
}

import { cpSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { RequestError, SetupError } from '../../../src/common/errors.ts';
import { loadTokenizer } from '../../../src/tokenizer/tokenizer-client.ts';
import {
  createChat,
  createUserMessage,
  decodeAll,
  getFixturePath,
  getRecordedChat,
  readFixture,
} from '../../support/tokenizer/fixtures.ts';

const TOKENIZER = readFixture('smollm2', 'tokenizer.json');
const overrideTokenizerJson = (fields) => ({ 'tokenizer.json': JSON.stringify({ ...TOKENIZER, ...fields }) });

/** Copies a fixture and replaces `files`. A file whose content is `null` is deleted. */
function createModelDirectory(files) {
  const directory = mkdtempSync(join(tmpdir(), 'reprise-tokenizer-'));
  onTestFinished(() => rmSync(directory, { recursive: true }));
  cpSync(getFixturePath('smollm2'), directory, { recursive: true });
  for (const [name, content] of Object.entries(files)) {
    if (content === null) rmSync(join(directory, name));
    else writeFileSync(join(directory, name), content);
  }
  return directory;
}

async function loadTestTokenizer(directory, options) {
  const tokenizer = await loadTokenizer(directory, options);
  onTestFinished(() => tokenizer.close());
  return tokenizer;
}

const renderChat = async (tokenizer, chat) =>
  decodeAll(tokenizer.createDecoder({}), await tokenizer.encodeChat(chat, ''));

test('files with a BOM and CRLF load the same as files without them', async () => {
  const readWithBomAndCrlf = (name) =>
    `\ufeff${readFileSync(getFixturePath('smollm2', name), 'utf8').replaceAll('\n', '\r\n')}`;
  const names = ['tokenizer.json', 'tokenizer_config.json', 'chat_template.jinja'];
  const tokenizer = await loadTestTokenizer(
    createModelDirectory(Object.fromEntries(names.map((name) => [name, readWithBomAndCrlf(name)]))),
  );
  const { text } = readFixture('smollm2', 'recorded.json').chats['one question'];
  expect(await renderChat(tokenizer, getRecordedChat('one question'))).toBe(text);
});

test('tokenizer_config.json may define named templates and the EOS token', async () => {
  const chat_template = ['default', 'tool_use'].map((name) => ({ name, template: name }));
  const config = JSON.stringify({ chat_template, eos_token: { content: '<|im_end|>' } });
  const tokenizer = await loadTestTokenizer(
    createModelDirectory({ 'chat_template.jinja': null, 'tokenizer_config.json': config }),
  );
  expect(await renderChat(tokenizer, createChat(createUserMessage('Hi')))).toBe('default');
  expect(await renderChat(tokenizer, { ...createChat(createUserMessage('Hi')), tools: [{}] })).toBe('tool_use');
  expect(tokenizer.eosTokenIds.map((token) => Buffer.from(tokenizer.getTokenBytes(token)).toString())).toEqual([
    '<|im_end|>',
  ]);
});

test('a model without a chat template rejects chats unless chatTemplatePath is set', async () => {
  const directory = createModelDirectory({ 'chat_template.jinja': null, 'own.jinja': 'Q: {{ messages[0].content }}' });
  const error = await renderChat(await loadTestTokenizer(directory), createChat(createUserMessage('Hi'))).catch(
    (error) => error,
  );
  expect(error).toBeInstanceOf(RequestError);
  expect(error).toMatchObject({ code: 'invalid_request', message: expect.stringContaining('--chat-template') });
  const tokenizer = await loadTestTokenizer(directory, { chatTemplatePath: join(directory, 'own.jinja') });
  expect(await renderChat(tokenizer, createChat(createUserMessage('Hi')))).toBe('Q: Hi');
});

test.each([
  ['tokenizer.json is missing', { 'tokenizer.json': null }],
  ['is not valid JSON', { 'tokenizer.json': '{"model": {' }],
  ['a Unigram model', overrideTokenizerJson({ model: { type: 'Unigram', vocab: [] } })],
  ['the Precompiled normalizer', overrideTokenizerJson({ normalizer: { type: 'Precompiled' } })],
  ['is malformed', overrideTokenizerJson({ added_tokens: 7 })],
  ['cannot be parsed', { 'chat_template.jinja': '{% if %}' }],
  ['as UTF-8', { 'chat_template.jinja': Buffer.from('\ufeffHi', 'utf16le') }],
  ['no-such.jinja is missing', {}, { chatTemplatePath: 'no-such.jinja' }],
  ['YYYY-MM-DD', {}, { templateDate: '2027-02-30' }],
])('loading fails with "%s"', async (message, files, options = {}) => {
  const error = await loadTokenizer(createModelDirectory(files), options).catch((error) => error);
  expect(error).toBeInstanceOf(SetupError);
  expect(error.message).toContain(message);
});

test('short prompts finish before a concurrent 1 MiB prompt, which close() rejects', async () => {
  const tokenizer = await loadTestTokenizer(getFixturePath('smollm2'));
  const encode = (text) => tokenizer.encodeText(text, { addSpecialTokens: false }, '');
  const longEncoding = encode('7'.repeat(2 ** 20)).catch((error) => error.code);
  for (const prompt of ['a', 'b', 'c']) expect(await Promise.race([longEncoding, encode(prompt)])).toHaveLength(1);
  await tokenizer.close();
  expect(await longEncoding).toBe('engine_failed');
  await expect(encode('d')).rejects.toThrow('closed');
});

test.each([200, 100_000])('tools nested %i levels deep are rejected without affecting later chats', async (depth) => {
  const tokenizer = await loadTestTokenizer(getFixturePath('qwen2'));
  const tools = JSON.parse('['.repeat(depth) + ']'.repeat(depth));
  await expect(tokenizer.encodeChat({ ...createChat(createUserMessage('Hi')), tools }, '')).rejects.toMatchObject({
    code: 'invalid_request',
    message: expect.stringContaining('nested'),
  });
  expect(await renderChat(tokenizer, createChat(createUserMessage('Hi')))).toContain('user\nHi');
});

import * as fc from 'fast-check';
import { describe, expect, it } from 'vitest';
import { createTestEncoder } from '../../../support/tokenizer/fixtures.ts';
import { parseChunks } from '../../../support/tokenizer/syntaxes.ts';

const createFormat = (family, reasoning = 'closed') => ({
  reasoning,
  toolCalls: {
    syntax: createTestEncoder(family).encoder.template.capabilities.toolCallSyntax,
    names: new Set(['f', 'g']),
  },
});
const FORMATS = {
  qwen3: createFormat('qwen3', 'possible'),
  mistral: createFormat('mistral'),
  llama3: createFormat('llama3'),
};

const wrapInTags = (json) => `<tool_call>\n${json}\n</tool_call>`;
const CALL_F = '{"name": "f", "arguments": {"a": "} \\" </tool_call>", "b": [{}]}}';
const F_EVENTS = ['call:f', 'arguments:{"a": "} \\" </tool_call>", "b": [{}]}'];
const G_EVENTS = ['call:g', 'arguments:{}'];

describe('OutputParser', () => {
  it.each([
    [
      'qwen3',
      `Hm. \n${wrapInTags(CALL_F)}\n${wrapInTags('{"name":"g"}')}\nDone.\n`,
      ['text:Hm.', ...F_EVENTS, ...G_EVENTS, 'text:Done.\n'],
    ],
    ['qwen3', `<think>\n${wrapInTags(CALL_F)}\n</think>\n\n  No.`, [`reasoning:${wrapInTags(CALL_F)}`, 'text:  No.']],
    ['qwen3', '<think>\nCut </thi', ['reasoning:Cut </thi']],
    ['qwen3', 'Say <think> or <tool_call> x </think>', ['text:Say <think> or <tool_call> x </think>']],
    ['qwen3', wrapInTags('{"arguments": {"z":1.0}, "name": "f"}'), ['call:f', 'arguments:{"z": 1.0}']],
    ['qwen3', wrapInTags('{"name": "g", "arguments": "{}"}'), G_EVENTS],
    ['qwen3', wrapInTags('{"name": "g", "arguments": {}'), G_EVENTS],
    ['qwen3', wrapInTags('{oops}'), [`text:${wrapInTags('{oops}')}`]],
    ['qwen3', '<tool_call>\n{"na', ['text:<tool_call>\n{"na']],
    [
      'mistral',
      `[TOOL_CALLS] [${CALL_F}, {"name": "g", "arguments": {}, "id": "abcdefghi"}]`,
      [...F_EVENTS, ...G_EVENTS],
    ],
    ['llama3', `${CALL_F}; {"type": "function", "name": "g", "parameters": {}}`, [...F_EVENTS, ...G_EVENTS]],
    ['llama3', ' {"name": "Ada", "parameters": {}}', ['text: {"name": "Ada", "parameters": {}}']],
    ['llama3', `Like ${CALL_F}`, [`text:Like ${CALL_F}`]],
  ])('parses %s output identically at every split index: %j', (family, text, events) => {
    for (let splitIndex = 0; splitIndex <= text.length; splitIndex++) {
      expect(parseChunks(FORMATS[family], [text.slice(0, splitIndex), text.slice(splitIndex)])).toEqual(events);
    }
    expect(parseChunks(FORMATS[family], [...text])).toEqual(events);
  });

  const fragment = fc.constantFrom(
    ...[
      '<think>',
      '</think>',
      '<tool_call>',
      '</tool_call>',
      '[TOOL_CALLS]',
      '<tool',
      '</',
      CALL_F,
      wrapInTags(CALL_F),
    ],
    ...['{"name": "f", "arguments": ', '{"name": "x", "parameters": {', '"name"', ...'{}[]",;:\\ \n\nx日'],
  );
  const fragments = fc.array(fragment, { maxLength: 24, size: 'max' });

  it.each(Object.keys(FORMATS))('emits the same events for any chunking of arbitrary %s output', async (family) => {
    const property = fc.property(fragments, fc.iterator(fc.nat(12), { minLength: Infinity }), (parts, lengths) => {
      const text = parts.join('');
      const chunks = [];
      for (let start = 0; start < text.length; start += chunks.at(-1).length) {
        chunks.push(text.slice(start, start + lengths.next().value));
      }
      const events = parseChunks(FORMATS[family], [text]);
      expect(parseChunks(FORMATS[family], chunks)).toEqual(events);
      if (events.every((event) => event.startsWith('text:')) && !text.includes('<think>')) {
        expect(events).toEqual(text === '' ? [] : [`text:${text}`]);
      }
    });
    await fc.assert(property, { seed: 5, numRuns: 1500 });
  });
});

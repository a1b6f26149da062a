import { describe, expect, it } from 'vitest';
import {
  acceptsText,
  compileSpec,
  compileValidator,
  listAllowedTokens,
  sampleOutputs,
  TOKENS,
} from '../../../support/grammar/schema-sampling.ts';
import { CALL_FORMATS, createCallTemplateSource } from '../../../support/tokenizer/call-templates.ts';
import {
  createOutputFormat,
  createTemplate,
  parseChunks,
  readSyntaxTemplate,
} from '../../../support/tokenizer/syntaxes.ts';

const createObject = (properties, fields) => ({
  type: 'object',
  properties,
  required: Object.keys(properties),
  ...fields,
});
/** Their numbers and nested strings have one spelling, so that a call renders to the text that was generated. */
const CANONICAL_SCHEMAS = [
  createObject({ text: { type: 'string', maxLength: 6 }, Code: { type: 'string', pattern: '^[a-b<\n]{2,4}$' } }),
  createObject({
    unit: { enum: ['a b', '1', 'true', '"'] },
    flag: { type: ['boolean', 'null'] },
    count: { type: 'integer', minimum: 1, maximum: 99 },
  }),
  createObject({
    point: createObject({ y: { enum: [1, null] }, x: { type: 'array', items: { enum: ['a', true] }, maxItems: 3 } }),
  }),
  createObject(
    { note: { type: ['string', 'null'], minLength: 1, maxLength: 3 }, day: { type: 'string', format: 'date' } },
    { required: [] },
  ),
  {
    type: 'object',
    oneOf: [createObject({ kind: { const: 'a' } }), createObject({ kind: { const: 'b' }, size: { enum: [1, 2] } })],
  },
];
const OTHER_SCHEMAS = [
  { type: 'object', maxProperties: 2, propertyNames: { maxLength: 2 }, additionalProperties: { type: 'number' } },
  createObject({
    tags: { type: 'array', items: { type: 'string', pattern: '^[ab]$' }, uniqueItems: true, minItems: 2 },
  }),
  createObject({ child: { $ref: '#' }, id: { type: 'string', maxLength: 2 } }, { required: ['id'] }),
];
const USER_MESSAGE = { role: 'user', content: 'Go' };
const toTools = (schemas) =>
  schemas.map((schema, index) => ({ name: `f${index}`, schema, field: 'tools', strict: true }));

describe.each([
  ['tagged', { reasoningText: '<think>\nHm\n</think>\n\n', contentStart: '' }],
  ['delimited', { reasoningText: '<|channel>thought\nHm\n<channel|>', contentStart: '' }],
  [
    'messages',
    { reasoningText: ' to=self<|message|>Hm<|eom|><|start|>assistant', contentStart: ' to=user<|message|>' },
  ],
  [
    'channels',
    {
      reasoningText: '<|channel|>analysis<|message|>Hm<|end|><|start|>assistant',
      contentStart: '<|channel|>final<|message|>',
    },
  ],
])('the grammar of the %s syntax', (name, { reasoningText, contentStart }) => {
  const template = createTemplate(readSyntaxTemplate(name));
  const { reasoningSyntax, toolCallSyntax: syntax } = template.capabilities;
  const compileCalls = (tools, fields, reasoning = 'possible') =>
    compileSpec({ reasoning, reasoningSyntax, calls: { syntax, tools, required: true, parallel: false, ...fields } });

  // In JSON arguments, a free string can be escaped in several ways.
  const canonicalSchemas = name === 'channels' ? [1, 2, 4].map((index) => CANONICAL_SCHEMAS[index]) : CANONICAL_SCHEMAS;

  /** The text of the assistant's turn, as the template renders it. */
  function renderCalls(...calls) {
    // This template renders one call in a turn, and ends it with the stop token.
    if (name === 'channels' && calls.length > 1) return calls.map((call) => renderCalls(call)).join(syntax.separator);
    const toolCalls = calls.map(([toolName, argumentsJson]) => ({ id: 'a', name: toolName, argumentsJson }));
    const messages = [USER_MESSAGE, { role: 'assistant', content: '', toolCalls }];
    const { text } = template.render({ messages, generationPromptMode: 'none' });
    return (
      text.slice(
        text.indexOf(syntax.messages ? ' to=' : syntax.startMarker),
        text.lastIndexOf(syntax.afterLastCall || '<|call|>'),
      ) + syntax.afterLastCall
    );
  }

  it.each([...CANONICAL_SCHEMAS, ...OTHER_SCHEMAS])('generates calls that parse to instances of %j', async (schema) => {
    const tools = toTools([schema]);
    const format = await createOutputFormat(template, tools);
    const validate = compileValidator(schema);
    // Half the samples of messages start reasoning, and never end.
    const sampleCount = syntax.messages ? 16 : 8;
    // When closed, the grammar of messages starts by ending a message to the user.
    const outputs = sampleOutputs(compileCalls(tools, {}, 'closed'), sampleCount).map((output) =>
      output.replace(/^<\|e(?:om|nd)\|><\|start\|>assistant|^ /, ''),
    );
    expect(outputs.length).toBeGreaterThan(3);
    for (const output of outputs) {
      const events = parseChunks(format, [output]);
      expect(events, output).toEqual(['call:f0', expect.stringMatching(/^arguments:/)]);
      const json = events[1].slice('arguments:'.length);
      expect(validate(JSON.parse(json)), output).toBe(true);
      // The grammar of channels allows the model's spellings of a header too.
      const dropHeader = (text) => (name === 'channels' ? text.slice(text.indexOf('<|message|>')) : text);
      if (canonicalSchemas.includes(schema)) expect(dropHeader(renderCalls(['f0', json]))).toBe(dropHeader(output));
    }
  });

  const tools = toTools([createObject({ text: { type: 'string' }, count: { type: 'integer', maximum: 2 } })]);
  const validCall = ['f0', String.raw`{"text": "\"a\\\n<\n", "count": 1}`];
  const [oneCall, twoCalls] = [renderCalls(validCall), renderCalls(validCall, validCall)];
  const [text, json] = [`${contentStart}a < b`, `${contentStart}{"a": 1}`];
  const TEXTS = [
    oneCall,
    twoCalls,
    reasoningText + oneCall,
    text,
    reasoningText + text,
    reasoningText + json,
    renderCalls(['g', validCall[1]]),
    renderCalls(['f0', '{"text": "a", "count": 3}']),
    renderCalls(['f0', '{"text": "a"}']),
  ];

  it.each([
    ['required', { parallel: true }, TEXTS.slice(0, 3)],
    ['required and not parallel', {}, [oneCall, reasoningText + oneCall]],
    ['strict', { required: false, parallel: true }, TEXTS.slice(0, 6)],
    ['forbidden', { required: false, tools: [] }, TEXTS.slice(3, 6)],
  ])('allows only the expected outputs when calls are %s', (_description, fields, expected) => {
    const grammar = compileCalls(tools, fields);
    expect(TEXTS.filter((output) => acceptsText(grammar, output))).toEqual(expected);
  });

  it('allows only JSON after the reasoning under a schema', () => {
    const grammar = compileSpec({ reasoning: 'possible', reasoningSyntax, json: { schema: { type: 'object' } } });
    expect([json, ...TEXTS].filter((output) => acceptsText(grammar, output))).toEqual([json, reasoningText + json]);
  });

  it('masks exactly the tokens that it rejects inside a string and its end marker', () => {
    const grammar = compileCalls(toTools([createObject({ text: { type: 'string', minLength: 2, maxLength: 20 } })]));
    const output = renderCalls(['f0', '{"text": "a\\n</p<|\\""}']);
    const start = output.lastIndexOf('</p<') - 2;
    function createMatcher(length) {
      const matcher = grammar.createMatcher();
      expect(matcher.acceptText(output.slice(0, length))).toBe(true);
      return matcher;
    }
    for (let length = start; length < Math.min(start + 12, output.length); length++) {
      let matcher = createMatcher(length);
      const allowedTokens = listAllowedTokens(matcher);
      const acceptedTokens = [...TOKENS.keys()].filter((token) => {
        const isAccepted = matcher.acceptToken(token);
        if (isAccepted) matcher = createMatcher(length);
        return isAccepted;
      });
      expect(allowedTokens).toEqual(acceptedTokens);
    }
  });
});

it('allows JSON between the delimiters of the content', () => {
  const { reasoningSyntax } = createTemplate(readSyntaxTemplate('content-list')).capabilities;
  const grammar = compileSpec({ reasoning: 'possible', reasoningSyntax, json: { schema: { const: 1 } } });
  const outputs = ['1', '<think>Hm</think><response>1</response>', '<think>Hm</think><response>2</response>'];
  expect(outputs.map((output) => acceptsText(grammar, output))).toEqual([true, true, false]);
});

it.each(['<|tool_call|>', '<tool_call>'])("constrains Granite's calls after %s, anywhere in the text", (marker) => {
  const { toolCallSyntax: syntax } = createTemplate(readSyntaxTemplate('content-list')).capabilities;
  const tools = toTools([createObject({ x: { const: 1 } })]);
  const grammar = compileSpec({ reasoning: 'closed', calls: { syntax, tools, required: false, parallel: true } });
  const outputs = [1, 2].map((x) => `<tool <|tool <${marker}[{"name": "f0", "arguments": {"x": ${x}}}]`);
  expect(outputs.map((output) => acceptsText(grammar, output))).toEqual([true, false]);
});

it.each([
  ['pythonic', ['[f0(x=1)]', '[1, 2]', 'f0(x=2)'], ['[f0(x=2)]', '[g()]']],
  ['bareList', ['[{"name": "f0", "arguments": {"x": 1}}]', '[1]'], ['[{"name": "f0", "arguments": {}}]']],
  ['markerInPrompt', ['f0\n{"x": 1}', 'all\nHi>>>f0\n{"x": 1}'], ['f0\n{"x": 2}', 'all\nHi>>>f0\n{}']],
])('allows text and only valid calls in the format %s, whose output has no start marker', (name, valid, invalid) => {
  const { toolCallSyntax: syntax } = createTemplate(createCallTemplateSource(CALL_FORMATS[name])).capabilities;
  const tools = toTools([createObject({ x: { const: 1 } })]);
  const grammar = compileSpec({ reasoning: 'closed', calls: { syntax, tools, required: false, parallel: true } });
  expect([...valid, ...invalid].filter((output) => acceptsText(grammar, output))).toEqual(valid);
});

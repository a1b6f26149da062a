import { Ajv2020 } from 'ajv/dist/2020.js';
import { describe, expect, it } from 'vitest';
import { HERMES_SYNTAX } from '../../../../src/common/output-syntax.ts';
import { createMatcherClient } from '../../../../src/engine/structured-output/grammar-constraint.ts';
import {
  createObjectSchema,
  createRandomSampler,
  createStrictSpec,
  filterAllowedTexts,
  generateTexts,
  openGrammar,
  readMasks,
} from '../../../support/grammar/ascii-grammar.ts';

describe('a JSON schema grammar', () => {
  it.each([
    { type: 'object' },
    createObjectSchema({ a: { type: 'integer', minimum: -3, maximum: 120 }, b: { type: ['boolean', 'null'] } }),
    createObjectSchema({ a: { type: 'number', exclusiveMinimum: 0, maximum: 1 } }, { required: [] }),
    createObjectSchema({
      a: { type: 'string', minLength: 2, maxLength: 5 },
      b: { type: 'string', pattern: '^[^a]x.{1,3}$' },
    }),
    createObjectSchema({ a: { enum: ['say "hi"', 'a\\b', 1, null] }, b: { const: 'line\nbreak' } }),
    { type: 'array', items: { anyOf: [{ type: 'string' }, createObjectSchema({})] }, minItems: 1, maxItems: 3 },
    { type: 'array', prefixItems: [{ type: 'null' }, { type: 'boolean' }] },
    { type: 'object', additionalProperties: { type: 'boolean' } },
    createObjectSchema({ next: { anyOf: [{ $ref: '#' }, { type: 'null' }] } }, { additionalProperties: false }),
  ])('generates only valid instances of %j', async (schema) => {
    const validate = new Ajv2020({ strict: false }).compile(schema);
    const texts = await generateTexts(createStrictSpec(schema), 8, createRandomSampler());
    expect(texts.filter((text) => !validate(JSON.parse(text)))).toEqual([]);
  });

  it("supports draft 7's tuples", async () => {
    const schema = { type: 'array', items: [{ type: 'null' }], additionalItems: { type: 'boolean' } };
    expect(await filterAllowedTexts(createStrictSpec(schema), ['[null, true]', '[true]', '[null, null]'])).toEqual([
      '[null, true]',
    ]);
  });

  it('supports 1,000 properties', async () => {
    const names = Array.from({ length: 1000 }, (_, index) => `field${index}`);
    const schema = createObjectSchema(Object.fromEntries(names.map((name) => [name, { type: 'null' }])));
    const text = JSON.stringify(Object.fromEntries(names.map((name) => [name, null])));
    expect(await filterAllowedTexts(createStrictSpec(schema), [text, '{}'])).toEqual([text]);
  });

  it('allows indentation and escapes, but not unbounded whitespace', async () => {
    const validTexts = ['{"a":"x"}', '{\n  "a": "\\"\\n"\n}'];
    const invalidTexts = [`{${' '.repeat(20)}"a":"x"}`, '{\n\n"a":"x"}'];
    for (const schema of [{ type: 'object' }, createObjectSchema({ a: { type: 'string', maxLength: 65_536 } })]) {
      expect(await filterAllowedTexts(createStrictSpec(schema), [...validTexts, ...invalidTexts])).toEqual(validTexts);
    }
  });

  it.each([
    [0, 0],
    [1, undefined],
    [3, 16],
    [17, 200],
    [40, 40],
  ])('enforces minLength %s and maxLength %s', async (minLength, maxLength) => {
    const lengths = [0, 1, 2, 3, 15, 16, 17, 39, 40, 41, 128, 200, 201];
    const createJsonString = (length) => JSON.stringify(''.padEnd(length, 'abc\n'));
    const validLengths = lengths.filter((length) => length >= minLength && !(length > maxLength));
    const allowed = await filterAllowedTexts(
      createStrictSpec({ type: 'string', minLength, maxLength }),
      lengths.map(createJsonString),
    );
    expect(allowed).toEqual(validLengths.map(createJsonString));
  });

  it('rejects an unsatisfiable schema without affecting an open session', async () => {
    const other = await openGrammar(createStrictSpec({ const: 1 }), 1);
    await expect(openGrammar(createStrictSpec({ type: 'array', minItems: 2, maxItems: 1 }), 1)).rejects.toThrow(
      "In 'format', # is unsatisfiable",
    );
    expect(readMasks(createMatcherClient(other.constraint, 0))).toHaveLength(1);
    other.close();
  });

  it('rejects an outputPrefix that the schema does not allow', async () => {
    (await openGrammar(createStrictSpec({ type: 'object' }), 1, '{"a')).close();
    await expect(openGrammar(createStrictSpec({ type: 'object' }), 1, 'Sure')).rejects.toThrow(
      'does not allow the text',
    );
  });
});

describe('a tool call grammar', () => {
  const tools = [
    { name: 'f', schema: createObjectSchema({ x: { type: 'integer', maximum: 2 } }), field: 'tools', strict: true },
  ];
  const createToolSpec = (fields, reasoning = 'closed') => ({
    reasoning,
    calls: { syntax: HERMES_SYNTAX, tools, required: false, parallel: true, ...fields },
  });
  const formatToolCall = (name, x) => `<tool_call>\n{"name": "${name}", "arguments": {"x": ${x}}}\n</tool_call>`;
  const [oneCall, twoCalls, plainText] = [
    formatToolCall('f', 1),
    `${formatToolCall('f', 1)}\n${formatToolCall('f', 2)}`,
    'a < b, <tool',
  ];
  const [textThenCall, reasoningThenCall] = [
    `Well.\n${oneCall}`,
    `<think>${formatToolCall('g', 1)}</think>\n\n${oneCall}`,
  ];
  const TEXTS = [
    oneCall,
    twoCalls,
    plainText,
    textThenCall,
    reasoningThenCall,
    formatToolCall('g', 1),
    formatToolCall('f', '"1"'),
    formatToolCall('f', 3),
  ];

  it.each([
    ['strict', createToolSpec(), [oneCall, twoCalls, plainText, textThenCall]],
    ['required', createToolSpec({ required: true }), [oneCall, twoCalls]],
    [
      'required, after reasoning',
      createToolSpec({ required: true, parallel: false }, 'possible'),
      [oneCall, reasoningThenCall],
    ],
    ['forbidden', createToolSpec({ tools: [] }), [plainText]],
  ])('allows only the expected outputs when calls are %s', async (_name, spec, allowed) => {
    expect(await filterAllowedTexts(spec, TEXTS)).toEqual(allowed);
  });

  it('supports 100 non-strict tools, including some with unsatisfiable schemas', async () => {
    const schemas = [
      { properties: {} },
      createObjectSchema({ x: { type: 'string', maxLength: 65_536, not: {} } }),
      tools[0].schema,
    ];
    const manyTools = Array.from({ length: 100 }, (_, index) => ({ name: `t${index}`, schema: schemas[index % 3] }));
    const texts = [formatToolCall('t98', 1), formatToolCall('t97', '"long"'), formatToolCall('t100', 1)];
    expect(await filterAllowedTexts(createToolSpec({ tools: manyTools, required: true }), texts)).toEqual(
      texts.slice(0, 2),
    );
  });
});

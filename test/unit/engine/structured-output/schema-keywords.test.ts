import { describe, expect, it } from 'vitest';
import { parseOrderedJson, toPlainJson } from '../../../../src/common/json/ordered-json.ts';
import { HERMES_SYNTAX } from '../../../../src/common/output-syntax.ts';
import { SchemaValidator } from '../../../../src/engine/structured-output/schema-validator.ts';
import { FORMAT_PATTERNS } from '../../../../src/engine/structured-output/string-formats.ts';
import { toJsonSchema } from '../../../../src/server/gemini/json-schema.ts';
import {
  acceptsText,
  compileSchema,
  compileSpec,
  listAllowedTokens,
  sampleOutputs,
} from '../../../support/grammar/schema-sampling.ts';

const createStringSchema = (keywords) => ({ type: 'string', ...keywords });
const createObjectSchema = (properties, keywords) => ({
  type: 'object',
  properties,
  required: Object.keys(properties),
  ...keywords,
});
const createSetSchema = (items, keywords) => ({ type: 'array', items, uniqueItems: true, ...keywords });
const [BOOLEAN, INTEGER] = [{ type: 'boolean' }, { type: 'integer' }];
const createList = (length, create) => Array.from({ length }, (_, index) => create(index));

/** Checks the given values, and that whatever the grammar generates passes the server's validation. */
function expectLanguage(schema, validValues, invalidValues) {
  const grammar = compileSchema(schema);
  const accepted = [...validValues, ...invalidValues].filter((value) => acceptsText(grammar, JSON.stringify(value)));
  expect(accepted).toEqual(validValues);
  const validator = new SchemaValidator([{ json: JSON.stringify(schema), field: 'format', strict: true }]);
  const outputs = [...sampleOutputs(grammar, 6), ...validValues.map((value) => JSON.stringify(value))];
  expect(outputs.filter((json) => validator.findViolation([{ schemaIndex: 0, json }]))).toEqual([]);
}

describe('pattern', () => {
  it.each([
    ['^SKU-', ['SKU-4417', 'SKU-'], ['xSKU-']],
    ['b', ['abc'], ['ac']],
    ['^[а-я]{3,8}$', ['лондон'], ['LONDON', 'ло']],
    [String.raw`^\p{Lu}\s[^\p{L}]$`, ['É\u00a0😀', 'A\n1'], ['é 1', 'A é']],
    [String.raw`^["\\\x01]+$`, ['"\\\x01'], ['a']],
    ['[^a]$', ['a😀'], ['😀a']],
    ['(?i)^straße [k-m]$', ['STRAẞE \u212a'], ['strasse k']],
    [String.raw`^(\S+\s*){1,200}$`, ['a '.repeat(200)], ['a '.repeat(201)]],
    ['^.$', ['😀'], ['\n', 'ab']],
    ['^(a|^b)c?(^d|e$)f?$', ['ace', 'be'], ['ad', 'aef']],
    [String.raw`^(?!^[-+.]*$)[+-]?0*(?:\d{0,4}|(?=[\d.]{1,7}0*$)\d{0,4}\.\d{0,2}0*$)`, ['-12.50'], ['', '+.']],
    [String.raw`^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?!.*\s).{8,64}$`, ['Passw0rd'], ['Password', 'Pass w0rd', 'Pa55']],
    [String.raw`\bcat\b(?<!-cat)`, ['a cat'], ['cats', 'a-cat']],
    [String.raw`^(\w+\s?){1,40}$`, ['two words'], ['two  words']],
    ['^[a-z]{2,99999}$', ['ab'], ['a']],
    [String.raw`(?i)^(?P<code>ab)\-\d{,2}\Z`, ['aB-1'], ['ab-123']],
    [String.raw`^[\w-.]\_{$`, ['-_{'], ['!_{']],
    [String.raw`^\[[^]]+\][]a]$`, ['[xy]]', '[x]a'], ['[x]]]a', '[]a']],
    [String.raw`^[^]\_[a]$`, [']_a'], ['b']],
    [String.raw`^[\U0001F600-\U0001F64F]\U00000041$`, ['😀A'], ['UA']],
    ['^[[:alpha:]_][^[:punct:][:space:]]$', ['aé', '_1'], ['l]', 'a]]', '1a', 'a ', 'a{']],
    [String.raw`^\p{Han}\PL\x{41}\p{Lu}\\pL$`, [String.raw`中1AB\pL`], [String.raw`a1AB\pL`, String.raw`中aAB\pL`]],
  ])('%s', (pattern, validValues, invalidValues) =>
    expectLanguage(createStringSchema({ pattern }), validValues, invalidValues),
  );

  it('allows a superset for a back-reference, also under a negation', () => {
    const schema = createStringSchema({ pattern: String.raw`^(a|b)\1$` });
    expect(['"aa"', '"ac"', '"a"'].filter((text) => acceptsText(compileSchema(schema), text))).toEqual(['"aa"']);
    expect(acceptsText(compileSchema(createStringSchema({ not: schema })), '"ab"')).toBe(true);
  });

  it('matches escape sequences as their decoded characters', () => {
    const grammar = compileSchema(createStringSchema({ pattern: '^[aé😀]$' }));
    const texts = String.raw`"\u00e9" "\uD83D\ude00" "\ud83d" "\u00e8" "\ud83d\ude01"`.split(' ');
    expect(texts.filter((text) => acceptsText(grammar, text))).toEqual(texts.slice(0, 2));
  });
});

describe('format', () => {
  const UUID = '123e4567-e89b-42d3-a456-426614174000';
  it.each([
    ['date', ['2024-02-29', '2000-02-29', '2023-12-31'], ['2023-02-29', '1900-02-29', '2024-02-31', '2024-04-31']],
    ['time', ['23:59:59.5+01:00'], ['24:00:00Z', '12:00:00']],
    ['date-time', ['2024-02-29T10:00:00Z'], ['2024-02-30T10:00:00Z']],
    ['duration', ['P1Y2DT3M', 'P2W'], ['P', 'P1YT']],
    ['uuid4', [UUID], [UUID.replace('-4', '-1'), UUID.replace('-a', '-c')]],
    ['email', ['first.last+tag@mail.example.com'], ['a..b@example.com', 'a@example']],
    ['hostname', ['a-b.example.com'], ['-a.com', `${'a'.repeat(64)}.com`, 'a.'.repeat(130)]],
    ['ipv4', ['192.168.0.255'], ['1.2.3.256', '01.2.3.4']],
    ['ipv6', ['::', '2001:db8::1', '::ffff:1.2.3.4', '1:2:3:4:5:6:7:8'], ['1::2::3', '1:2:3:4:5:6:7']],
    ['uri', ['https://u@example.com:80/a%20b?q=1#f', 'urn:isbn:1', 'file:///a'], ['example.com', 'http://a b']],
    ['ipv4network', ['0.0.0.0/0', '172.16.0.0/12', '1.2.3.4/32'], ['1.2.3.4/8', '172.17.0.0/12', '1.0.0.0/0']],
    ['multi-host-uri', ['postgres://u:p@a:1,[::1]:2/db'], ['db']],
  ])('%s', (format, validValues, invalidValues) =>
    expectLanguage(createStringSchema({ format }), validValues, invalidValues),
  );

  // An IPv6 network's host bits are left to validation.
  const exactFormats = [...FORMAT_PATTERNS.keys()].filter((format) => !/^ipv(6|any)network$/.test(format));
  it.each(exactFormats)('%s generates only what validation accepts', (format) =>
    expectLanguage(createStringSchema({ format }), [], [1]),
  );
});

it.each([
  [
    'a pattern with lengths',
    createStringSchema({ pattern: '^(ab)+$', minLength: 3, maxLength: 5 }),
    ['abab'],
    ['ab', 'ababab'],
  ],
  [
    'a format with a pattern',
    createStringSchema({ format: 'date', pattern: '^2023-02' }),
    ['2023-02-28'],
    ['2023-02-29', '2024-01-01'],
  ],
  ['a huge minLength', createStringSchema({ pattern: '^(abc)*$', minLength: 1e5 }), ['abc'.repeat(33_334)], ['abc']],
  ['overlapping oneOf numbers', { oneOf: [INTEGER, { type: 'number', maximum: 9 }] }, [0.5, 10], [1, 9.5]],
  ['oneOf constants', { oneOf: [{ const: 1 }, { enum: [1, 2] }, { const: 3 }] }, [2, 3], [1]],
  [
    'oneOf by required',
    { properties: { a: BOOLEAN, b: BOOLEAN }, oneOf: [{ required: ['a'] }, { required: ['b'] }] },
    [{ a: true }, { b: true }],
    [{}, { a: true, b: true }],
  ],
  [
    'a recursive oneOf',
    {
      oneOf: [
        createObjectSchema({ not: { $ref: '#' } }),
        createObjectSchema({ any: { items: { $ref: '#' } } }),
        INTEGER,
      ],
    },
    [{ not: { any: [1] } }],
    [{ not: 0.5 }],
  ],
  ['type beside enum', createStringSchema({ enum: ['a', 'bc', 1], maxLength: 1 }), ['a'], ['bc', 1]],
  ['keywords beside $ref', { $ref: '#/$defs/a', maximum: 3, $defs: { a: INTEGER } }, [3], [4, 2.5]],
  [
    'allOf',
    { allOf: [createObjectSchema({ a: INTEGER }), createObjectSchema({ a: { minimum: 1 }, b: BOOLEAN })] },
    [{ a: 1, b: true }],
    [{ a: 0, b: true }, { a: 1 }],
  ],
  [
    'unevaluatedProperties',
    { allOf: [createObjectSchema({ a: INTEGER })], unevaluatedProperties: BOOLEAN },
    [{ a: 1, b: true }],
    [{ a: 1, b: 1 }],
  ],
  ['unevaluatedItems', { allOf: [{ prefixItems: [INTEGER] }], unevaluatedItems: false }, [[1]], [[1, 1]]],
  [
    'a nested $id',
    { $defs: { x: { const: 1 } }, items: { $id: 'urn:x:y', $defs: { x: { const: 2 } }, $ref: '#/$defs/x' } },
    [[2]],
    [[1]],
  ],
  [
    'a decimal multipleOf',
    { multipleOf: 0.01, exclusiveMinimum: 0, maximum: 20 },
    [19.99, 0.07, 20],
    [0, 0.001, 20.01],
  ],
  ['int64', { format: 'int64' }, [9e18, -9e18], [1e19, -1e19, 0.5]],
  ['pattern keys', { patternProperties: { '^a': INTEGER } }, [{ a1: 1 }, {}], [{ a1: true }, { b: 1 }]],
  ['$dynamicRef', { items: { $dynamicRef: '#a' }, $defs: { a: { $dynamicAnchor: 'a', ...INTEGER } } }, [[1]], [[[]]]],
  ['an empty enum', { properties: { a: { enum: [] }, b: { anyOf: [] }, c: INTEGER } }, [{ c: 1 }], [{ a: 1 }]],
  ['no unused definition', { ...INTEGER, $defs: { a: { $ref: 'other.json' } } }, [1], ['a']],
  ['no annotation', { ...INTEGER, 'x-a': { $id: 'a', b: 1 }, 'x-b': { $id: 'a', b: 2 } }, [1], ['a']],
  ['two multipleOf', { allOf: [{ multipleOf: 4 }, { multipleOf: 6 }], minimum: 1 }, [12, 120], [6, 8, 0]],
  ['an exponent', { type: 'number', minimum: 0 }, [6.02e23, 1e-7], [-1e-7]],
  ["draft 4's exclusive bound", { type: 'integer', minimum: 1, exclusiveMinimum: true }, [2], [1]],
  [
    'a set of enum values',
    createSetSchema({ enum: ['a', 'ab', 1] }, { minItems: 3 }),
    [['ab', 1, 'a']],
    [['a', 'a', 1]],
  ],
  [
    'a set of few strings',
    createSetSchema(createStringSchema({ pattern: '^[aé]{1,2}$' }), { minItems: 6 }),
    [['a', 'é', 'aa', 'aé', 'éa', 'éé']],
    [Array(6).fill('a')],
  ],
  [
    'a set of few integers',
    createSetSchema({ ...INTEGER, minimum: 1, maximum: 12 }, { minItems: 12 }),
    [createList(12, (index) => 12 - index)],
    [Array(12).fill(1)],
  ],
  [
    'a set of few objects',
    createSetSchema(createObjectSchema({ a: BOOLEAN, b: BOOLEAN }), { minItems: 4 }),
    [],
    [Array(4).fill({ a: true, b: true })],
  ],
  [
    'a set of sets',
    createSetSchema(createSetSchema(BOOLEAN), { minItems: 5 }),
    [[[], [true], [false], [true, false], [false, true]]],
    [Array(5).fill([])],
  ],
  [
    'a set of any objects',
    createSetSchema({ type: 'object' }),
    [[{ a: 1 }, { a: 2 }]],
    [
      [
        { a: 1, b: 2 },
        { b: 2, a: 1 },
      ],
    ],
  ],
  [
    'contains',
    { type: 'array', prefixItems: [BOOLEAN], contains: { const: 1 }, maxContains: 1, maxItems: 3 },
    [[true, 2, 1]],
    [[true], [true, 1, 1]],
  ],
  [
    'enum keys',
    { propertyNames: { enum: ['a', 'b'] }, additionalProperties: INTEGER, minProperties: 2 },
    [{ b: 1, a: 2 }],
    [{ a: 1 }, { a: 1, c: 1 }],
  ],
  [
    'names that JSON escapes',
    createObjectSchema({ 'a"\n': { const: { 'é\\': [null] } } }),
    [{ 'a"\n': { 'é\\': [null] } }],
    [{}],
  ],
  ['unlisted keys', createObjectSchema({ a: INTEGER }), [{ a: 1 }], [{ a: 1, b: 1 }]],
  [
    'an optional unsatisfiable property',
    createObjectSchema({ a: false, b: { minimum: 2, maximum: 1, ...INTEGER } }, { required: [] }),
    [{}],
    [{ b: 1 }],
  ],
  ['upper-case types', { type: 'ARRAY', items: { type: ['INTEGER', 'NULL'] } }, [[1, null]], [['a']]],
  ['nullable', { enum: ['a'], type: 'string', nullable: true }, ['a', null], ['b']],
])('enforces %s', (_name, schema, validValues, invalidValues) => expectLanguage(schema, validValues, invalidValues));

it('enforces many conditions on one property', () => {
  const createCondition = (index) =>
    Object.fromEntries([
      ['if', { properties: { kind: { const: index } } }],
      ['then', { properties: { size: { maximum: index } } }],
    ]);
  const schema = createObjectSchema(
    { kind: { enum: createList(50, Number) }, size: INTEGER },
    { allOf: createList(50, createCondition) },
  );
  expectLanguage(
    schema,
    [{ kind: 49, size: 49 }],
    [
      { kind: 49, size: 50 },
      { kind: 0, size: 1 },
    ],
  );
});

it('generates integers beyond 2 ** 53 with the digits that the schema gives', () => {
  const grammar = compileSchema(Object('{"enum": [1234567890123456789, 1234567890123456790, [-9007199254740993]]}'));
  const exact = ['1234567890123456789', '1234567890123456790', '[-9007199254740993]'];
  const rounded = ['1234567890123456800', '[-9007199254740992]'];
  expect([...exact, ...rounded].filter((text) => acceptsText(grammar, text))).toEqual(exact);
});

it('allows an escape sequence in a string whose minLength equals its maxLength', () => {
  // A separate tenant, so that no other schema has cached the vocabulary scan.
  const matcher = compileSchema(createStringSchema({ minLength: 40, maxLength: 40 }), 'fixed length').createMatcher();
  matcher.acceptText('"');
  expect(listAllowedTokens(matcher)).toContain('\\'.charCodeAt(0));
});

it('allows no repeated key, however it is escaped', () => {
  const grammar = compileSchema({ properties: { a: INTEGER }, additionalProperties: INTEGER });
  const texts = ['{"a":1,"b":1,"bb":1}', '{"a":1,"a":1}', '{"b":1,"b":1}', String.raw`{"b":1,"\u0062":1}`];
  expect(texts.filter((text) => acceptsText(grammar, text))).toEqual(texts.slice(0, 1));
});

it('parses ambiguous nested unions without exponential growth', () => {
  const grammar = compileSchema({
    anyOf: createList(4, (index) => ({ type: 'array', items: { $ref: '#' }, maxItems: index + 1 })),
  });
  expect(acceptsText(grammar, '['.repeat(100) + ']'.repeat(100))).toBe(true);
});

it("reads Gemini's Schema with definitions and JSON Schema's keywords inside", () => {
  const geminiSchema = {
    type: 'OBJECT',
    properties: { a: { ref: '#/defs/A' }, b: { type: 'TYPE_UNSPECIFIED' } },
    additional_properties: { one_of: [{ type: 'STRING', max_length: '1' }] },
    defs: { A: { type: 'INTEGER', enum: ['1'] } },
  };
  const schema = toPlainJson(toJsonSchema(parseOrderedJson(JSON.stringify(geminiSchema))));
  expectLanguage(schema, [{ a: 1, b: [], c: 'x' }], [{ a: 2 }, { c: 'xy' }]);
});

const REFERENCE_CHAIN = createList(200, (index) => ({ $ref: `#/$defs/${index + 1}` }));
const REJECTED = [
  [
    '#/properties/a is unsatisfiable',
    createObjectSchema({ a: { type: 'integer', exclusiveMinimum: 1, maximum: 1.5 } }),
  ],
  [
    '#/items is unsatisfiable',
    { type: 'array', minItems: 1, items: createStringSchema({ pattern: '^(ab)*$', minLength: 3, maxLength: 3 }) },
  ],
  ['#/properties/next is unsatisfiable', createObjectSchema({ next: { $ref: '#' } })],
  ['# is unsatisfiable', createSetSchema(BOOLEAN, { minItems: 3 })],
  ['#/$defs/a refers to itself', { $ref: '#/$defs/a', $defs: { a: { anyOf: [{ $ref: '#/$defs/a' }] } } }],
  ['is nested in more than 128', { $ref: '#/$defs/0', $defs: { ...REFERENCE_CHAIN, 200: true } }],
  ['#/$ref must be a reference into this schema, got "other.json"', { $ref: 'other.json' }],
  ['#/pattern must be a regular expression, got "("', createStringSchema({ pattern: '(' })],
  ['#/properties/a~1b/type must be one of', createObjectSchema({ 'a/b': { type: 'text' } })],
  ['#/maxItems must be a non-negative integer, got -1', { maxItems: -1 }],
  ['#/pattern exceeds the compile budget', createStringSchema({ pattern: '^((a{1,900}){1,900}){1,900}$' })],
  ['#/pattern exceeds the compile budget', createStringSchema({ pattern: '(a|b)*a(a|b){30}$' })],
  ['# exceeds the compile budget', { allOf: createList(3000, (index) => ({ required: [`a${index}`] })) }],
];
it.each(REJECTED)('rejects a schema with: %s', (message, schema) => {
  expect(() => compileSchema(schema)).toThrow(message);
});

describe('a tool that is not strict', () => {
  function listAcceptedArguments(schema, candidates) {
    const tools = [{ name: 'f', schema, field: 'tools.f', strict: false }];
    const grammar = compileSpec({
      reasoning: 'closed',
      calls: { syntax: HERMES_SYNTAX, tools, required: true },
    });
    return candidates.filter((json) =>
      acceptsText(grammar, `<tool_call>\n{"name": "f", "arguments": ${json}}\n</tool_call>`),
    );
  }

  it('has every keyword enforced except the malformed ones', () => {
    const schema = createObjectSchema(
      { a: { $ref: '#/$defs/a', maxLength: 2, pattern: '(' } },
      { $defs: { a: createStringSchema({ minLength: 2 }) } },
    );
    expect(listAcceptedArguments(schema, ['{"a": "xy"}', '{"a": "x"}', '{"a": "xyz"}', '{}'])).toEqual(['{"a": "xy"}']);
  });

  it('accepts any object if its schema is unsatisfiable', () => {
    expect(listAcceptedArguments(createObjectSchema({ a: false }), ['{"b": 1}', '1'])).toEqual(['{"b": 1}']);
  });
});

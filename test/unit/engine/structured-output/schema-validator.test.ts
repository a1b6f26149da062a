import { expect, it } from 'vitest';
import { SchemaValidator } from '../../../../src/engine/structured-output/schema-validator.ts';

const createValidator = (schema, strict = true) =>
  new SchemaValidator([{ json: JSON.stringify(schema), field: 'format', strict }]);
const describeViolation = (validator, value) =>
  validator.findViolation([{ schemaIndex: 0, json: JSON.stringify(value) }])?.description;

const DRAFT_4 = 'http://json-schema.org/draft-04/schema#';
const INTEGER = { type: 'integer' };

it.each([
  ["draft 4's exclusive bounds", { $schema: DRAFT_4, minimum: 1, exclusiveMinimum: true }, [2], [1]],
  ["draft 4's inclusive bounds", { maximum: 1, exclusiveMaximum: false }, [1], [2]],
  ["draft 4's id", { $schema: DRAFT_4, definitions: { a: { id: '#a', ...INTEGER } }, $ref: '#a' }, [1], ['x']],
  ["draft 3's required", { properties: { a: { ...INTEGER, required: true } } }, [{ a: 1 }], [{ a: 'x' }]],
  ["draft 7's tuples", { items: [INTEGER], additionalItems: false }, [[1]], [['x'], [1, 2]]],
  ['a tuple without additionalItems', { items: [INTEGER] }, [[1, 'x']], [['x']]],
  ["draft 7's dependencies", { dependencies: { a: ['b'] } }, [{ a: 1, b: 1 }], [{ a: 1 }]],
  ['prefixItems', { prefixItems: [INTEGER], items: { type: 'null' } }, [[1, null]], [[1, 1]]],
  [
    'unevaluatedProperties',
    { allOf: [{ properties: { a: {} } }], unevaluatedProperties: false },
    [{ a: 1 }],
    [{ b: 1 }],
  ],
  ['keywords beside $ref', { $ref: '#/$defs/a', maximum: 3, $defs: { a: INTEGER } }, [3], [4, 2.5]],
  ['a recursive $ref', { type: 'array', items: { $ref: '#' }, maxItems: 1 }, [[[[]]]], [[[[], []]]]],
  ['$anchor', { $ref: '#a', $defs: { x: { $anchor: 'a', ...INTEGER } } }, [1], ['x']],
  ['an escaped $ref', { $ref: '#/$defs/a~1b%20c', $defs: { 'a/b c': INTEGER } }, [1], ['x']],
  ['a $ref under an unknown keyword', { $ref: '#/x/a', x: { a: { ...INTEGER, nullable: true } } }, [1, null], ['x']],
  [
    'a $ref into a keyword that moves',
    { properties: { a: { nullable: true, anyOf: [INTEGER] }, b: { $ref: '#/properties/a/anyOf/0' } } },
    [{ a: null, b: 1 }],
    [{ b: null }],
  ],
  [
    'a nested $id',
    { $defs: { x: { const: 1 } }, items: { $id: 'urn:x:y', $defs: { x: { const: 2 } }, $ref: '#/$defs/x' } },
    [[2]],
    [[1]],
  ],
  [
    'a repeated $id',
    { prefixItems: [{ $id: 'A', ...INTEGER }, { $id: 'A' }], items: { $ref: 'A' } },
    [[1, 'x', 1]],
    [[1, 1, 'x']],
  ],
  ['nullable with enum', { type: 'string', enum: ['a'], nullable: true }, ['a', null], ['b']],
  ['nullable without type', { nullable: true, allOf: [INTEGER], maximum: 1 }, [1, null], [2, 'x']],
  ['upper-case types', { type: 'ARRAY', items: { type: 'STRING' } }, [['a']], [[1]]],
  ['unset keywords', { type: 'object', properties: [], enum: null, items: null }, [{}], [[]]],
  ['unknown keywords and formats', { type: 'string', format: 'colour', id: 'x', $async: true, y: 1 }, ['a'], [1]],
  [
    'properties named as keywords',
    { properties: { id: INTEGER, nullable: { const: null } } },
    [{ id: 1 }],
    [{ id: 'x' }, { nullable: 1 }],
  ],
  ['inherited property names', { required: ['constructor'] }, [{ constructor: 1 }], [{}]],
  [
    'a property named __proto__',
    { properties: { ['__proto__']: INTEGER }, additionalProperties: false },
    [{ ['__proto__']: 1 }],
    [{ ['__proto__']: 'x' }],
  ],
  ['valid keywords next to malformed bounds', { maxLength: -1, multipleOf: 0, minimum: -1 }, ['a', 1], [-2]],
  [
    'a network',
    { format: 'ipvanynetwork' },
    ['::/0', '2001:db8::/29', '::ffff:1.2.3.0/120', '1:2:3:4:5:6:7:8/128', '10.0.0.0/8'],
    ['::1/127', '2001:db8::/28', '::ffff:1.2.3.4/120', '10.0.0.1/8'],
  ],
  ['a date', { format: 'date' }, ['2024-02-29'], ['2023-02-31']],
  ['an unanchored pattern', { pattern: '^SKU-' }, ['SKU-4417'], ['X']],
  ['a legacy pattern', { pattern: String.raw`^[\w-.]\_$` }, ['-_'], ['!_']],
  ['a decimal multipleOf', { multipleOf: 0.01 }, [19.99, 0.07, -3, 0, 1e21], [0.001, 19.991]],
  ['an exclusive oneOf', { oneOf: [INTEGER, { type: 'number' }] }, [0.5], [1]],
])('validates %s', (_name, schema, validValues, invalidValues) => {
  const validator = createValidator(schema);
  const isValid = (value) => describeViolation(validator, value) === undefined;
  expect([...validValues, ...invalidValues].filter(isValid)).toEqual(validValues);
});

it.each([
  [{ properties: { tags: { uniqueItems: true } } }, { tags: [1, 1] }, "keyword 'uniqueItems' fails at #/tags ("],
  [
    { anyOf: [{ type: 'null' }, { items: { multipleOf: 2 } }] },
    [3],
    "'multipleOf' fails at #/0 (must be multiple of 2)",
  ],
  [{ oneOf: [{ maximum: 0 }, {}, {}] }, 1, "keyword 'oneOf' fails at # ("],
  [{ allOf: [{ $ref: '#' }] }, 1, "keyword '$ref' recurses too deeply"],
])('names the keyword and the path for %j', (schema, value, expected) => {
  expect(describeViolation(createValidator(schema), value)).toContain(expected);
});

it('compiles a schema with thousands of properties', () => {
  const names = Array.from({ length: 3000 }, (_, index) => `field${index}`);
  const validator = createValidator({ properties: Object.fromEntries(names.map((name) => [name, INTEGER])) });
  expect(describeViolation(validator, { field2999: 'x' })).toContain("'type' fails at #/field2999");
});

it('rejects a malformed schema only if it is strict', () => {
  const schema = { $ref: 'other.json' };
  expect(() => createValidator(schema)).toThrow(`The schema in 'format' is not valid: $ref "other.json" has no target`);
  const validator = createValidator(schema, false);
  expect(describeViolation(validator, 1)).toBeUndefined();
  expect(validator.findViolation([{ schemaIndex: 0, json: '{' }]).description).toContain('not complete');
});

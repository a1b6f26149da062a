import * as fc from 'fast-check';
import { expect, it } from 'vitest';
import {
  acceptsText,
  compileSchema,
  compileValidator,
  listAllowedTokens,
  STOP_TOKEN,
  sampleOutputs,
  sampleTokenLists,
  TOKENS,
} from '../../../support/grammar/schema-sampling.ts';
import { selectSweep } from '../../../support/sweep.ts';

const RUN_COUNT = Number(process.env.FUZZ_RUNS ?? selectSweep(25, 60));
const SEED = Number(process.env.FUZZ_SEED ?? 11);
const ALL_TYPES = ['null', 'boolean', 'number', 'string', 'array', 'object'];
const buildRecords = (fields, ...requiredKeys) => fc.record(fields, { requiredKeys, noNullPrototype: true });
const buildDictionaries = (keys, values, maxKeys) => fc.dictionary(keys, values, { maxKeys, noNullPrototype: true });
/** Each field is present in about one of three records, so that most schemas are satisfiable. */
const buildSparseRecords = (fixed, fields) =>
  fc
    .tuple(
      ...Object.entries(fields).map(([key, values]) =>
        fc.oneof(
          fc.constant([]),
          fc.constant([]),
          values.map((value) => [[key, value]]),
        ),
      ),
    )
    .map((entries) => ({ ...fixed, ...Object.fromEntries(entries.flat()) }));
const assertProperty = (arbitrary, predicate) =>
  fc.assert(fc.property(arbitrary, predicate), {
    seed: SEED,
    numRuns: RUN_COUNT,
    endOnFailure: !process.env.FUZZ_RUNS,
  });

const PATTERN_ATOMS = String.raw`a b - \. \d \D \w \W \s \S . [a-c] [^a] [\w.-] [^\s@] \x41 " \\ \n é [а-я] 😀 [😀-🙏] \p{L} \P{Lu} [^\p{L}\d] (?i:k)`;
const { pattern } = fc.letrec((tie) => ({
  atom: fc.oneof(
    { maxDepth: 2 },
    fc.constantFrom(...PATTERN_ATOMS.split(' ')),
    tie('pattern').map((body) => `(${body})`),
  ),
  assertion: fc.oneof(
    { maxDepth: 2 },
    fc.constantFrom(...String.raw`^ $ \b \B (?<=a) (?<!^|\d-) (?m:^) (?m:$)`.split(' ')),
    fc.tuple(fc.constantFrom('=', '!'), tie('atom')).map(([kind, body]) => `(?${kind}${body})`),
  ),
  repeat: fc
    .tuple(tie('atom'), fc.constantFrom('', '', '?', '*', '+', '{2}', '{1,3}', '{0,3}', '+?'))
    .map((parts) => parts.join('')),
  pattern: fc
    .array(fc.array(fc.oneof(tie('repeat'), tie('repeat'), tie('assertion')), { minLength: 1, maxLength: 2 }), {
      minLength: 1,
      maxLength: 2,
    })
    .map((branches) => branches.map((elements) => elements.join('')).join('|')),
}));
const patternSchemas = fc
  .tuple(
    fc.constantFrom('', '^'),
    pattern,
    fc.constantFrom('', '$'),
    buildSparseRecords({}, { minLength: fc.nat(4), maxLength: fc.nat(6) }),
  )
  .map(([start, body, end, lengths]) => ({ type: 'string', pattern: `${start}(?:${body})${end}`, ...lengths }));
const texts = fc.string({ unit: fc.constantFrom(...'abAK1-. "\\\néя😀'), maxLength: 4 });

const bounds = fc.oneof(
  fc.integer({ min: -12, max: 12 }),
  fc.integer({ min: -20_000, max: 20_000 }).map((count) => count / 1000),
  fc.constantFrom(0, 100, 999, 1e-7, -5e9, 2 ** 31, Number.MAX_SAFE_INTEGER, -Number.MAX_VALUE, Number.MAX_VALUE),
);
const numberSchemas = fc
  .constantFrom('number', 'integer')
  .chain((type) =>
    buildSparseRecords(
      { type },
      { minimum: bounds, maximum: bounds, exclusiveMinimum: bounds, exclusiveMaximum: bounds },
    ),
  );
const numbers = fc
  .tuple(bounds, fc.constantFrom(0, 0, 1, -1, 0.001, -0.001))
  .map(([bound, step]) => bound + step)
  .filter((value) => Math.abs(value) < 1e20);

const names = fc.constantFrom('a', 'b', '"');
const { value: values } = fc.letrec((tie) => ({
  value: fc.oneof(
    { maxDepth: 2 },
    fc.constantFrom(null, true, false, 0, 1, 2, 3, 6, -1, 0.5, 1.25, '', 'a', 'b', 'ab', 'é"'),
    fc.array(tie('value'), { maxLength: 3 }),
    buildDictionaries(names, tie('value'), 2),
  ),
}));

/** Under a negation, uniqueness and the values of unlisted keys are left to validation, so `negatable` omits them. */
function createSchemas(negatable, isNegated) {
  return fc.letrec((tie) => {
    const buildBranchLists = (schemas) => fc.array(schemas, { minLength: 1, maxLength: 3 });
    const omitIfNegated = (fields) => (isNegated ? {} : fields);
    const negated = negatable ?? tie('schema');
    const counts = { min: fc.nat(2), max: fc.nat(3) };
    const scalars = fc.oneof(
      fc.constantFrom(true, { type: ['boolean', 'null'] }, { type: 'integer' }),
      buildRecords({ enum: fc.uniqueArray(values, { minLength: 1, maxLength: 3, selector: JSON.stringify }) }, 'enum'),
      buildSparseRecords(
        { type: 'number' },
        { minimum: fc.nat(2), exclusiveMaximum: fc.nat(6), multipleOf: fc.constantFrom(0.25, 2, 3) },
      ),
      buildSparseRecords(
        { type: 'string' },
        { minLength: counts.min, maxLength: counts.max, pattern: fc.constantFrom('a', '^[ab]$', 'b$') },
      ),
    );
    const arrays = buildSparseRecords(
      { type: 'array' },
      {
        items: tie('schema'),
        prefixItems: buildBranchLists(tie('schema')),
        minItems: counts.min,
        maxItems: counts.max,
        contains: negated,
        minContains: counts.min,
        maxContains: counts.max,
      },
    ).map(({ prefixItems, ...rest }) => ('contains' in rest || !prefixItems ? rest : { prefixItems, ...rest }));
    const objects = buildSparseRecords(
      { type: 'object', additionalProperties: true },
      {
        properties: buildDictionaries(names, tie('schema'), 3),
        required: fc.uniqueArray(names, { maxLength: 2 }),
        minProperties: counts.min,
        maxProperties: counts.max,
        dependentRequired: buildDictionaries(names, fc.uniqueArray(names, { maxLength: 2 }), 1),
        ...omitIfNegated({
          additionalProperties: fc.oneof(fc.constant(false), tie('schema')),
          patternProperties: buildDictionaries(fc.constantFrom('^a', '[ab]'), tie('schema'), 2),
          propertyNames: fc.constantFrom({ enum: ['a', 'b'] }, { maxLength: 1 }, { pattern: '^[ab]$' }),
        }),
      },
    );
    const sets = buildSparseRecords({ type: 'array', uniqueItems: true }, { items: scalars, minItems: counts.min });
    const combinators = fc.oneof(
      buildRecords({ anyOf: buildBranchLists(tie('schema')) }, 'anyOf'),
      buildRecords({ allOf: buildBranchLists(tie('schema')) }, 'allOf'),
      buildRecords({ oneOf: buildBranchLists(negated) }, 'oneOf'),
      buildRecords({ not: negated }, 'not'),
      buildRecords(
        Object.fromEntries([
          ['if', negated],
          ['then', tie('schema')],
          ['else', tie('schema')],
        ]),
        'if',
      ),
    );
    const bases = fc.oneof(fc.constant({ type: ALL_TYPES }), fc.constant({ type: ALL_TYPES }), arrays, objects);
    const combined = fc.tuple(bases, combinators).map(([base, combinator]) => ({ ...base, ...combinator }));
    return {
      schema: fc.oneof({ maxDepth: 2 }, scalars, arrays, objects, combined, combined, ...(isNegated ? [] : [sets])),
    };
  }).schema;
}
const compositeSchemas = createSchemas(createSchemas(undefined, true), false);

/** Undefined for a schema that is rejected as unsatisfiable. */
function tryCompile(schema) {
  try {
    return compileSchema(schema);
  } catch (error) {
    fc.pre(!error.message.includes('exceeds the compile budget'));
    if (!error.message.includes('is unsatisfiable')) throw error;
  }
}

/** The JSON texts of a value, for both orders of each object's keys. */
function listSerializations(value) {
  if (typeof value === 'number') return [value.toLocaleString('en', { useGrouping: false, maximumFractionDigits: 20 })];
  if (!(value instanceof Object)) return [JSON.stringify(value)];
  const computeCartesianProduct = (lists) =>
    lists.reduce((heads, tails) => heads.flatMap((head) => tails.map((tail) => [...head, tail])), [[]]);
  if (Array.isArray(value)) return computeCartesianProduct(value.map(listSerializations)).map((items) => `[${items}]`);
  const members = Object.entries(value).map(([key, member]) =>
    listSerializations(member).map((text) => `${JSON.stringify(key)}:${text}`),
  );
  return computeCartesianProduct(members).flatMap((list) => [`{${list}}`, `{${list.toReversed()}}`]);
}

const KINDS = [
  ['patterns', patternSchemas, texts],
  ['numbers', numberSchemas, numbers],
  ['composite schemas', compositeSchemas, values],
];

it.each(KINDS)('generates only valid JSON, and has no dead ends, for random %s', async (_name, schemas) => {
  let outputCount = 0;
  await assertProperty(schemas, (schema) => {
    const grammar = tryCompile(schema);
    const validate = compileValidator(schema);
    const outputs = grammar ? sampleOutputs(grammar, 4) : [];
    expect(outputs.filter((output) => !validate(JSON.parse(output)))).toEqual([]);
    outputCount += outputs.length;
  });
  expect(outputCount).toBeGreaterThan(2 * RUN_COUNT);
});

it.each(KINDS)('accepts exactly the valid instances of random %s', async (_name, schemas, instances) => {
  let validCount = 0;
  await assertProperty(
    fc.tuple(schemas, fc.array(instances, { minLength: 30, maxLength: 30 })),
    ([schema, candidates]) => {
      const grammar = tryCompile(schema);
      const validate = compileValidator(schema);
      const isAccepted = (value) => !!grammar && listSerializations(value).some((text) => acceptsText(grammar, text));
      expect(candidates.filter((value) => isAccepted(value) !== validate(value))).toEqual([]);
      validCount += candidates.filter((value) => validate(value)).length;
    },
  );
  expect(validCount).toBeGreaterThan(2 * RUN_COUNT);
});

it('sets the bit of exactly those tokens that the matcher accepts', async () => {
  let maskCount = 0;
  await assertProperty(
    fc.tuple(fc.oneof(patternSchemas, numberSchemas, compositeSchemas), fc.nat()),
    ([schema, position]) => {
      const grammar = tryCompile(schema);
      const [tokens] = grammar ? sampleTokenLists(grammar, 1) : [];
      if (!tokens) return;
      function replayPrefix(onToken = () => {}) {
        const matcher = grammar.createMatcher();
        for (const token of tokens.slice(0, position % Math.min(20, tokens.length + 1))) {
          onToken(matcher);
          matcher.acceptToken(token);
        }
        return matcher;
      }
      const accepted = [...TOKENS.keys(), STOP_TOKEN].filter((token) => replayPrefix().acceptToken(token));
      expect(listAllowedTokens(replayPrefix(listAllowedTokens))).toEqual(accepted);
      maskCount++;
    },
  );
  expect(maskCount).toBeGreaterThan(RUN_COUNT / 2);
});

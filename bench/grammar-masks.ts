// CPU time to compile schemas and grammars, and to compute their token masks over a real vocabulary:
// node bench/grammar-masks.ts [MODEL]

import { HERMES_SYNTAX } from '../src/common/output-syntax.ts';
import {
  type CompiledGrammar,
  compileGrammar,
  createMaskBuilder,
} from '../src/engine/structured-output/compile-grammar.ts';
import {
  createGrammarSource,
  type GrammarSpec,
  type SchemaSource,
  type TextFormat,
} from '../src/engine/structured-output/grammar-source.ts';
import { DEFAULT_MODEL, locateModel } from '../src/model/locate-model.ts';
import { loadTokenizer } from '../src/tokenizer/tokenizer-client.ts';
import { createArray } from './support/arrays.ts';
import { roundTo } from './support/tables.ts';
import { toCpuMs } from './support/timing.ts';

/** A grammar, and an output that it accepts. */
type GrammarCase = [spec: Omit<GrammarSpec, 'reasoning'>, output: string];

const PROSE = 'The quick brown fox jumps over the lazy dog and then it naps in the sun for an hour or two';

const createStringSchema = (keywords?: object) => ({ type: 'string', ...keywords });
const createObjectSchema = (properties: object) => ({ type: 'object', properties, required: Object.keys(properties) });

function createJsonCase(schema: SchemaSource['schema'], value: unknown): GrammarCase {
  return [{ json: { schema, field: 'format', strict: true } }, JSON.stringify(value)];
}

function createTextCase(syntax: TextFormat['syntax'], definition: string, output: string): GrammarCase {
  return [{ text: { syntax, definition, field: 'format' } }, output];
}

const tools = createArray(100, (index) => ({
  name: `tool${index}`,
  schema: createObjectSchema({
    path: createStringSchema({ maxLength: 65_536 }),
    [`limit${index}`]: { type: 'integer', minimum: 1 },
  }),
  field: 'tools',
  strict: true,
}));
const CASES: Record<string, GrammarCase> = {
  'four fields': createJsonCase(
    createObjectSchema({
      name: createStringSchema(),
      bio: createStringSchema(),
      age: { type: 'integer', minimum: 0, maximum: 130 },
      role: { enum: ['a', 'b'] },
    }),
    { name: 'Alice Smith', bio: PROSE, age: 31, role: 'a' },
  ),
  'any object': createJsonCase({ type: 'object' }, { title: PROSE, scores: [1.5, 22, 333], nested: { done: true } }),
  'maxLength 100': createJsonCase(createStringSchema({ maxLength: 100 }), PROSE),
  'a pattern with a length': createJsonCase(
    createStringSchema({ pattern: String.raw`^\p{Lu}[\p{L} ]+$`, maxLength: 100 }),
    PROSE,
  ),
  formats: createJsonCase(
    createObjectSchema({
      url: createStringSchema({ format: 'uri', maxLength: 2083 }),
      at: createStringSchema({ format: 'date-time' }),
    }),
    { url: 'https://example.com/docs/getting-started?lang=en', at: '2024-02-29T10:00:00Z' },
  ),
  'unique strings': createJsonCase({ type: 'array', items: createStringSchema(), uniqueItems: true }, [
    ...new Set(PROSE.split(' ')),
  ]),
  '10,000 choices': createTextCase(
    'choice',
    JSON.stringify(createArray(10_000, (index) => `label ${index}`)),
    'label 4417',
  ),
  'a regex with a length': createTextCase('regex', '.{1,500}', PROSE),
  'a recursive grammar': createTextCase(
    'grammar',
    'root ::= "(" item (" " item)* ")"\nitem ::= root | [a-z]+ | "\\"" [^"]* "\\""',
    `(print (join "${PROSE}" (list one two (three))) "${PROSE}")`,
  ),
  '100 tools': [
    { calls: { syntax: HERMES_SYNTAX, tools, required: false, parallel: true } },
    `${PROSE}\n<tool_call>\n{"name": "tool7", "arguments": {"path": "${PROSE}", "limit7": 25}}\n</tool_call>`,
  ],
};

function measureCpuTime<Result>(action: () => Result): { result: Result; ms: number } {
  const startUsage = process.threadCpuUsage();
  const result = action();
  return { result, ms: toCpuMs(process.threadCpuUsage(startUsage)) };
}

const { directory } = await locateModel(process.argv[2] ?? DEFAULT_MODEL, { includeWeights: false });
const { bytes, offsets } = (await loadTokenizer(directory)).tokenTable;
const size = offsets.length - 1;
const vocabulary = { size, bytes, offsets, nonTextTokenIds: new Set<number>(), stopTokenIds: [] };
const { result: maskBuilder, ms: indexMs } = measureCpuTime(() => createMaskBuilder(vocabulary));
const tokensByText = new Map(maskBuilder.tokenTexts.map((text, token) => [text, token]));

/** Greedy longest match, which approximates the tokens that a model would generate. */
function tokenize(text: string): number[] {
  if (text === '') return [];
  let length = text.length;
  while (!tokensByText.has(text.slice(0, length))) length--;
  return [tokensByText.get(text.slice(0, length))!, ...tokenize(text.slice(length))];
}

function measureMeanMaskMs(grammar: CompiledGrammar, tokens: readonly number[], requestCount: number): number {
  const { ms } = measureCpuTime(() => {
    for (const matcher of createArray(requestCount, () => grammar.createMatcher())) {
      for (const token of tokens) {
        matcher.computeMask();
        if (!matcher.acceptToken(token)) throw new Error(`The grammar rejected token ${token}`);
      }
    }
  });
  return roundTo(ms / tokens.length / requestCount, 2);
}

console.log(`${size} tokens, indexed in ${Math.round(indexMs)} ms`);
console.table(
  Object.entries(CASES).map(([name, [spec, output]]) => {
    const { result: grammar, ms } = measureCpuTime(() =>
      compileGrammar(maskBuilder, createGrammarSource({ reasoning: 'closed', ...spec })),
    );
    return {
      constraint: name,
      'compile, ms': Math.round(ms),
      'mean mask in the first request, ms': measureMeanMaskMs(grammar, tokenize(output), 1),
      'in later requests, ms': measureMeanMaskMs(grammar, tokenize(output), 10),
    };
  }),
);

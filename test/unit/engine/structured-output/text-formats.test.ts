import * as fc from 'fast-check';
import { describe, expect, it, vi } from 'vitest';
import { HERMES_SYNTAX } from '../../../../src/common/output-syntax.ts';
import { compileTextFormat } from '../../../../src/engine/structured-output/cfg/compile-text-format.ts';
import { GbnfParser } from '../../../../src/engine/structured-output/cfg/gbnf-parser.ts';
import { GrammarAutomaton } from '../../../../src/engine/structured-output/cfg/grammar-automaton.ts';
import { RuleNetwork } from '../../../../src/engine/structured-output/cfg/rule-network.ts';
import { PatternCompiler } from '../../../../src/engine/structured-output/regex/pattern-compiler.ts';
import { BudgetExceededError, WorkBudget } from '../../../../src/engine/structured-output/work-budget.ts';
import {
  acceptsText,
  compileSpec,
  listAllowedTokens,
  STOP_TOKEN,
  TOKENS,
} from '../../../support/grammar/schema-sampling.ts';

const compileText = (syntax, definition, reasoning = 'closed') =>
  compileSpec({ reasoning, text: { syntax, definition, field: 'format' } });

function createMatcherAfter(grammar, text) {
  const matcher = grammar.createMatcher();
  expect(matcher.acceptText(text)).toBe(true);
  return matcher;
}

describe('a random grammar', () => {
  /** The reference truncates each text of a language to this length, which makes the language finite. */
  const MAX_LENGTH = 6;
  const NAMES = ['root', 'x', 'y'];
  const { expression } = fc.letrec((tie) => ({
    expression: fc.oneof(
      { maxDepth: 3 },
      fc.record({ texts: fc.constantFrom([''], ['a'], ['é'], ['aé'], ['a', 'é']) }),
      fc.record({ name: fc.constantFrom(...NAMES) }),
      fc.record({ sequence: fc.array(tie('expression'), { minLength: 2, maxLength: 3 }) }),
      fc.record({ choice: fc.array(tie('expression'), { minLength: 2, maxLength: 3 }) }),
      fc.record({ body: tie('expression'), min: fc.nat(2), extraCount: fc.constantFrom(0, 1, 2, Infinity) }),
    ),
  }));

  function formatExpression(node, isLark) {
    const { texts, name, sequence, choice, body, min, extraCount } = node;
    if (texts?.length === 1) return isLark && texts[0] === 'aé' ? '/aé/' : `"${texts[0]}"`;
    if (texts) return isLark ? '/a|é/' : '[aé]';
    if (body) return `${formatExpression(body, isLark)}{${min},${extraCount < Infinity ? min + extraCount : ''}}`;
    return (
      name ?? `(${(sequence ?? choice).map((member) => formatExpression(member, isLark)).join(sequence ? ' ' : '|')})`
    );
  }

  function concatLanguages(left, right) {
    const texts = new Set();
    for (const head of left) for (const tail of right) texts.add((head + tail).slice(0, MAX_LENGTH));
    return texts;
  }

  function evaluateExpression({ texts, name, sequence, choice, body, min, extraCount }, languages) {
    if (texts || name) return new Set(texts ?? languages[name]);
    const members = (sequence ?? choice ?? [body]).map((member) => evaluateExpression(member, languages));
    if (!body) return members.reduce((left, right) => (sequence ? concatLanguages(left, right) : left.union(right)));
    let language = new Set(['']);
    for (let count = 0; count < min + Math.min(extraCount, MAX_LENGTH); count++)
      language = concatLanguages(language, count < min ? members[0] : members[0].union(new Set([''])));
    return language;
  }

  function enumerateLanguage(rules) {
    const languages = { root: new Set(), x: new Set(), y: new Set() };
    const countTexts = () => NAMES.reduce((sum, name) => sum + languages[name].size, 0);
    for (let previousCount = -1; previousCount < countTexts();) {
      previousCount = countTexts();
      for (const [index, name] of NAMES.entries()) languages[name] = evaluateExpression(rules[index], languages);
    }
    return languages.root;
  }

  function listExpectedTokens(language, prefix) {
    const start = Buffer.byteLength(prefix);
    const suffixes = [...language]
      .filter((text) => text.startsWith(prefix))
      .map((text) => Buffer.from(text).toString('latin1', start));
    const tokens = [...TOKEN_TEXTS.keys()].filter((token) =>
      suffixes.some((suffix) => suffix.startsWith(TOKEN_TEXTS[token])),
    );
    return language.has(prefix) ? [...tokens, STOP_TOKEN] : tokens;
  }
  const TOKEN_TEXTS = TOKENS.map((bytes) => bytes.toString('latin1'));

  it('allows exactly the tokens that continue a text of its language', async () => {
    const rulesArbitrary = fc.tuple(expression, expression, expression);
    const property = fc.asyncProperty(rulesArbitrary, fc.boolean(), (rules, isLark) => {
      const lines = NAMES.map(
        (name, index) => `${name} ${isLark ? ':' : '::='} ${formatExpression(rules[index], isLark)}`,
      );
      const compile = () => compileText('grammar', `${isLark ? 'start: root\n' : ''}${lines.join('\n')}`);
      const language = enumerateLanguage(rules);
      if (language.size === 0) return void expect(compile).toThrow('no text can match');
      const grammar = compile();
      const prefixes = new Set(
        [...language].flatMap((text) => Array.from({ length: MAX_LENGTH }, (_, end) => text.slice(0, end))),
      );
      for (const prefix of prefixes)
        expect(listAllowedTokens(createMatcherAfter(grammar, prefix))).toEqual(listExpectedTokens(language, prefix));
    });
    await fc.assert(property, { seed: 1, numRuns: 200 });
  });
});

it.each([
  ['choice', '["yes", "yes, \\"é\\"", "", "a|b"]', ['yes', 'yes, "é"', '', 'a|b'], ['ye', ' yes', 'a', 'yes,']],
  ['regex', String.raw`\d{3}-\p{Lu}+|no`, ['123-AЯ', 'no'], ['123-', 'x123-A', 'no!', '123-Ano']],
  ['regex', '^.{2,100000}$', ['a\r', '😀😀'], ['😀', 'a\nb']],
  ['regex', String.raw`(?i)(?P<word>ab)(?!c)\w\$`, ['ABd$'], ['abC$', 'abd']],
  [
    'grammar',
    String.raw`root ::= "\x41\u00e9\U0001F600\"\\\n" [^\]a-c-] .`,
    ['Aé😀"\\\nd\n'],
    ['Aé😀"\\\n-x', 'Aé😀"\\\nbx'],
  ],
  ['grammar', String.raw`root ::= [\p{Script=Han}\d+-]{ 2 , } "#"`, ['中1#', '+-+#'], ['中#', 'aa#']],
  [
    'grammar',
    '\ufeff# a: b\r\nroot ::=\r\n  a_1 # "x"\r\n  | b-2\r\na_1 ::= | "a"\r\nb-2 ::= "b"',
    ['', 'a', 'b'],
    ['x'],
  ],
  ['grammar', 'root ::= sum\nsum ::= sum "+" sum | "(" sum ")" | [0-9]', ['1+(2+3)+((4))'], ['1+', '(1', '1)']],
  [
    'grammar',
    '?start: "select"i NAME ("," NAME)~0..1 [limit] -> query // x\n  | "a".."c"~2\n!limit.2: "limit" N\nNAME: LETTER+\n' +
      '%import common (LETTER, WS)\n%import common.SIGNED_INT -> N\n%ignore WS',
    [' SeLect ab , c limit -12\n', 'a c'],
    ['select a,b,c', 'select a b', 'select a limit 1 2', 'ad'],
  ],
  ['grammar', '%llguidance {}\nstart: /a\\/./is "\\d\\""', ['A/\n\\d"'], ['a/xd"']],
])('the %s %j accepts only its language', (syntax, definition, validTexts, invalidTexts) => {
  const grammar = compileText(syntax, definition);
  expect([...validTexts, ...invalidTexts].filter((text) => acceptsText(grammar, text))).toEqual(validTexts);
});

it.each([
  ['grammar', 'root ::= a\n\na ::= "x" b', `at line 3, the rule "b" is not defined`],
  ['grammar', 'start ::= "x"', "has no rule 'root'"],
  ['grammar', 'root = "x"', `at line 1, expected a rule such as 'root ::= …', but found "root = \\"x\\""`],
  ['grammar', '\nroot ::= ("x"\na ::= "y"', "at line 3, expected ')' to close the group of line 2"],
  ['grammar', 'root ::= a\r\na ::= "x', 'at line 2, a string or a character class is not closed'],
  ['grammar', 'root ::= "\\q"', 'the escape sequence \\q is unknown'],
  ['grammar', 'root ::= [z-a]', 'the range "z-a" is in descending order'],
  ['grammar', 'root ::= "a"{3,2}', 'minimum 3 exceeds its maximum 2'],
  ['grammar', 'root ::= <think> "a"', 'the token reference "<think>" is not supported'],
  ['grammar', '# Endless\nroot ::= "a" root | []', 'at line 2, no text can match'],
  ['grammar', 'root ::= a\na ::= ([a-z]{1,900}){1,900}', 'at line 2, the compile budget is exceeded'],
  ['grammar', `root ::= ${'('.repeat(201)}`, 'groups nest over 200 deep'],
  ['grammar', 'start: A\nA: /[a/', 'at line 2, the regular expression is invalid'],
  ['grammar', 'start: "a"\nstart: "b"', 'at line 2, the rule "start" is defined twice'],
  ['grammar', 'start: "a"\n%declare X', 'at line 2, the directive "%declare" is not supported'],
  ['grammar', 'start: X\n%import common.X', `at line 2, 'common' has no terminal "X"`],
  ['regex', '(a', "In 'format', the regular expression is invalid: Unterminated group."],
  ['regex', String.raw`(a|b)\1`, 'backreferences'],
  ['regex', 'a^b', 'no text can match'],
])('the %s %j is rejected', (syntax, definition, message) => {
  expect(() => compileText(syntax, definition)).toThrow(message);
});

it.each(['[^"]*"', '[^"]{0,3}"', '[^"]{0,2}a', '[^я]+', '.[^b]+', '[^b]{2}|b.'])(
  'the mask of the regex %s, which may skip plain tokens, agrees with reading each token',
  (definition) => {
    const grammar = compileText('regex', definition);
    for (const prefix of ['', 'é']) {
      const acceptedTokens = [...TOKENS.keys()].filter((token) =>
        createMatcherAfter(grammar, prefix).acceptToken(token),
      );
      const allowedTokens = listAllowedTokens(createMatcherAfter(grammar, prefix));
      expect(allowedTokens.filter((token) => token !== STOP_TOKEN)).toEqual(acceptedTokens);
    }
  },
);

it('allows no token, instead of throwing, once a mask exceeds its budget', () => {
  const grammar = compileText('grammar', 'root ::= "b" x\nx ::= x x | "a" | ""');
  const matcher = createMatcherAfter(grammar, 'b');
  const consume = vi.spyOn(WorkBudget.prototype, 'consume').mockImplementation(() => {
    throw new BudgetExceededError();
  });
  const results = [listAllowedTokens(matcher), matcher.acceptToken(0x61)];
  consume.mockRestore();
  expect(results).toEqual([[], false]);
});

describe('the cache of parser states', () => {
  it.each([
    ['right recursion', 'root ::= "(" tail\ntail ::= ("a" tail)?'],
    ['left recursion', 'root ::= head "a" | "("\nhead ::= root'],
    ['ambiguous repetition', 'root ::= "(" word+\nword ::= letter+\nletter ::= [a-z]'],
  ])('returns one mask object throughout %s', (_, definition) => {
    const grammar = compileText('grammar', definition);
    const [first, second] = [5, 50].map((count) => createMatcherAfter(grammar, `(${'a'.repeat(count)}`).computeMask());
    expect(second).toBe(first);
  });

  it('can be cleared in the middle of a text', () => {
    const budget = new WorkBudget(Infinity);
    const grammar = new GbnfParser('root ::= root "(" root ")" | ""', budget).parseGrammar();
    const network = new RuleNetwork(grammar, new PatternCompiler(budget, ''), budget);
    network.build();
    const automaton = new GrammarAutomaton(network, budget, 0);
    const readText = (text) =>
      [...text].reduce(
        (state, char) => state && automaton.advance(state, char.codePointAt(0), budget),
        automaton.start,
      );
    expect(['(()(()))()', '(()(())', '())'].map((text) => readText(text)?.isAccepting)).toEqual([
      true,
      false,
      undefined,
    ]);
    expect(readText('((')).not.toBe(readText('(('));
  });

  it('stays valid after a transition exceeds its budget', () => {
    const automaton = compileTextFormat({ syntax: 'grammar', definition: 'root ::= "a" root?', field: '' }, '');
    expect(() => automaton.advance(automaton.start, 0x61, new WorkBudget(20))).toThrow();
    expect(automaton.advance(automaton.start, 0x61, new WorkBudget(Infinity)).isAccepting).toBe(true);
  });
});

it('counts neither the reasoning nor the line breaks after it as content', () => {
  const grammar = compileText('regex', '(?s).{9}', 'possible');
  const validTexts = ['123456789', '<think 89', '<think>Hm</think>123456789', '<think></think>\n\n\n23456789'];
  const invalidTexts = ['<think>89', '<think></think>\n23456789', '<think></think>\n\n3456789'];
  expect([...validTexts, ...invalidTexts].filter((text) => acceptsText(grammar, text))).toEqual(validTexts);
  const matcher = createMatcherAfter(compileText('regex', String.raw`\n*a`, 'open'), '</think>\n');
  expect(listAllowedTokens(matcher)).toEqual([0x0a, 0x61]);
});

it.each([
  ['start: "+" /.+/ LF\n%import common.LF', ['+a\n']],
  ['start: "(" start ")" | "x"', ['+a\n', '+a', 'x']],
  ['start: (', ['+a\n', '+a', 'x']],
])("enforces a tool's input format if it has a DFA: %j", (definition, expectedInputs) => {
  const schema = { type: 'object', properties: { input: { type: 'string' } }, required: ['input'] };
  const tool = { name: 'f', schema, field: '', strict: true, inputFormat: { syntax: 'lark', definition, field: '' } };
  const calls = { syntax: HERMES_SYNTAX, tools: [tool], required: true, parallel: false };
  const grammar = compileSpec({ reasoning: 'closed', calls });
  const acceptsInput = (input) =>
    acceptsText(grammar, `<tool_call>\n{"name": "f", "arguments": {"input": ${JSON.stringify(input)}}}\n</tool_call>`);
  expect(['+a\n', '+a', 'x'].filter(acceptsInput)).toEqual(expectedInputs);
});

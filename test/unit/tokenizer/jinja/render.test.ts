import { expect, test } from 'vitest';
import { parseOrderedJson } from '../../../../src/common/json/ordered-json.ts';
import { parseTemplate } from '../../../../src/tokenizer/jinja/parser.ts';
import { renderTemplate } from '../../../../src/tokenizer/jinja/render.ts';
import { removeSentinels, SENTINEL } from '../../../../src/tokenizer/jinja/sentinel.ts';
import { toJinjaValue } from '../../../../src/tokenizer/template/template-json.ts';
import { readFixture } from '../../../support/tokenizer/fixtures.ts';

const { variablesJson, handwritten, generated } = readFixture('jinja.json');
const VARIABLES = toJinjaValue(parseOrderedJson(variablesJson));

/** `<s>` is a control token: it has a sentinel in the template's literals, and none in the variables. */
function renderSource(source, timeoutMs) {
  return renderTemplate(
    parseTemplate(source, (literal) => literal.replaceAll('<s>', `${SENTINEL}<s>`)),
    VARIABLES,
    timeoutMs,
  );
}

/** The text, or null for an error, as in the fixture. */
function renderOrNull(source) {
  try {
    return removeSentinels(renderSource(source));
  } catch {
    return null;
  }
}

test.each(handwritten)('%s renders as in Jinja2', (source, expected) => {
  expect(renderOrNull(source)).toBe(expected);
});

test('generated templates render as in Jinja2', () => {
  expect(generated.length).toBeGreaterThan(1800);
  const differences = generated.filter(([source, expected]) => renderOrNull(source) !== expected);
  // The only differences are explicit errors for what is not supported.
  for (const [source] of differences) {
    expect(() => renderSource(source), source).toThrow(
      /^printing is not supported for generator|^- is not .* dict_keys/,
    );
  }
  expect(differences.length).toBeLessThan(10);
});

test.each([
  ["('a' + '<s>' + tag)[1:]", '^<s><s>'],
  ["('<s>' + tag)[3:]", '<s>'],
  ["('<s>' + tag).split('<s>', 1) | last", '<s>'],
  ["(tag + ',<s>').split(',') | join", '<s>^<s>'],
  ["(' <s> ' + tag) | trim", '^<s> <s>'],
  ["('<s>' + tag).replace(tag, '', 1)", '<s>'],
  ["('<s>' + tag).removeprefix(tag)", '<s>'],
  ["tag.partition('<s>') | join", '<s>'],
  ["('<s>' + tag) | list | join", '^<s><s>'],
  ["['<s>', tag] | tojson", '["^<s>", "<s>"]'],
  ["['<s>', tag]", "['^<s>', '<s>']"],
  ["'{}<s>'.format(tag) ~ '%s' % tag", '<s>^<s><s>'],
])('in %s, a sentinel stays with its own character', (expression, expected) => {
  expect(renderSource(`{{ ${expression} }}`).replaceAll(SENTINEL, '^')).toBe(expected);
});

test.each([
  ['{{ missing.name }}', 'missing is undefined'],
  ["{{ 'a' + d.missing }}", 'dict.missing is undefined'],
  ["{{ 'a' + none }}", '+ is not supported for str and NoneType'],
  ['{{ f | round }}', 'the filter round is not supported'],
  ['{{ s.zfill(3) }}', 'the method zfill is not supported'],
  ['{{ i.real }}', 'the attribute real is not supported for int'],
  ['{% macro m() %}{% endmacro %}{{ m.name }}', 'the attribute name is not supported for Macro'],
  ['{{ l | select }}', 'printing is not supported for generator'],
  ["{{ '%c' % 55296 }}", '% formatting supports only'],
  ["a\n{% include 'other' %}", 'line 2: the tag include is unexpected or not supported'],
  ['{% if yes %}', 'line 1: expected elif or else or endif'],
  ['{{ 1', 'line 1: expected }}'],
])('%s is an error that names its cause', (source, message) => {
  expect(() => renderSource(source)).toThrow(message);
});

test.each([
  ["{{ 'ab' * 10 ** 9 }}", 'exceeds the limit'],
  ['{{ l * 10 ** 9 }}', 'exceeds the limit'],
  ["{{ ('a' * 10 ** 4).replace('a', 'b' * 10 ** 4) }}", 'exceeds the limit'],
  ["{% for x in range(1000) %}{{ 'a' * 10 ** 6 }}{% endfor %}", 'exceeds the limit'],
  ['{{ 10 ** (10 ** 9) }}', 'at most 65536 bits'],
  ['{{ range(10 ** 6) | length }}', 'at most 100000 items'],
  ['{% set r = range(3000) %}{% for x in r %}{% for y in r %}{% endfor %}{% endfor %}', 'over 5000000 steps'],
  ['{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}', 'call stack'],
])('%s stops at a limit', (source, message) => {
  expect(() => renderSource(source)).toThrow(message);
});

/** `ns.a` and `ns.b` are equal, and have 2 ** 60 leaves each. */
const NESTED_TUPLES = `{% set ns = namespace(a=1, b=1) %}
{% for _ in range(60) %}{% set ns.a = (ns.a, ns.a) %}{% set ns.b = (ns.b, ns.b) %}{% endfor %}`;

test.each([
  '{{ ns.a == ns.b }}',
  '{{ ns.a }}',
  '{{ ns.a | tojson }}',
  '{{ {ns.a: 1} }}',
  "{% for _ in range(100000) %}{{ ('a' * 10 ** 5) | list | length }}{% endfor %}",
  "{{ (['a' * 10 ** 5] * 10 ** 5) | map('wordcount') | sum }}",
  "{{ ('a' * 10 ** 6).strip('b' * 10 ** 6 + 'a') }}",
  '{{ ([[1] * 100] * 10 ** 5) | sum(start=[]) }}',
])('%s takes few steps, and stops at the timeout', (source) => {
  expect(() => renderSource(NESTED_TUPLES + source, 20)).toThrow('rendering takes over 20 ms');
});

test.each(['constructor', '__proto__', 'prototype', 'toString', 'call', 'typeName', '__class__'])(
  'the JavaScript or Python internal %s is inaccessible',
  (name) => {
    const objects = '[s, l, d, i, f, none, range, range(1), namespace(), s | safe, l | select, s.strip, m]';
    const source = `{% macro m() %}{% endmacro %}{% for x in ${objects} %}{% for y in [x, loop] %}
      {{- y.${name} }}{{ y['${name}'] }}{{ y | attr('${name}') }}{% endfor %}{% endfor %}{{ ${name} }}`;
    expect(renderSource(source)).toBe('');
    expect(() => renderSource(`{{ s | ${name} }}`)).toThrow(`the filter ${name} is not supported`);
    expect(() => renderSource(`{{ s is ${name} }}`)).toThrow(`the test ${name} is not supported`);
  },
);

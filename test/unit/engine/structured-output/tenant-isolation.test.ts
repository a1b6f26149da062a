import { expect, it, onTestFinished, vi } from 'vitest';
import { StringScanner } from '../../../../src/engine/structured-output/matcher/string-scanner.ts';
import { PatternCompiler } from '../../../../src/engine/structured-output/regex/pattern-compiler.ts';
import { compileSchema } from '../../../support/grammar/schema-sampling.ts';

it.each([
  ['a vocabulary scan', { type: 'string', maxLength: 3 }, StringScanner.prototype, 'scan'],
  ["a format's automaton", { format: 'ipv4' }, PatternCompiler.prototype, 'compile'],
  ['a Unicode property', { pattern: String.raw`^\p{Script=Greek}$` }, String.prototype, 'matchAll'],
])('caches %s for one tenant only', (_name, schema, prototype, method) => {
  const spy = vi.spyOn(prototype, method);
  onTestFinished(() => spy.mockRestore());
  function isComputed(tenant) {
    spy.mockClear();
    const matcher = compileSchema(schema, tenant).createMatcher();
    matcher.acceptText('"');
    matcher.computeMask();
    return spy.mock.calls.length > 0;
  }
  expect(['a', 'a', 'b'].map(isComputed)).toEqual([true, false, true]);
});

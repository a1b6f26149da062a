import { compileTextFormat, createFormatError } from './cfg/compile-text-format.ts';
import type { Vocabulary } from './grammar-protocol.ts';
import type { GrammarSource, TextFormat } from './grammar-source.ts';
import { type Frame, InputBuffer } from './matcher/frame.ts';
import { GrammarFrame } from './matcher/grammar-frame.ts';
import { GrammarMatcher } from './matcher/grammar-matcher.ts';
import { MaskBuilder } from './matcher/mask-builder.ts';
import { compileOutputGrammar, compileTextOutput } from './matcher/output-frames.ts';
import { BudgetExceededError } from './work-budget.ts';

export type { GrammarMatcher };

export interface CompiledGrammar {
  createMatcher(): GrammarMatcher;
}

/** Indexes the vocabulary, once for all grammars. */
export function createMaskBuilder(vocabulary: Vocabulary): MaskBuilder {
  return new MaskBuilder(vocabulary);
}

/**
 * Throws a RequestError if a strict schema or a text format is malformed, unsatisfiable or too complex. `tenant` is part
 * of every cache key, so that the latency of a cache hit reveals nothing of another tenant's schemas.
 */
export function compileGrammar(maskBuilder: MaskBuilder, source: GrammarSource, tenant = ''): CompiledGrammar {
  const start = source.text
    ? compileTextOutput(source, compileTextFrame(maskBuilder, source.text, tenant))
    : compileOutputGrammar(source, tenant);
  return { createMatcher: () => GrammarMatcher.start(maskBuilder, start, tenant) };
}

/** Also computes the first mask, so that most grammars whose masks exceed their budget fail before generation starts. */
function compileTextFrame(maskBuilder: MaskBuilder, format: TextFormat, tenant: string): Frame {
  const automaton = compileTextFormat(format, tenant);
  const frame = new GrammarFrame(automaton);
  try {
    maskBuilder.build([frame], new InputBuffer(), 0, tenant);
    return frame;
  } catch (error) {
    if (!(error instanceof BudgetExceededError)) throw error;
    const reason = 'one token mask exceeds its budget. Remove ambiguity, or recursion that each character deepens';
    throw createFormatError(format, automaton.latestLine, reason);
  }
}

import type { DelimitedCallSyntax, PythonicCallSyntax, TaggedCallSyntax } from '../../../common/output-syntax.ts';
import { parseDelimitedJson } from '../../../common/parsing/delimited-json.ts';
import { ObjectPlan } from '../plan/object-plan.ts';
import { StringPlan } from '../plan/string-plan.ts';
import { hasValueOutside, type ValuePlan } from '../plan/value-plan.ts';
import { type MemberReader, ObjectParser, type ValueContinuation } from './container-parsers.ts';
import { expectText } from './continuations.ts';
import {
  type Continuation,
  createLiteralFrame,
  type Frame,
  LiteralFrame,
  type ParseStep,
  toByteString,
} from './frame.ts';
import { JsonReader } from './json-reader.ts';
import { PythonLiteralReader, PythonReprReader } from './python-readers.ts';
import { createRawKeyRule, createRawValueRule, RawStringFrame, type RawStringRule } from './raw-string-frame.ts';
import { COMPACT_STYLE, TEMPLATE_STYLE, type WhitespaceState } from './whitespace-frame.ts';

// Readers for tool call arguments that are not JSON. They allow only what the template renders, so that a replayed call
// is the text that was generated.

/** Reads the notation of `DelimitedCallSyntax`. */
export class DelimitedReader extends JsonReader {
  private readonly syntax: DelimitedCallSyntax;
  private readonly stringRule: RawStringRule;
  private readonly keyRule = createRawKeyRule(':', ':,"<{}[]');

  constructor(syntax: DelimitedCallSyntax) {
    super(COMPACT_STYLE);
    this.syntax = syntax;
    this.stringRule = createRawValueRule(syntax.stringDelimiter);
  }

  override formatKey(name: string): string {
    return `${name}:`;
  }

  override expectKey(
    step: ParseStep,
    _whitespace: WhitespaceState,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void {
    expectRawString(step, plan, excluded, this.keyRule, next);
  }

  override formatLiteral(value: unknown, json: string): string {
    const { stringDelimiter, literals } = this.syntax;
    return typeof value === 'string' ? stringDelimiter + value + stringDelimiter : (literals[json] ?? json);
  }

  override createStringFrame(plan: StringPlan, excluded: readonly unknown[], next: Continuation): Frame {
    const frame = RawStringFrame.start(plan, excluded, this.stringRule, next);
    return createLiteralFrame(this.syntax.stringDelimiter, (step) => step.frames.push(frame));
  }

  override parseValue(text: string): unknown {
    return parseDelimitedJson(text, this.syntax.stringDelimiter);
  }
}

/** Reads the arguments of `TaggedCallSyntax`, as the members of an object without braces or commas. */
export class TaggedReader implements MemberReader {
  readonly style = COMPACT_STYLE;
  readonly separator = '';
  readonly objectEnd: string;
  private readonly syntax: TaggedCallSyntax;
  private readonly keyRule: RawStringRule;
  private readonly valueRule: RawStringRule;
  private readonly jsonReader: JsonReader;

  constructor(syntax: TaggedCallSyntax) {
    this.syntax = syntax;
    this.objectEnd = syntax.argumentsEnd;
    this.jsonReader = syntax.usesPythonContainers ? new PythonReprReader() : new JsonReader(TEMPLATE_STYLE);
    this.keyRule = createRawKeyRule(syntax.keyEnd, '"<>');
    this.valueRule = createRawValueRule(syntax.valueEnd);
  }

  formatKey(name: string): string {
    return this.syntax.keyStart + name + this.syntax.keyEnd;
  }

  expectKey(
    step: ParseStep,
    _whitespace: WhitespaceState,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void {
    expectText(this.syntax.keyStart, (keyStep) => expectRawString(keyStep, plan, excluded, this.keyRule, next))(step);
  }

  expectValue(
    step: ParseStep,
    _whitespace: WhitespaceState | undefined,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void {
    const { valueEnd, literals } = this.syntax;
    expectRawString(step, plan, excluded, this.valueRule, next, (json) => literals[json] ?? json);
    const jsonPlan = plan.selectDomains((domain) => !(domain instanceof StringPlan));
    this.jsonReader.expectValue(step, undefined, jsonPlan, excluded, (valueStep, parseValue) =>
      expectText(valueEnd, (endStep) => next(endStep, parseValue))(valueStep),
    );
  }
}

/** Reads the keyword arguments of `PythonicCallSyntax`. Strings have double quotes, even if the template omits them. */
export class PythonicReader implements MemberReader {
  readonly style = TEMPLATE_STYLE;
  readonly separator = ',';
  readonly objectEnd = ')';
  private readonly keyRule = createRawKeyRule('=', ' !"#%&\'()*+,/;<=>?[\\]^`{|}~');
  private readonly valueReader: JsonReader;

  constructor({ literals }: PythonicCallSyntax) {
    this.valueReader = new PythonLiteralReader(literals);
  }

  formatKey(name: string): string {
    return `${name}=`;
  }

  expectKey(
    step: ParseStep,
    whitespace: WhitespaceState,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void {
    expectText(whitespace.canSkip ? '' : ' ', (keyStep) =>
      expectRawString(keyStep, plan, excluded, this.keyRule, next),
    )(step);
  }

  expectValue(
    step: ParseStep,
    _whitespace: WhitespaceState | undefined,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void {
    this.valueReader.expectValue(step, undefined, plan, excluded, next);
  }
}

/** Reads the members of an object of `plan` that has no opening brace. */
export function expectMembers(step: ParseStep, plan: ValuePlan, reader: MemberReader, next: Continuation): void {
  for (const domain of plan.domains) {
    if (domain instanceof ObjectPlan) new ObjectParser(domain, reader, next).open(step, []);
  }
}

/** Adds the frames for the strings and the literals of `plan`, which start with no quote and end as `rule` says. */
function expectRawString(
  step: ParseStep,
  plan: ValuePlan,
  excluded: readonly unknown[],
  rule: RawStringRule,
  next: ValueContinuation,
  formatNonString = (json: string) => json,
): void {
  const start = step.position;
  const finish: Continuation = (endStep) =>
    next(endStep, () => endStep.input.readText(start, endStep.position - rule.endBytes.length));
  for (const domain of plan.domains) {
    if (domain instanceof StringPlan && hasValueOutside(domain, excluded))
      step.frames.push(RawStringFrame.start(domain, excluded, rule, finish));
  }
  const literals = [...plan.literals.difference(new Set(excluded))].flatMap((value) =>
    (typeof value === 'string' ? [value] : plan.listLiteralTexts(value).map(formatNonString)).map((text) => ({
      bytes: toByteString(text) + rule.endBytes,
      next: (endStep: ParseStep) => next(endStep, () => value),
    })),
  );
  if (literals.length > 0) step.frames.push(new LiteralFrame(literals));
}

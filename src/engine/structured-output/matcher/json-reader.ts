import { ArrayPlan } from '../plan/array-plan.ts';
import { NumberPlan } from '../plan/number-plan.ts';
import type { ObjectPlan } from '../plan/object-plan.ts';
import { StringPlan } from '../plan/string-plan.ts';
import { type Domain, hasValueOutside, type ValuePlan } from '../plan/value-plan.ts';
import { ArrayParser, type MemberReader, ObjectParser, type ValueContinuation } from './container-parsers.ts';
import { CharFrame, type Continuation, type Frame, LiteralFrame, type ParseStep, toByteString } from './frame.ts';
import { NumberFrame, StringFrame } from './scalar-frames.ts';
import { createCursor } from './string-cursor.ts';
import { allowWhitespace, type JsonStyle, type WhitespaceState } from './whitespace-frame.ts';

/** Reads JSON values in one style. A subclass changes how keys and scalars are written. */
export class JsonReader implements MemberReader {
  readonly style: JsonStyle;
  readonly separator = ',';
  readonly objectEnd = '}';
  private readonly literalBytes = new WeakMap<object, readonly { value: unknown; bytes: string }[]>();

  constructor(style: JsonStyle) {
    this.style = style;
  }

  compileValue(plan: ValuePlan, next: Continuation): Continuation {
    return (step) => this.expectValue(step, undefined, plan, [], next);
  }

  expectValue(
    step: ParseStep,
    whitespace: WhitespaceState | undefined,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void {
    // Branches that expect the same value share its frames, as in a graph-structured stack.
    const frames = step.memoize(plan, '', (): ValueFrame[] => []);
    let frame = frames.find((other) => other.hasExclusions(excluded));
    if (!frame) {
      frame = new ValueFrame(this, plan, excluded, step.position);
      frames.push(frame);
      step.frames.push(allowWhitespace(whitespace, frame));
    }
    frame.continuations.push(next);
  }

  expectKey(
    step: ParseStep,
    whitespace: WhitespaceState,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void {
    this.expectValue(step, whitespace, plan, excluded, (endStep, parseKey) => {
      endStep.frames.push(new CharFrame(':', (valueStep) => next(valueStep, parseKey)));
    });
  }

  formatKey(name: string): string {
    return `${JSON.stringify(name)}:`;
  }

  formatLiteral(_value: unknown, json: string): string {
    return json;
  }

  createStringFrame(plan: StringPlan, excluded: readonly unknown[], next: Continuation): Frame {
    const frame = new StringFrame(plan, createCursor(plan, excluded), next);
    return new CharFrame('"', (step) => step.frames.push(frame));
  }

  parseValue(text: string): unknown {
    return JSON.parse(text);
  }

  listLiterals(plan: ValuePlan): readonly { value: unknown; bytes: string }[] {
    return this.literalBytes.getOrInsertComputed(plan.literals, () =>
      [...plan.literals].flatMap((value) =>
        plan.listLiteralTexts(value).map((json) => ({ value, bytes: toByteString(this.formatLiteral(value, json)) })),
      ),
    );
  }
}

/** Reads the first byte of a value. */
class ValueFrame implements Frame {
  readonly continuations: ValueContinuation[] = [];
  private readonly reader: JsonReader;
  private readonly plan: ValuePlan;
  private readonly excluded: readonly unknown[];
  private readonly startPosition: number;
  private branches: readonly Frame[] | undefined;

  constructor(reader: JsonReader, plan: ValuePlan, excluded: readonly unknown[], startPosition: number) {
    this.reader = reader;
    this.plan = plan;
    this.excluded = excluded;
    this.startPosition = startPosition;
  }

  hasExclusions(excluded: readonly unknown[]): boolean {
    return excluded.length === this.excluded.length && JSON.stringify(excluded) === JSON.stringify(this.excluded);
  }

  advance(byte: number, step: ParseStep): void {
    this.branches ??= this.createBranches();
    for (const branch of this.branches) branch.advance(byte, step);
  }

  private readonly finish: Continuation = (step) =>
    step.memoize(this, '', () => {
      const parseValue = () => this.reader.parseValue(step.input.readText(this.startPosition, step.position));
      for (const next of this.continuations) next(step, parseValue);
    });

  private createBranches(): Frame[] {
    const { plan, excluded } = this;
    const frames = plan.domains
      .filter((domain) => hasValueOutside(domain, excluded))
      .map((domain) => this.createBranch(domain));
    if (plan.literals.size === 0) return frames;
    const excludedSet = new Set(excluded);
    const literals = this.reader
      .listLiterals(plan)
      .filter(({ value }) => !excludedSet.has(value))
      .map(({ bytes }) => ({ bytes, next: this.finish }));
    return [new LiteralFrame(literals), ...frames];
  }

  private createBranch(domain: Domain): Frame {
    const { reader, excluded, finish } = this;
    if (domain instanceof NumberPlan) return new NumberFrame(domain, excluded, finish);
    if (domain instanceof StringPlan) return reader.createStringFrame(domain, excluded, finish);
    const isArray = domain instanceof ArrayPlan;
    const parser = isArray
      ? new ArrayParser(domain, reader, finish)
      : new ObjectParser(domain as ObjectPlan, reader, finish);
    const members = excluded.filter((value) => domain.has(value));
    return new CharFrame(isArray ? '[' : '{', (step) => parser.open(step, members));
  }
}

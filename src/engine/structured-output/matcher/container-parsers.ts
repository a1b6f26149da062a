import { isDeepStrictEqual } from 'node:util';
import type { ArrayPlan } from '../plan/array-plan.ts';
import type { ObjectPlan } from '../plan/object-plan.ts';
import { VALUE_COUNTS, type ValuePlan } from '../plan/value-plan.ts';
import {
  CharFrame,
  type Continuation,
  createLiteralFrame,
  LiteralFrame,
  type ParseStep,
  toByteString,
} from './frame.ts';
import { allowWhitespace, type JsonStyle, type WhitespaceState } from './whitespace-frame.ts';

type Container = Readonly<Record<string | number, unknown>>;

/** Continues after a value. `parseValue` returns that value, and is costly. */
export type ValueContinuation = (step: ParseStep, parseValue: () => unknown) => void;

/** Reads the members of arrays and objects in one notation. */
export interface MemberReader {
  readonly style: JsonStyle;
  /** One character, or empty. */
  readonly separator: string;
  readonly objectEnd: string;
  /** The text of a member up to its value. */
  formatKey(name: string): string;
  /** Like `expectValue`, for the text of a member up to its value. */
  expectKey(
    step: ParseStep,
    whitespace: WhitespaceState,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void;
  /** Adds the frames for a value of `plan` that is none of `excluded`. */
  expectValue(
    step: ParseStep,
    whitespace: WhitespaceState | undefined,
    plan: ValuePlan,
    excluded: readonly unknown[],
    next: ValueContinuation,
  ): void;
}

interface ArrayState {
  readonly itemCount: number;
  readonly counts: readonly number[];
  /** The items so far, if they must be unique. */
  readonly items: readonly unknown[];
  /** The arrays that this one must differ from, and that match it so far. */
  readonly excluded: readonly Container[];
}

interface ObjectState {
  readonly nextIndex: number;
  readonly size: number;
  readonly otherKeys: readonly string[];
  /** The objects that this one must differ from, and that match it so far. */
  readonly excluded: readonly Container[];
}

/** Produces the frames of one array. */
export class ArrayParser {
  private readonly plan: ArrayPlan;
  private readonly reader: MemberReader;
  private readonly next: Continuation;

  constructor(plan: ArrayPlan, reader: MemberReader, next: Continuation) {
    this.plan = plan;
    this.reader = reader;
    this.next = next;
  }

  open(step: ParseStep, excluded: readonly unknown[]): void {
    this.resume(step, { itemCount: 0, counts: this.plan.initialCounts, items: [], excluded: excluded as Container[] });
  }

  private resume(step: ParseStep, { itemCount, counts, items, excluded }: ArrayState): void {
    const { plan, reader } = this;
    const longerArrays = excluded.filter((array) => array.length !== itemCount);
    const canClose = plan.canClose(itemCount, counts) && longerArrays.length === excluded.length;
    const exhausted = listExhaustedValues(longerArrays, itemCount, () =>
      plan.countSuffixes(itemCount + 1, VALUE_COUNTS),
    );
    const excludedItems = exhausted.length > 0 ? [...new Set([...items, ...exhausted])] : items;
    const choices = plan.listChoices(itemCount, counts).filter((choice) => choice.plan.hasValueOutside(excludedItems));
    const expectItem = (itemStep: ParseStep, whitespace: WhitespaceState) => {
      for (const choice of choices) {
        reader.expectValue(itemStep, whitespace, choice.plan, excludedItems, (endStep, parseValue) =>
          endStep.memoize(this, choice.counts.join(), () =>
            this.resume(endStep, {
              itemCount: itemCount + 1,
              counts: choice.counts,
              items: plan.spec.isUnique ? [...items, parseValue()] : items,
              excluded: filterByMember(longerArrays, itemCount, parseValue),
            }),
          ),
        );
      }
    };
    if (canClose) step.frames.push(allowWhitespace(reader.style.insideBrackets, new CharFrame(']', this.next)));
    if (choices.length > 0) expectMember(step, itemCount, reader, expectItem);
  }
}

/** Produces the frames of one object. */
export class ObjectParser {
  private readonly plan: ObjectPlan;
  private readonly reader: MemberReader;
  private readonly next: Continuation;

  constructor(plan: ObjectPlan, reader: MemberReader, next: Continuation) {
    this.plan = plan;
    this.reader = reader;
    this.next = next;
  }

  open(step: ParseStep, excluded: readonly unknown[]): void {
    this.resume(step, { nextIndex: 0, size: 0, otherKeys: [], excluded: excluded as Container[] });
  }

  private resume(step: ParseStep, state: ObjectState): void {
    const { plan, reader } = this;
    const { nextIndex, size, otherKeys, excluded } = state;
    const canClose = plan.canClose(nextIndex, size) && !excluded.some((object) => Object.keys(object).length === size);
    const properties = plan.listNextProperties(nextIndex, size).flatMap((index) => this.listProperty(state, index));
    const rules = plan.listNextOtherKeys(nextIndex, size, otherKeys);
    const expectKey = (keyStep: ParseStep, whitespace: WhitespaceState) => {
      if (properties.length > 0) keyStep.frames.push(allowWhitespace(whitespace, new LiteralFrame(properties)));
      for (const { keys, value } of rules) {
        reader.expectKey(keyStep, whitespace, keys, otherKeys, (valueStep, parseKey) => {
          const key = parseKey() as string;
          const nextState = {
            nextIndex: plan.properties.length,
            size: size + 1,
            otherKeys: [...otherKeys, key],
            excluded,
          };
          this.expectValue(valueStep, key, value, [], nextState);
        });
      }
    };
    if (canClose)
      step.frames.push(allowWhitespace(reader.style.insideBrackets, createLiteralFrame(reader.objectEnd, this.next)));
    if (properties.length + rules.length > 0) expectMember(step, size, reader, expectKey);
  }

  /** The literal for the property at `index`, unless each of its values would lead to an excluded object. */
  private listProperty({ nextIndex, size, otherKeys, excluded }: ObjectState, index: number) {
    const { plan } = this;
    const property = plan.properties[index]!;
    const { name, value } = property;
    const isFirstKey = (object: Container) =>
      plan.properties.slice(nextIndex).find((other) => Object.hasOwn(object, other.name)) === property;
    const nextState = { nextIndex: index + 1, size: size + 1, otherKeys, excluded: excluded.filter(isFirstKey) };
    const exhausted = listExhaustedValues(nextState.excluded, name, () =>
      plan.countSuffixes(index + 1, size + 1, VALUE_COUNTS),
    );
    if (!value.hasValueOutside(exhausted)) return [];
    const bytes = KEY_BYTES.getOrInsertComputed(this.reader, () => new WeakMap()).getOrInsertComputed(property, () =>
      toByteString(this.reader.formatKey(name)),
    );
    return [{ bytes, next: (step: ParseStep) => this.expectValue(step, name, value, exhausted, nextState) }];
  }

  private expectValue(
    step: ParseStep,
    key: string,
    plan: ValuePlan,
    excluded: readonly unknown[],
    nextState: ObjectState,
  ): void {
    this.reader.expectValue(step, this.reader.style.afterSeparator, plan, excluded, (endStep, parseValue) =>
      endStep.memoize(this, '', () =>
        this.resume(endStep, { ...nextState, excluded: filterByMember(nextState.excluded, key, parseValue) }),
      ),
    );
  }
}

const KEY_BYTES = new WeakMap<MemberReader, WeakMap<object, string>>();

/** Every member but the first follows the separator. */
function expectMember(
  step: ParseStep,
  index: number,
  { style, separator }: MemberReader,
  expect: (step: ParseStep, whitespace: WhitespaceState) => void,
): void {
  if (index === 0 || separator === '') expect(step, style.insideBrackets);
  else step.frames.push(new CharFrame(separator, (nextStep) => expect(nextStep, style.afterSeparator)));
}

function filterByMember(containers: readonly Container[], key: string | number, parseValue: () => unknown) {
  if (containers.length === 0) return containers;
  const value = parseValue();
  return containers.filter((container) => container[key] === value || isDeepStrictEqual(container[key], value));
}

/** The values at `key` after which every way to finish the container gives one of `excluded`. */
function listExhaustedValues(excluded: readonly Container[], key: string | number, countSuffixes: () => number) {
  const suffixCount = excluded.length > 0 ? countSuffixes() : Infinity;
  if (suffixCount > excluded.length) return [];
  const groups = Map.groupBy(excluded, (container) => JSON.stringify(container[key]));
  return [...groups.values()].filter((group) => group.length >= suffixCount).map((group) => group[0]![key]);
}

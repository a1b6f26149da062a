import { type AST, visitRegExpAST } from '@eslint-community/regexpp';
import type { WorkBudget } from '../work-budget.ts';
import {
  ALL_CHARS,
  type CharElement,
  type CharSet,
  type CharSetReader,
  NON_NEWLINE_CHARS,
  WORD_CHARS,
} from './char-sets.ts';

/** A condition on the rest of the text. Numbers other than `set` and `tracker` are node indices. */
export type PatternNode =
  | { readonly kind: 'accept' }
  | { readonly kind: 'char'; readonly set: number; readonly next: number }
  | { readonly kind: 'choice'; readonly options: number[] }
  | { readonly kind: 'lookahead'; readonly body: number; readonly negate: boolean; readonly next: number }
  | { readonly kind: 'lookbehind'; readonly tracker: number; readonly negate: boolean; readonly next: number };

export interface Branches {
  readonly alternatives: readonly { readonly elements: readonly AST.Element[] }[];
}

interface Mode {
  readonly ignoreCase: boolean;
  readonly multiline: boolean;
  readonly dotAll: boolean;
  /** Inside an odd number of negative assertions, where an approximation must match less instead of more. */
  readonly isNegated: boolean;
}

const ACCEPT = 0;
const FAIL = 1;

/** A pattern as an alternating automaton, which unlike an NFA can express lookaround. */
export class PatternGraph {
  readonly nodes: PatternNode[] = [{ kind: 'accept' }, { kind: 'choice', options: [] }];
  readonly sets: CharSet[] = [];
  /** For each lookbehind, a node that matches the text so far if the assertion holds. Inner ones come first. */
  readonly trackers: number[] = [];
  /**
   * For each `char` node in the optional copies of a repeat, an id of its position within the repeated element. Of two
   * nodes with one id, the later matches all that the earlier does, because more copies may follow it.
   */
  readonly repeatSlots = new Map<number, number[]>();
  readonly start: number;
  /** False if the graph matches more than the pattern does. */
  isExact = true;
  private slotCount = 0;
  private readonly setIndices = new Map<unknown, number>();
  private readonly trackerIndices = new Map<unknown, number>();
  private readonly charSets: CharSetReader;
  private readonly budget: WorkBudget;
  private readonly dotChars: CharSet;

  /** `dotChars` is what `.` matches without the flag `s`. */
  constructor(pattern: Branches, charSets: CharSetReader, budget: WorkBudget, dotChars = NON_NEWLINE_CHARS) {
    this.dotChars = dotChars;
    this.charSets = charSets;
    this.budget = budget;
    const mode = { ignoreCase: false, multiline: false, dotAll: false, isNegated: false };
    this.start = this.addSearch(this.addAlternatives(pattern, ACCEPT, mode));
  }

  private addNode(node: PatternNode): number {
    this.budget.consume(8);
    return this.nodes.push(node) - 1;
  }

  private addChar(set: CharSet, next: number): number {
    return this.addNode({ kind: 'char', set: this.internSet(set, () => set), next });
  }

  private internSet(key: unknown, read: () => CharSet): number {
    return this.setIndices.getOrInsertComputed(key, () => this.sets.push(read()) - 1);
  }

  private addLoop(addBody: (next: number) => number, next: number): number {
    const options = [next];
    const loop = this.addNode({ kind: 'choice', options });
    options.push(addBody(loop));
    return loop;
  }

  /** Skips any text before `next`. */
  private addSearch(next: number): number {
    return this.addLoop((loop) => this.addChar(ALL_CHARS, loop), next);
  }

  private addAlternatives({ alternatives }: Branches, next: number, mode: Mode): number {
    const options = alternatives.map(({ elements }) =>
      elements.reduceRight((rest, element) => this.addElement(element, rest, mode), next),
    );
    return this.addNode({ kind: 'choice', options });
  }

  private addElement(element: AST.Element, next: number, mode: Mode): number {
    switch (element.type) {
      case 'CapturingGroup':
        return this.addAlternatives(element, next, mode);
      case 'Group':
        return this.addAlternatives(element, next, applyModifiers(mode, element.modifiers));
      case 'Quantifier':
        return this.addRepeat(element, next, mode);
      case 'Assertion':
        return this.addAssertion(element, next, mode);
      case 'Backreference':
        return this.approximate(this.addBackreference(element, next, mode), mode);
      default:
        return this.addCharElement(element, next, mode);
    }
  }

  /** Matches whatever the group could have captured. */
  private addBackreference({ resolved: group, start }: AST.Backreference, next: number, mode: Mode): number {
    if (Array.isArray(group) || group.end > start || !isContextFree(group) || !isInSequence(group))
      return this.addSearch(next);
    return this.addAlternatives(group, next, mode);
  }

  private addCharElement(element: CharElement, next: number, { dotAll, ignoreCase }: Mode): number {
    if (element.raw === '.') return this.addChar(dotAll ? ALL_CHARS : this.dotChars, next);
    const read = () => this.charSets.read(element, ignoreCase, this.budget);
    return this.addNode({ kind: 'char', set: this.internSet(`${ignoreCase} ${element.raw}`, read), next });
  }

  private addRepeat({ element, min, max }: AST.Quantifier, next: number, mode: Mode): number {
    let rest = max === Infinity ? this.addLoop((loop) => this.addElement(element, loop, mode), next) : next;
    let layout = { size: 0, firstSlot: 0 };
    for (let count = min; max !== Infinity && count < max; count++) {
      const firstNode = this.nodes.length;
      rest = this.addNode({ kind: 'choice', options: [next, this.addElement(element, rest, mode)] });
      const size = this.nodes.length - firstNode;
      // The first copy is larger if it also created a tracker.
      if (size !== layout.size) {
        layout = { size, firstSlot: this.slotCount };
        this.slotCount += size;
      }
      this.budget.consume(size);
      for (let offset = 0; offset < size && max - min > 1; offset++) {
        if (this.nodes[firstNode + offset]!.kind !== 'char') continue;
        this.repeatSlots.getOrInsert(firstNode + offset, []).push(layout.firstSlot + offset);
      }
    }
    for (let count = 0; count < min; count++) rest = this.addElement(element, rest, mode);
    return rest;
  }

  private addAssertion(assertion: AST.Assertion, next: number, mode: Mode): number {
    const lineChars = mode.multiline ? NON_NEWLINE_CHARS : ALL_CHARS;
    if (assertion.kind === 'word') {
      const options = [true, false].map((negate) =>
        this.addCharLookbehind(
          WORD_CHARS,
          negate,
          this.addCharLookahead(WORD_CHARS, negate === assertion.negate, next),
        ),
      );
      return this.addNode({ kind: 'choice', options });
    }
    if (assertion.kind !== 'lookahead' && assertion.kind !== 'lookbehind') {
      if (assertion.kind === 'start') return this.addCharLookbehind(lineChars, true, next);
      return this.addCharLookahead(lineChars, true, next);
    }
    const { negate } = assertion;
    const addBody = (end: number) =>
      this.addAlternatives(assertion, end, { ...mode, isNegated: mode.isNegated !== negate });
    if (assertion.kind === 'lookahead') return this.addNode({ kind: 'lookahead', body: addBody(ACCEPT), negate, next });
    return containsLookahead(assertion)
      ? this.approximate(next, mode)
      : this.addLookbehind(assertion, addBody, negate, next);
  }

  private addCharLookahead(set: CharSet, negate: boolean, next: number): number {
    return this.addNode({ kind: 'lookahead', body: this.addChar(set, ACCEPT), negate, next });
  }

  private addCharLookbehind(set: CharSet, negate: boolean, next: number): number {
    return this.addLookbehind(set, (end) => this.addChar(set, end), negate, next);
  }

  private addLookbehind(key: unknown, addBody: (end: number) => number, negate: boolean, next: number): number {
    const tracker = this.trackerIndices.getOrInsertComputed(
      key,
      () => this.trackers.push(this.addSearch(addBody(this.addCharLookahead(ALL_CHARS, true, ACCEPT)))) - 1,
    );
    return this.addNode({ kind: 'lookbehind', tracker, negate, next });
  }

  private approximate(superset: number, { isNegated }: Mode): number {
    this.isExact = false;
    return isNegated ? FAIL : superset;
  }
}

function applyModifiers(mode: Mode, modifiers: AST.Modifiers | null): Mode {
  const resolve = (flag: 'ignoreCase' | 'multiline' | 'dotAll') =>
    modifiers?.add[flag] || (mode[flag] && !modifiers?.remove?.[flag]);
  return { ...mode, ignoreCase: resolve('ignoreCase'), multiline: resolve('multiline'), dotAll: resolve('dotAll') };
}

/** A tracker sees only the text so far, so it cannot evaluate these assertions. */
function containsLookahead(lookbehind: AST.LookbehindAssertion): boolean {
  let found = false;
  visitRegExpAST(lookbehind, {
    onAssertionEnter({ kind }) {
      found ||= kind !== 'lookbehind' && kind !== 'start';
    },
  });
  return found;
}

/** Whether what the group matches is independent of the text around it. */
function isContextFree(group: AST.CapturingGroup): boolean {
  let isFree = true;
  function markDependent(): void {
    isFree = false;
  }
  visitRegExpAST(group, { onAssertionEnter: markDependent, onBackreferenceEnter: markDependent });
  return isFree;
}

/** Whether the group is an element of the pattern's only alternative, and so has always captured. */
function isInSequence({ parent }: AST.CapturingGroup): boolean {
  return parent.type === 'Alternative' && parent.parent.type === 'Pattern' && parent.parent.alternatives.length === 1;
}

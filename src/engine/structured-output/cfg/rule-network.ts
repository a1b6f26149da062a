import { quoteValue } from '../../../common/errors.ts';
import { StringPlan } from '../plan/string-plan.ts';
import { type CharSet, SURROGATES } from '../regex/char-sets.ts';
import type { PatternCompiler } from '../regex/pattern-compiler.ts';
import type { WorkBudget } from '../work-budget.ts';
import { type ContextFreeGrammar, type Expression, GrammarError } from './expression.ts';

/** A position in a rule. `next`, `options` and `rule` are node indices. */
export type RuleNode =
  | { readonly kind: 'accept' | 'return' }
  | { readonly kind: 'char'; readonly set: CharSet; readonly next: number }
  | { readonly kind: 'pattern'; readonly plan: StringPlan; readonly next: number }
  | { readonly kind: 'call'; readonly rule: number; readonly next: number }
  | { readonly kind: 'choice'; options: number[] };

const ACCEPT = 0;
/** The end of every rule, so a call that it follows is a tail call. */
export const RETURN = 1;
const UNITS_PER_NODE = 20;

/** A grammar as a recursive transition network: one NFA for each rule, whose edges may call rules. */
export class RuleNetwork {
  readonly nodes: RuleNode[] = [{ kind: 'accept' }, { kind: 'return' }];
  /** For each node, the line of its expression. */
  readonly lines = [1, 1];
  readonly sets = new Map<string, CharSet>();
  readonly plans = new Map<string, StringPlan>();
  start = ACCEPT;
  /** The line of the expression that is being added. */
  line = 1;
  private readonly ruleStarts = new Map<string, number>();
  private readonly grammar: ContextFreeGrammar;
  private readonly patterns: PatternCompiler;
  private readonly budget: WorkBudget;

  constructor(grammar: ContextFreeGrammar, patterns: PatternCompiler, budget: WorkBudget) {
    this.grammar = grammar;
    this.patterns = patterns;
    this.budget = budget;
  }

  /** Adds the rules that the start can reach. Afterwards, every reachable node leads to the end of its rule. */
  build(): void {
    const { start, rules } = this.grammar;
    this.start = this.addExpression(start, ACCEPT);
    for (const [name, ruleStart] of this.ruleStarts) {
      this.addOption(ruleStart, this.addExpression(rules.get(name)!, RETURN));
    }
    const isProductive = findProductiveNodes(this.nodes);
    if (!isProductive[this.start]) {
      const cause = rules.size > 0 ? ': every alternative recurses forever or has an empty character class' : '';
      throw new GrammarError(start.line, `no text can match${cause}`);
    }
    for (const node of this.nodes) {
      if (node.kind === 'choice') node.options = node.options.filter((option) => isProductive[option]);
    }
  }

  private addNode(node: RuleNode): number {
    this.budget.consume(UNITS_PER_NODE);
    this.lines.push(this.line);
    return this.nodes.push(node) - 1;
  }

  private addChoice(...options: number[]): number {
    return this.addNode({ kind: 'choice', options });
  }

  private addOption(choice: number, option: number): void {
    (this.nodes[choice] as RuleNode & { kind: 'choice' }).options.push(option);
  }

  private addExpression(expression: Expression, next: number): number {
    this.budget.consume(2);
    this.line = expression.line;
    switch (expression.kind) {
      case 'text':
        return [...expression.text].reduceRight((rest, char) => this.addChar(char, rest), next);
      case 'class': {
        const set = this.sets.getOrInsertComputed(expression.source, (source) => this.patterns.compileClass(source));
        return this.addNode({ kind: 'char', set, next });
      }
      case 'pattern': {
        const plan = this.plans.getOrInsertComputed(expression.source, (source) => this.planPattern(source));
        return this.addNode({ kind: 'pattern', plan, next });
      }
      case 'reference':
        return this.addCall(expression.name, next);
      case 'sequence':
        return expression.members.reduceRight((rest, member) => this.addExpression(member, rest), next);
      case 'choice':
        return this.addAlternatives(expression.members, next);
      case 'repeat':
        return this.addRepeat(expression, next);
    }
  }

  private addChar(char: string, next: number): number {
    const set = this.sets.getOrInsertComputed(char, () => [char.codePointAt(0)!, char.codePointAt(0)! + 1]);
    return this.addNode({ kind: 'char', set, next });
  }

  private planPattern(source: string): StringPlan {
    const language = this.patterns.compileFullMatch(source);
    if (language.isExact) return new StringPlan({ ...language, excluded: [] }, this.budget);
    throw new GrammarError(this.line, 'backreferences, and lookahead inside lookbehind, are not supported');
  }

  private addCall(name: string, next: number): number {
    if (!this.grammar.rules.has(name)) throw new GrammarError(this.line, `the rule ${quoteValue(name)} is not defined`);
    const rule = this.ruleStarts.getOrInsertComputed(name, () => this.addChoice());
    return this.addNode({ kind: 'call', rule, next });
  }

  /** Literal alternatives form a trie, so that a list of thousands does not put thousands of items in a parser state. */
  private addAlternatives(members: readonly Expression[], next: number): number {
    const root = this.addChoice();
    const children = new Map<string, number>();
    const addChild = (parent: number, char: string) => {
      const child = this.addChoice();
      this.addOption(parent, this.addChar(char, child));
      return child;
    };
    for (const member of members) {
      let node = root;
      for (const char of member.kind === 'text' ? member.text : '') {
        this.budget.consume(2);
        node = children.getOrInsertComputed(`${node} ${char}`, () => addChild(node, char));
      }
      this.addOption(node, member.kind === 'text' ? next : this.addExpression(member, next));
    }
    return root;
  }

  private addRepeat({ body, min, max }: Expression & { kind: 'repeat' }, next: number): number {
    let rest = next;
    let requiredCount = min;
    if (max === Infinity) {
      const loop = this.addChoice(next);
      const first = this.addExpression(body, loop);
      this.addOption(loop, first);
      rest = requiredCount-- > 0 ? first : loop;
    } else {
      for (let count = 0; count < max - min; count++) rest = this.addChoice(next, this.addExpression(body, rest));
    }
    for (let count = 0; count < requiredCount; count++) rest = this.addExpression(body, rest);
    return rest;
  }
}

/** A least fixed point, in linear time: whether some text leads from each node to the end of its rule. */
function findProductiveNodes(nodes: readonly RuleNode[]): Uint8Array {
  const dependents = nodes.map((): number[] => []);
  const missingCounts = nodes.map((node, index): number => {
    if (node.kind === 'choice') for (const option of node.options) dependents[option]!.push(index);
    if ('next' in node && !isEmptyTerminal(node)) dependents[node.next]!.push(index);
    if (node.kind === 'call') dependents[node.rule]!.push(index);
    return node.kind === 'call' ? 2 : 1;
  });
  const isProductive = new Uint8Array(nodes.length);
  const queue = [ACCEPT, RETURN];
  for (const index of queue) {
    isProductive[index] = 1;
    for (const dependent of dependents[index]!) if (--missingCounts[dependent]! === 0) queue.push(dependent);
  }
  return isProductive;
}

function isEmptyTerminal(node: RuleNode): boolean {
  if (node.kind === 'pattern') return !node.plan.isSatisfiable();
  if (node.kind !== 'char') return false;
  return node.set.length === 0 || (node.set[0]! >= SURROGATES[0] && node.set.at(-1)! <= SURROGATES[1]);
}

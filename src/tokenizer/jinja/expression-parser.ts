import type { CallArguments, Expression, FilterCall } from './ast.ts';
import type { TokenStream } from './token-stream.ts';
import type { Value } from './values.ts';

const CONSTANTS = new Map<string, Value>(
  Object.entries({ true: true, True: true, false: false, False: false, none: null, None: null }),
);
/** Lowest precedence first. All are left-associative, `**` included. */
const ARITHMETIC_OPERATORS = [['+', '-'], ['~'], ['*', '/', '//', '%'], ['**']];

export class ExpressionParser {
  private readonly stream: TokenStream;
  private readonly mapText: (literal: string) => string;

  constructor(stream: TokenStream, mapText: (literal: string) => string) {
    this.stream = stream;
    this.mapText = mapText;
  }

  /** One item, or a tuple without parentheses. */
  parseTuple(parseItem = () => this.parseExpression()): Expression {
    const { stream } = this;
    const items = [parseItem()];
    if (stream.peekWord() !== ',') return items[0]!;
    while (stream.accept(',') && !['}}', '%}', ')'].includes(stream.peekWord())) items.push(parseItem());
    return { kind: 'tuple', items };
  }

  parseExpression(): Expression {
    let expression = this.parseOr();
    while (this.stream.accept('if')) {
      const test = this.parseOr();
      const ifFalse = this.stream.accept('else') ? this.parseExpression() : undefined;
      expression = { kind: 'conditional', test, ifTrue: expression, ifFalse };
    }
    return expression;
  }

  parseOr(): Expression {
    return this.parseBinary(['or'], () => this.parseBinary(['and'], () => this.parseNot()));
  }

  parseFilterCall(): FilterCall {
    return { name: this.stream.expectName(), args: this.parseArguments() };
  }

  private parseBinary(operators: readonly string[], parseOperand: () => Expression): Expression {
    let left = parseOperand();
    while (operators.includes(this.stream.peekWord())) {
      left = { kind: 'binary', operator: this.stream.next().value, left, right: parseOperand() };
    }
    return left;
  }

  private parseNot(): Expression {
    return this.stream.accept('not') ? { kind: 'not', operand: this.parseNot() } : this.parseComparison();
  }

  private parseComparison(): Expression {
    const { stream } = this;
    const first = this.parseArithmetic(0);
    const rest: [string, Expression][] = [];
    for (;;) {
      const isNegated = stream.peekWord(1) === 'in' && stream.accept('not');
      const operator = stream.accept('==', '!=', '<', '<=', '>', '>=', 'in');
      if (!operator) return rest.length === 0 ? first : { kind: 'compare', first, rest };
      rest.push([isNegated ? 'not in' : operator, this.parseArithmetic(0)]);
    }
  }

  private parseArithmetic(precedence: number): Expression {
    const operators = ARITHMETIC_OPERATORS[precedence];
    if (operators) return this.parseBinary(operators, () => this.parseArithmetic(precedence + 1));
    let operand = this.parseUnary();
    for (;;) {
      if (this.stream.accept('|')) operand = { kind: 'filter', operand, ...this.parseFilterCall() };
      else if (this.stream.accept('is')) operand = this.parseTest(operand);
      else if (this.stream.peekWord() === '(') operand = { kind: 'call', callee: operand, args: this.parseArguments() };
      else return operand;
    }
  }

  private parseUnary(): Expression {
    const sign = this.stream.accept('-', '+');
    return sign ? { kind: sign === '-' ? 'negative' : 'positive', operand: this.parseUnary() } : this.parsePostfix();
  }

  private parseTest(operand: Expression): Expression {
    const { stream } = this;
    const isNegated = stream.accept('not');
    const name = stream.expectName();
    const word = stream.peekWord();
    const hasBareArgument =
      stream.peek().type === 'symbol' ? word === '[' || word === '{' : !['else', 'or', 'and'].includes(word);
    const args = hasBareArgument ? { positional: [this.parsePostfix()], keywords: [] } : this.parseArguments();
    const test: Expression = { kind: 'test', operand, name, args };
    return isNegated ? { kind: 'not', operand: test } : test;
  }

  private parsePostfix(): Expression {
    const { stream } = this;
    let object = this.parsePrimary();
    for (;;) {
      if (stream.peekWord() === '(') object = { kind: 'call', callee: object, args: this.parseArguments() };
      else if (stream.accept('[')) object = this.parseSubscript(object);
      else if (!stream.accept('.')) return object;
      else if (stream.peek().type === 'integer') object = { kind: 'item', object, key: this.parsePrimary() };
      else object = { kind: 'attribute', object, name: stream.expectName() };
    }
  }

  private parseSubscript(object: Expression): Expression {
    const { stream } = this;
    const parseBound = () => ([':', ']'].includes(stream.peekWord()) ? undefined : this.parseTuple());
    const bounds = [parseBound()];
    while (bounds.length < 3 && stream.accept(':')) bounds.push(parseBound());
    stream.expect(']');
    if (bounds.length > 1) return { kind: 'slice', object, bounds };
    return { kind: 'item', object, key: bounds[0] ?? { kind: 'tuple', items: [] } };
  }

  private parsePrimary(): Expression {
    const { stream } = this;
    const { type } = stream.peek();
    if (type === 'name') {
      const name = stream.next().value;
      return CONSTANTS.has(name) ? { kind: 'literal', value: CONSTANTS.get(name)! } : { kind: 'name', name };
    }
    if (type === 'integer' || type === 'float') {
      const digits = stream.next().value.replaceAll('_', '');
      return { kind: 'literal', value: type === 'integer' ? BigInt(digits) : Number(digits) };
    }
    if (type === 'string') {
      let text = '';
      while (stream.peek().type === 'string') text += stream.next().value;
      return { kind: 'literal', value: this.mapText(text) };
    }
    if (stream.accept('[')) return { kind: 'list', items: stream.parseList(']', () => this.parseExpression()) };
    if (stream.accept('{')) return { kind: 'dict', entries: stream.parseList('}', () => this.parseDictEntry()) };
    if (!stream.accept('(')) throw stream.createMismatchError('an expression');
    const inner: Expression = stream.peekWord() === ')' ? { kind: 'tuple', items: [] } : this.parseTuple();
    stream.expect(')');
    return inner;
  }

  private parseDictEntry(): [Expression, Expression] {
    const key = this.parseExpression();
    this.stream.expect(':');
    return [key, this.parseExpression()];
  }

  /** Empty if no parenthesis follows. */
  private parseArguments(): CallArguments {
    const { stream } = this;
    const args: CallArguments = { positional: [], keywords: [] };
    if (!stream.accept('(')) return args;
    stream.parseList(')', () => {
      if (args.keywordSpread) throw stream.createError('no argument may follow **');
      if (stream.accept('**')) args.keywordSpread = this.parseExpression();
      else if (!args.spread && stream.accept('*')) args.spread = this.parseExpression();
      else if (stream.peekWord(1) === '=') {
        const name = stream.expectName();
        stream.next();
        args.keywords.push([name, this.parseExpression()]);
      } else if (args.spread || args.keywords.length > 0) throw stream.createMismatchError('a keyword argument');
      else args.positional.push(this.parseExpression());
    });
    return args;
  }
}

import {
  type Block,
  createBlock,
  type Expression,
  type FilterCall,
  type Signature,
  type Statement,
  type Target,
} from './ast.ts';
import { ExpressionParser } from './expression-parser.ts';
import { analyzeScopes } from './scope-analysis.ts';
import { TokenStream } from './token-stream.ts';

/** Parses Jinja source, passing all of its literal text through `mapText`. Throws a SyntaxError with a line number. */
export function parseTemplate(source: string, mapText = (literal: string) => literal): Block {
  const parser = new StatementParser(new TokenStream(source), (literal) => mapText(literal.toWellFormed()));
  const template = createBlock(parser.parseStatements([]));
  analyzeScopes(template);
  return template;
}

class StatementParser {
  private readonly stream: TokenStream;
  private readonly mapText: (literal: string) => string;
  private readonly expressions: ExpressionParser;
  private isInLoop = false;

  constructor(stream: TokenStream, mapText: (literal: string) => string) {
    this.stream = stream;
    this.mapText = mapText;
    this.expressions = new ExpressionParser(stream, mapText);
  }

  /** Stops before the name of one of `endTags`, or if there are none, at the end of the template. */
  parseStatements(endTags: readonly string[]): Statement[] {
    const { stream } = this;
    const statements: Statement[] = [];
    while (stream.peek().type !== 'end') {
      const { type, value } = stream.next();
      if (type === 'text') statements.push({ kind: 'text', text: this.mapText(value) });
      else if (value === '{{') {
        statements.push({ kind: 'print', value: this.expressions.parseTuple() });
        stream.expect('}}');
      } else if (endTags.includes(stream.peekWord())) return statements;
      else {
        statements.push(this.parseTag(stream.expectName()));
        stream.expect('%}');
      }
    }
    if (endTags.length > 0) throw stream.createMismatchError(endTags.join(' or '));
    return statements;
  }

  private parseTag(tag: string): Statement {
    switch (tag) {
      case 'if':
        return this.parseIf();
      case 'for':
        return this.parseFor();
      case 'set':
        return this.parseSet();
      case 'with':
        return this.parseWith();
      case 'call':
        return this.parseCallBlock();
      case 'break':
      case 'continue':
        if (!this.isInLoop) throw this.stream.createError(`${tag} is outside a loop`);
        return { kind: tag };
      case 'filter': {
        const filters = [this.expressions.parseFilterCall(), ...this.parseFilters()];
        return { kind: 'capture', body: this.parseBlock('endfilter'), filters };
      }
      case 'macro': {
        const target = { kind: 'variable', name: this.stream.expectName() } as const;
        return { kind: 'macro', body: this.parseBlock('endmacro', this.parseSignature(), false), target };
      }
      // transformers' tag for the assistant's tokens. In a prompt it is only a scope.
      case 'generation':
        return { kind: 'with', values: [], body: this.parseBlock('endgeneration') };
      default:
        throw this.stream.createError(`the tag ${tag} is unexpected or not supported`);
    }
  }

  /** From the end of an opening tag up to the name of one of `endTags`. */
  private parseBody(endTags: readonly string[], isInLoop = this.isInLoop): Statement[] {
    this.stream.accept(':');
    this.stream.expect('%}');
    const wasInLoop = this.isInLoop;
    this.isInLoop = isInLoop;
    const statements = this.parseStatements(endTags);
    this.isInLoop = wasInLoop;
    return statements;
  }

  private parseBlock(endTag: string, signature?: Signature, isInLoop = this.isInLoop): Block {
    const statements = this.parseBody([endTag], isInLoop);
    this.stream.next();
    return createBlock(statements, signature);
  }

  private parseIf(): Statement {
    const test = this.expressions.parseTuple();
    const ifTrue = this.parseBody(['elif', 'else', 'endif']);
    const tag = this.stream.next().value;
    if (tag !== 'else') return { kind: 'if', test, ifTrue, ifFalse: tag === 'elif' ? [this.parseIf()] : [] };
    const ifFalse = this.parseBody(['endif']);
    this.stream.next();
    return { kind: 'if', test, ifTrue, ifFalse };
  }

  private parseFor(): Statement {
    const { stream, expressions } = this;
    const target = this.parseTarget();
    stream.expect('in');
    const iterable = expressions.parseTuple(() => expressions.parseOr());
    const test = stream.accept('if') ? expressions.parseExpression() : undefined;
    const isRecursive = stream.accept('recursive') !== undefined;
    const body = createBlock(this.parseBody(['else', 'endfor'], true), { parameters: [target], defaults: [] });
    const hasElse = stream.next().value === 'else';
    const elseBody = hasElse ? this.parseBlock('endfor', undefined, this.isInLoop && !isRecursive) : undefined;
    return { kind: 'for', iterable, target, test, isRecursive, body, elseBody };
  }

  private parseSet(): Statement {
    const target = this.parseTarget();
    if (this.stream.accept('=')) return { kind: 'set', value: this.expressions.parseTuple(), target };
    const filters = this.parseFilters();
    return { kind: 'capture', body: this.parseBlock('endset'), filters, target };
  }

  private parseWith(): Statement {
    const parameters: Target[] = [];
    const values: Expression[] = [];
    while (this.stream.peekWord() !== '%}') {
      if (values.length > 0) this.stream.expect(',');
      parameters.push(this.parseTarget());
      this.stream.expect('=');
      values.push(this.expressions.parseExpression());
    }
    return { kind: 'with', values, body: this.parseBlock('endwith', { parameters, defaults: [] }) };
  }

  private parseCallBlock(): Statement {
    const signature = this.stream.peekWord() === '(' ? this.parseSignature() : undefined;
    const call = this.expressions.parseExpression();
    if (call.kind !== 'call') throw this.stream.createMismatchError('a call');
    return { kind: 'callBlock', call, body: this.parseBlock('endcall', signature, false) };
  }

  private parseFilters(): FilterCall[] {
    const filters: FilterCall[] = [];
    while (this.stream.accept('|')) filters.push(this.expressions.parseFilterCall());
    return filters;
  }

  private parseSignature(): Signature {
    const { stream } = this;
    const defaults: (Expression | undefined)[] = [];
    stream.expect('(');
    const parameters = stream.parseList(')', (): Target => {
      const name = stream.expectName();
      if (defaults.at(-1) && stream.peekWord() !== '=') throw stream.createMismatchError(`a default for ${name}`);
      defaults.push(stream.accept('=') ? this.expressions.parseExpression() : undefined);
      return { kind: 'variable', name };
    });
    return { parameters, defaults };
  }

  private parseTarget(): Target {
    const { stream } = this;
    const targets = [this.parseSingleTarget()];
    if (stream.peekWord() !== ',') return targets[0]!;
    while (stream.accept(',') && stream.peekWord() !== ')') targets.push(this.parseSingleTarget());
    return { kind: 'unpack', targets };
  }

  private parseSingleTarget(): Target {
    const { stream } = this;
    if (stream.accept('(')) {
      const target = this.parseTarget();
      stream.expect(')');
      return target;
    }
    const name = stream.expectName();
    if (!stream.accept('.')) return { kind: 'variable', name };
    return { kind: 'namespaceAttribute', namespace: { kind: 'name', name }, name: stream.expectName() };
  }
}

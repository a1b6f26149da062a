import type { Block, ForStatement, Statement, Target } from './ast.ts';
import { createDict } from './comparison.ts';
import { runWithTimeout } from './deadline.ts';
import { evaluate, evaluateAll, evaluateArguments } from './evaluate.ts';
import { applyFilter } from './filters.ts';
import { GLOBALS } from './globals.ts';
import { LoopContext } from './loop-context.ts';
import { toPythonString } from './python-format.ts';
import { Scope } from './scope.ts';
import {
  type Arguments,
  Callable,
  callValue,
  checkLength,
  createTuple,
  createTypeError,
  isTruthy,
  iterate,
  Namespace,
  requireString,
  Undefined,
  unpack,
  type Value,
} from './values.ts';

/** A template with cheap steps reaches `MAX_STEP_COUNT` long before this, even on a loaded machine. */
const DEFAULT_TIMEOUT_MS = 30_000;

/** Propagates from a `break` or `continue` statement to its loop. */
type Jump = 'break' | 'continue' | undefined;

/** Renders as Python's Jinja2 does in the environment that transformers configures, or throws. */
export function renderTemplate(
  template: Block,
  variables: Iterable<readonly [string, Value]>,
  timeoutMs = DEFAULT_TIMEOUT_MS,
): string {
  const renderer = new Renderer();
  const scope = new Scope(new Map([...GLOBALS, ...variables])).createChild(template);
  runWithTimeout(timeoutMs, () => renderer.run(template.statements, scope));
  return renderer.output;
}

/** Runs statements and collects what they print. */
class Renderer {
  output = '';

  run(statements: readonly Statement[], scope: Scope): Jump {
    for (const statement of statements) {
      scope.countStep();
      const jump = this.runStatement(statement, scope);
      if (jump) return jump;
    }
    return undefined;
  }

  private write(text: string): undefined {
    this.output += text;
    checkLength(this.output.length);
  }

  private runStatement(statement: Statement, scope: Scope): Jump {
    switch (statement.kind) {
      case 'text':
        return this.write(statement.text);
      case 'print':
        return this.write(toPythonString(evaluate(statement.value, scope)));
      case 'if':
        return this.run(isTruthy(evaluate(statement.test, scope)) ? statement.ifTrue : statement.ifFalse, scope);
      case 'for':
        return this.runLoop(statement, evaluate(statement.iterable, scope), scope, 0);
      case 'break':
      case 'continue':
        return statement.kind;
      case 'set':
        return assign(statement.target, evaluate(statement.value, scope), scope);
      case 'capture':
        return this.runCapture(statement, scope);
      case 'with': {
        const { body } = statement;
        const inner = scope.createChild(body);
        for (const [index, value] of evaluateAll(statement.values, scope).entries()) {
          assign(body.parameters[index]!, value, inner);
        }
        return this.run(body.statements, inner);
      }
      case 'macro':
        return assign(statement.target, createMacro(statement.target.name, statement.body, scope), scope);
      case 'callBlock': {
        const callee = evaluate(statement.call.callee, scope);
        const { positional, keywords } = evaluateArguments(statement.call.args, scope);
        const caller = createMacro('caller', statement.body, scope);
        const result = callValue(callee, { positional, keywords: new Map(keywords).set('caller', caller) });
        return this.write(requireString(result, 'the result of a call block'));
      }
    }
  }

  private runCapture({ body, filters, target }: Statement & { kind: 'capture' }, scope: Scope): Jump {
    const [renderer, inner] = [new Renderer(), scope.createChild(body)];
    const jump = renderer.run(body.statements, inner);
    if (jump) return jump;
    let value: Value = renderer.output;
    for (const { name, args } of filters) value = applyFilter(name, value, evaluateArguments(args, inner));
    return target ? assign(target, value, scope) : this.write(requireString(value, 'the result of a filter block'));
  }

  private runLoop(statement: ForStatement, iterable: Value, scope: Scope, depth: number): Jump {
    const { target, body, elseBody } = statement;
    function recurse(items: Value): string {
      const renderer = new Renderer();
      renderer.runLoop(statement, items, scope, depth + 1);
      return renderer.output;
    }
    const items = statement.test ? selectItems(statement, iterable, scope) : iterate(iterable);
    const loop = new LoopContext(items, depth, statement.isRecursive ? recurse : undefined);
    // Jinja runs `else` unless an iteration reaches the end of the body.
    let hasCompletedIteration = false;
    for (let item = loop.advance(); item !== undefined; item = loop.advance()) {
      scope.countStep();
      const inner = scope.createChild(body);
      inner.set('loop', loop);
      assign(target, item, inner);
      const jump = this.run(body.statements, inner);
      if (jump === 'break') break;
      hasCompletedIteration ||= !jump;
    }
    return elseBody && !hasCompletedIteration ? this.run(elseBody.statements, scope.createChild(elseBody)) : undefined;
  }
}

/** The items that pass a loop's `if`. Jinja repacks an unpacked item as a tuple. */
function* selectItems({ target, test }: ForStatement, iterable: Value, scope: Scope): Generator<Value> {
  const inner = scope.createChild();
  for (const value of iterate(iterable)) {
    const item = target.kind === 'unpack' ? createTuple(unpack(value, target.targets.length)) : value;
    assign(target, item, inner);
    if (isTruthy(evaluate(test!, inner))) yield item;
  }
}

function assign(target: Target, value: Value, scope: Scope): undefined {
  if (target.kind === 'variable') scope.set(target.name, value);
  else if (target.kind === 'unpack') {
    const items = unpack(value, target.targets.length);
    for (const [index, inner] of target.targets.entries()) assign(inner, items[index]!, scope);
  } else {
    const namespace = evaluate(target.namespace, scope);
    if (!(namespace instanceof Namespace)) throw createTypeError(`setting the attribute ${target.name}`, namespace);
    namespace.setAttribute(target.name, value);
  }
}

function createMacro(name: string, body: Block, definingScope: Scope): Value {
  const parameters = body.parameters.flatMap((target) => (target.kind === 'variable' ? target.name : []));
  return new Callable((args) => {
    const [renderer, scope] = [new Renderer(), definingScope.createChild(body)];
    bindMacroArguments(name, parameters, body, args, scope);
    renderer.run(body.statements, scope);
    return renderer.output;
  }, 'Macro');
}

/** A macro accepts `caller` and extra arguments only if its body reads `caller`, `varargs` or `kwargs`. */
function bindMacroArguments(
  name: string,
  parameters: readonly string[],
  body: Block,
  args: Arguments,
  scope: Scope,
): void {
  const { positional } = args;
  const keywords = new Map(args.keywords);
  const readsImplicitly = (variable: string) => body.loadedNames.has(variable) && !parameters.includes(variable);
  const omittedIndices: number[] = [];
  for (const [index, parameter] of (readsImplicitly('caller') ? [...parameters, 'caller'] : parameters).entries()) {
    const isPositional = index < Math.min(positional.length, parameters.length);
    const value = isPositional ? positional[index] : keywords.get(parameter);
    if (!isPositional) keywords.delete(parameter);
    if (value === undefined) omittedIndices.push(index);
    scope.set(parameter, value === undefined ? new Undefined(parameter) : value);
  }
  if (readsImplicitly('kwargs')) scope.set('kwargs', createDict(keywords));
  else if (keywords.size > 0)
    throw new TypeError(`the macro ${name} got an unexpected keyword argument ${[...keywords.keys()][0]}`);
  if (readsImplicitly('varargs')) scope.set('varargs', createTuple(positional.slice(parameters.length)));
  else if (positional.length > parameters.length) {
    throw new TypeError(`the macro ${name} takes at most ${parameters.length} arguments, got ${positional.length}`);
  }
  for (const index of omittedIndices) {
    const fallback = body.defaults[index];
    if (fallback) scope.set(parameters[index]!, evaluate(fallback, scope));
  }
}

import { checkDeadline } from './deadline.ts';
import type { Arguments, Value } from './values.ts';

/** A filter, test or method. `name` is for error messages. */
export type Builtin<Subject = Value> = (subject: Subject, args: Arguments, name: string) => Value;

/**
 * Binds arguments as Python does. `signature` lists the parameters, with `?` after an optional one, which is passed as
 * JavaScript's `undefined` if omitted. A final `/` makes all of them positional-only.
 */
export function defineBuiltin<Subject = Value>(
  signature: string,
  implementation: (subject: Subject, ...values: Value[]) => Value,
): Builtin<Subject> {
  const parameters: string[] = signature.match(/\w+/g) ?? [];
  const requiredCount = parameters.length - signature.split('?').length + 1;
  const acceptsKeywords = !signature.endsWith('/');
  return (subject, { positional, keywords }, name) => {
    checkDeadline();
    if (positional.length > parameters.length) {
      throw new TypeError(`${name} takes at most ${parameters.length} arguments, got ${positional.length}`);
    }
    const values = [...positional];
    for (const [keyword, value] of keywords) {
      const index = acceptsKeywords ? parameters.indexOf(keyword) : -1;
      if (index < positional.length) throw new TypeError(`${name} got an unexpected keyword argument ${keyword}`);
      values[index] = value;
    }
    for (let index = 0; index < requiredCount; index++) {
      if (values[index] === undefined) throw new TypeError(`${name} requires the argument ${parameters[index]}`);
    }
    return implementation(subject, ...values);
  };
}

export function getBuiltin<Subject>(builtins: Record<string, Builtin<Subject>>, kind: string, name: string) {
  if (!Object.hasOwn(builtins, name)) throw new Error(`the ${kind} ${name} is not supported`);
  return builtins[name]!;
}

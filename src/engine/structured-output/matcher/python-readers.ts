import { type LiteralSpellings, PYTHON_LITERALS } from '../../../common/output-syntax.ts';
import { convertPythonLiteral } from '../../../common/parsing/python-literal.ts';
import type { StringPlan } from '../plan/string-plan.ts';
import { CharFrame, type Continuation, type Frame } from './frame.ts';
import { JsonReader } from './json-reader.ts';
import { createRawKeyRule, RawStringFrame } from './raw-string-frame.ts';
import { TEMPLATE_STYLE } from './whitespace-frame.ts';

/** Reads JSON with a template's spelling of `true`, `false` and `null`, which is a subset of Python's literals. */
export class PythonLiteralReader extends JsonReader {
  private readonly literals: LiteralSpellings;

  constructor(literals: LiteralSpellings) {
    super(TEMPLATE_STYLE);
    this.literals = literals;
  }

  override formatLiteral(_value: unknown, json: string): string {
    return this.literals[json] ?? json;
  }

  override parseValue(text: string): unknown {
    return JSON.parse(convertPythonLiteral(text));
  }
}

/** Reads values as Python prints them. A string in single quotes has no escapes, so any other has double quotes. */
export class PythonReprReader extends PythonLiteralReader {
  private readonly stringRule = createRawKeyRule("'", "'\\");

  constructor() {
    super(PYTHON_LITERALS);
  }

  override formatKey(name: string): string {
    return `${this.formatLiteral(name, JSON.stringify(name))}:`;
  }

  override formatLiteral(value: unknown, json: string): string {
    return typeof value === 'string' && !/['\\]/.test(json) ? `'${value}'` : super.formatLiteral(value, json);
  }

  override createStringFrame(plan: StringPlan, excluded: readonly unknown[], next: Continuation): Frame {
    const doubleQuoted = super.createStringFrame(plan, excluded, next);
    // A pattern may require a character that needs an escape.
    if (plan.hasPattern) return doubleQuoted;
    const body = RawStringFrame.start(plan, excluded, this.stringRule, next);
    const singleQuoted = new CharFrame("'", (step) => step.frames.push(body));
    return {
      advance(byte, step) {
        doubleQuoted.advance(byte, step);
        singleQuoted.advance(byte, step);
      },
    };
  }
}

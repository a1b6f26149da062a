import { LITERAL_SPELLINGS } from '../../common/output-syntax.ts';
import { escapeJsonString, type ValueConverter } from '../../common/parsing/delimited-json.ts';
import { convertPythonLiteral } from '../../common/parsing/python-literal.ts';
import { getTypeName, type TypeSet } from './parameter-types.ts';

const NUMBER_PREFIX = /^-?(?:\d[\d.eE+-]*\s*)?$/;

/**
 * Converts the unquoted text of one argument to JSON. It is a string unless it is JSON or a Python literal of another
 * type that the schema allows, or the schema allows no string. Text is streamed once it can only be a string, so the JSON
 * is always valid.
 */
export class UnquotedValueConverter implements ValueConverter {
  private readonly types: TypeSet;
  private readonly emit: (json: string) => void;
  /** Undefined once the value is known to be a string. */
  private bufferedText: string | undefined = '';
  private isContainer = false;

  constructor(types: TypeSet, emit: (json: string) => void) {
    this.types = types;
    this.emit = emit;
  }

  push(text: string): void {
    if (this.bufferedText === undefined) {
      this.emit(escapeJsonString(text));
      return;
    }
    this.bufferedText += text;
    if (this.isContainer) return;
    const prefix = this.bufferedText.trimStart();
    this.isContainer =
      (prefix.startsWith('{') && this.allowsType('object')) || (prefix.startsWith('[') && this.allowsType('array'));
    if (!this.isContainer && !this.isScalarPrefix(prefix)) this.startString();
  }

  end(): void {
    const text = this.bufferedText?.trim() ?? '';
    const jsonType = parseTypeName(text);
    const json = jsonType ? text : convertPythonLiteral(text);
    const type = jsonType ?? parseTypeName(json);
    const isString = type === undefined || type === 'string' || !this.allowsType(type);
    if (isString && this.bufferedText !== undefined) this.startString();
    this.emit(isString ? '"' : json);
  }

  private allowsType(type: string): boolean {
    return this.types.has(type) || !this.types.has('string');
  }

  private isScalarPrefix(prefix: string): boolean {
    if (prefix === '' || (this.allowsType('integer') && NUMBER_PREFIX.test(prefix))) return true;
    return LITERAL_SPELLINGS.entries().some(
      ([spelling, json]) => spelling.startsWith(prefix.trimEnd()) && this.allowsType(parseTypeName(json)!),
    );
  }

  private startString(): void {
    this.emit(`"${escapeJsonString(this.bufferedText!)}`);
    this.bufferedText = undefined;
  }
}

function parseTypeName(json: string): string | undefined {
  try {
    return getTypeName(JSON.parse(json));
  } catch {
    return undefined;
  }
}

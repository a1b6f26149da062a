/** HTML or SVG that is safe to insert without escaping. */
export class Markup {
  readonly source: string;

  constructor(source: string) {
    this.source = source;
  }
}

type MarkupValue = string | number | Markup | readonly MarkupValue[];

function serializeValue(value: MarkupValue): string {
  if (value instanceof Markup) return value.source;
  if (typeof value === 'number') return String(Math.round(value * 10) / 10);
  if (typeof value !== 'string') return value.map(serializeValue).join('');
  // XML cannot represent control characters, even escaped.
  return value.replace(/\p{Cc}/gu, ' ').replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** A template tag that escapes interpolated strings. `Markup` values are inserted unescaped. */
export function markup(parts: TemplateStringsArray, ...values: MarkupValue[]): Markup {
  return new Markup(String.raw({ raw: parts }, ...values.map(serializeValue)));
}

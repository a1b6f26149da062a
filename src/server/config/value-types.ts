import { existsSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { isJsonObject, type JsonObject } from '../../common/json/json-file.ts';
import { DAY_MS, HOUR_MS, MINUTE_MS } from '../../common/time-units.ts';
import { GENERATION_CONFIG_FILE } from '../../model/generation-defaults.ts';

export interface ValueType<T> {
  /** Completes the message "--flag must be ...". */
  readonly expected: string;
  /** The value is never printed. */
  readonly isSecret?: boolean;
  /** Texts that select the default. */
  readonly defaultTexts?: readonly string[];
  /** Returns undefined if `text` is invalid. */
  parse(text: string): T | undefined;
}

export const splitCommaList = (text: string) => text.split(',').map((item) => item.trim());

const SIZE_PREFIXES = 'kmgt';

export const nonEmptyString: ValueType<string> = { expected: 'a name', parse: (value) => value.trim() || undefined };

export const hostNames: ValueType<string[]> = {
  expected: 'host names without ports, separated by commas',
  parse(value) {
    const names = splitCommaList(value);
    return names.every((name) => /^([\w.-]+|\[[\da-f:]+\])$/i.test(name)) ? names : undefined;
  },
};

/** Returns undefined if `text` is not JSON. */
export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}

export const jsonObject: ValueType<JsonObject> = {
  expected: 'a JSON object',
  parse: (text) => [parseJson(text)].find(isJsonObject),
};

/** Returns the origins as a browser writes them in the Origin header. */
export const origins: ValueType<string[]> = {
  expected: '* or origins without paths, such as https://chat.example, separated by commas or in a JSON list',
  parse(text) {
    const items = text.trimStart().startsWith('[') ? parseJson(text) : splitCommaList(text);
    if (!Array.isArray(items)) return undefined;
    const parsed = items.map((item) => (item === '*' ? item : parseOrigin(String(item))));
    return parsed.includes(undefined) ? undefined : parsed;
  },
};

function parseOrigin(text: string): string | undefined {
  const url = /^[a-z][\w+.-]*:\/\/[^\s/?#@*]+\/?$/i.test(text) ? URL.parse(text) : null;
  // `url.origin` is "null" for the scheme of an extension or a desktop app.
  return url ? `${url.protocol}//${url.host}` : undefined;
}

/** A revision is also a path in the cache, so no part of it may be empty or start with a dot, as in git. */
export const gitRevision: ValueType<string> = {
  expected: 'a branch, a tag or a commit',
  parse: (text) => (text.split('/').every((part) => /^(?!\.)[^\p{Cc} ~^:?*[\\]+$/u.test(part)) ? text : undefined),
};

export const generationConfigSource: ValueType<string> = {
  expected: `auto, vllm or a directory that contains ${GENERATION_CONFIG_FILE}`,
  parse: (text) =>
    ['auto', 'vllm'].includes(text) || existsSync(join(text, GENERATION_CONFIG_FILE)) ? text : undefined,
};

export const zeroMqAddress: ValueType<string> = {
  expected: 'an address such as tcp://127.0.0.1:5557 or ipc:///run/reprise/events',
  parse(value) {
    const [address, port = 1] = /^(?:tcp:\/\/(?:\*|[\w.-]+|\[[\da-f:]+\]):(\d+)|ipc:\/\/.+)$/i.exec(value) ?? [];
    return Number(port) >= 1 && Number(port) <= 65_535 ? address : undefined;
  },
};

export const existingFile: ValueType<string> = {
  expected: 'the path of a file',
  parse: (path) => (statSync(path, { throwIfNoEntry: false })?.isFile() ? path : undefined),
};

export const directoryPath: ValueType<string> = { ...nonEmptyString, expected: 'the path of a directory' };

export const redisUrl: ValueType<string> = {
  expected: 'a URL such as redis://user:password@host:6379/0 or rediss://host, with any password percent-encoded',
  isSecret: true,
  parse(value) {
    try {
      const { protocol, hostname, pathname, username, password, search, hash } = new URL(value);
      decodeURIComponent(`${username}:${password}`);
      return /^rediss?:$/.test(protocol) && hostname && /^\/?\d*$/.test(pathname + search + hash) ? value : undefined;
    } catch {
      return undefined;
    }
  },
};

export const isoDate: ValueType<string> = {
  expected: 'a date as YYYY-MM-DD',
  parse: (value) => (new Date(value).toJSON()?.slice(0, 10) === value ? value : undefined),
};

export const booleanSwitch: ValueType<boolean> = {
  expected: '1, true, yes or on, or 0, false, no or off',
  parse: (value) => (/^(1|true|yes|on)$/i.test(value) ? true : /^(0|false|no|off)$/i.test(value) ? false : undefined),
};

export const fraction: ValueType<number> = {
  expected: 'a number above 0 and at most 1',
  parse: (value) => (/^\d*\.?\d+$/.test(value) && Number(value) > 0 && Number(value) <= 1 ? Number(value) : undefined),
};

/** A unit is required: a bare 4 is far likelier to mean gigabytes than bytes. */
export const byteSize: ValueType<number> = {
  expected: 'a size such as 512MiB or 4GiB',
  parse(value) {
    const [, amount, prefix, suffix] = /^(\d+(?:\.\d+)?) ?([kmgt])(b|ib|i|)$/.exec(value.toLowerCase()) ?? [];
    if (!prefix) return undefined;
    const unitBytes = (suffix === 'b' ? 1000 : 1024) ** (SIZE_PREFIXES.indexOf(prefix) + 1);
    return Math.floor(Number(amount) * unitBytes) || undefined;
  },
};

/** 0 for `off`. */
export const byteSizeOrOff: ValueType<number> = {
  expected: `${byteSize.expected}, off or auto`,
  defaultTexts: ['auto'],
  parse: (value) => (/^(off|0)$/i.test(value) ? 0 : byteSize.parse(value)),
};

const UNITS_MS = { s: 1000, m: MINUTE_MS, h: HOUR_MS, d: DAY_MS };

/** In milliseconds. */
export const duration: ValueType<number> = {
  expected: 'a duration such as 90s, 10m, 12h or 7d',
  parse(value) {
    const [, amount, unit] = /^(\d{1,8}(?:\.\d+)?) ?([smhd])$/.exec(value) ?? [];
    return Math.floor(Number(amount) * UNITS_MS[unit as keyof typeof UNITS_MS]) || undefined;
  },
};

export function integerInRange(min: number, max = 2 ** 31 - 1): ValueType<number> {
  return {
    expected: `an integer from ${min} to ${max}`,
    parse: (value) => (/^\d+$/.test(value) && Number(value) >= min && Number(value) <= max ? Number(value) : undefined),
  };
}

/** An integer in vLLM's syntax: a lowercase suffix is decimal, and an uppercase one binary. 1k is 1000 and 1K is 1024. */
export function parseScaledInteger(text: string): number | undefined {
  const [, amount, suffix] = /^(\d+(?:\.\d+(?=[kmgt]))?)([kmgtKMGT]?)$/.exec(text) ?? [];
  if (!suffix) return amount === undefined ? undefined : Number(amount);
  const exponent = SIZE_PREFIXES.indexOf(suffix.toLowerCase()) + 1;
  return SIZE_PREFIXES.includes(suffix)
    ? Math.floor(Number(`${amount}e${3 * exponent}`))
    : Number(amount) * 1024 ** exponent;
}

export function tokenCount(min: number, defaultTexts?: readonly string[]): ValueType<number> {
  const integer = integerInRange(min);
  return {
    expected: `${integer.expected}, such as 8192, 8K (8192) or 8k (8000)${defaultTexts ? `, or ${defaultTexts[0]}` : ''}`,
    defaultTexts,
    parse: (text) => integer.parse(String(parseScaledInteger(text))),
  };
}

/** `synonyms` maps other spellings to `choices`. */
export function oneOf<T extends string>(
  choices: readonly T[],
  synonyms: Record<string, NoInfer<T>> = {},
): ValueType<T> {
  return {
    expected: `one of ${choices.join(', ')}`,
    parse: (value) => choices.find((name) => name === value || name === synonyms[value]),
  };
}

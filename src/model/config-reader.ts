import { SetupError } from '../common/errors.ts';
import { isJsonObject, type JsonObject } from '../common/json/json-file.ts';

const MAX_ECHOED_LENGTH = 200;

function formatValue(value: unknown): string {
  const json = JSON.stringify(value);
  return json.length > MAX_ECHOED_LENGTH ? `${json.slice(0, MAX_ECHOED_LENGTH)}…` : json;
}

/** Validated access to a checkpoint's JSON config. As in transformers, null means unset and overrides a default. */
export class ConfigReader {
  private readonly values: JsonObject;
  /** The prefix of every error message. */
  private readonly source: string;

  constructor(values: JsonObject, source: string) {
    this.values = values;
    this.source = source;
  }

  withDefaults(defaults: JsonObject): ConfigReader {
    return new ConfigReader({ ...defaults, ...this.values }, this.source);
  }

  withOverrides(overrides: JsonObject): ConfigReader {
    return new ConfigReader({ ...this.values, ...overrides }, this.source);
  }

  /** `withOverrides` for another section, which errors then name unless it is empty. */
  withSection(section: ConfigReader): ConfigReader {
    return section.listKeys().length > 0 ? section.withDefaults(this.values) : this;
  }

  has(key: string): boolean {
    return this.values[key] != null;
  }

  listKeys(): string[] {
    return Object.keys(this.values);
  }

  /** The value of `key`, or `fallback` if it is unset. `expected` describes `isValid` in the error message. */
  get<T>(key: string, expected: string, isValid: (value: unknown) => boolean, fallback?: T): T {
    const value = this.values[key] ?? fallback;
    if (value === undefined) throw this.createError(`${key} is missing`);
    if (!isValid(value)) throw this.createError(`${key} must be ${expected}, got ${formatValue(value)}`);
    return value as T;
  }

  getPositiveInteger(key: string, fallback?: number): number {
    return this.get(key, 'a positive integer', (value) => Number.isSafeInteger(value) && Number(value) > 0, fallback);
  }

  getIntegerInRange(key: string, min: number, max: number): number {
    const isValid = (value: unknown) => Number.isInteger(value) && Number(value) >= min && Number(value) <= max;
    return this.get(key, `an integer from ${min} to ${max}`, isValid);
  }

  getPositiveNumber(key: string, fallback?: number): number {
    return this.get(key, 'a positive number', (value) => Number.isFinite(value) && Number(value) > 0, fallback);
  }

  getNonNegativeInteger(key: string, fallback?: number): number {
    return this.get(
      key,
      'an integer of at least 0',
      (value) => Number.isSafeInteger(value) && Number(value) >= 0,
      fallback,
    );
  }

  getNonNegativeNumber(key: string, fallback?: number): number {
    return this.get(key, 'a number of at least 0', (value) => Number.isFinite(value) && Number(value) >= 0, fallback);
  }

  getBoolean(key: string, fallback = false): boolean {
    return this.get(key, 'true or false', (value) => typeof value === 'boolean', fallback);
  }

  getString(key: string, fallback?: string): string {
    return this.get(key, 'a string', (value) => typeof value === 'string', fallback);
  }

  getStringList(key: string, fallback?: string[]): string[] {
    const isValid = (value: unknown) => Array.isArray(value) && value.every((item) => typeof item === 'string');
    return this.get(key, 'a list of strings', isValid, fallback);
  }

  /** A nested object, which is empty if `key` is unset. */
  getSection(key: string): ConfigReader {
    return new ConfigReader(this.get<JsonObject>(key, 'an object', isJsonObject, {}), `${this.source}: ${key}`);
  }

  createError(message: string): SetupError {
    return new SetupError(`${this.source}: ${message}.`);
  }

  createUnsupportedError(settingName: string, value: string, supported: Iterable<string>): SetupError {
    return this.createError(
      `${settingName} ${formatValue(value)} is not supported. Supported: ${[...supported].join(', ')}`,
    );
  }
}

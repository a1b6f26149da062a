import { inspect } from 'node:util';
import { SetupError } from '../../common/errors.ts';
import { isJsonObject, readJsonFile } from '../../common/json/json-file.ts';
import { HOUR_MS } from '../../common/time-units.ts';
import type { Usage } from '../../generation/generation.ts';
import type { Cost } from './explanation.ts';

/** In US dollars per million tokens. The field names are the keys of the `--prices` file. */
export interface Prices {
  readonly input: number;
  readonly read: number;
  /** Cache writes with a TTL under an hour, and with a longer TTL. */
  readonly write: number;
  readonly longWrite: number;
  readonly output: number;
  /** Per hour in a named cache. */
  readonly storage: number;
}

export type Vendor = 'openai' | 'anthropic' | 'gemini';
export type PriceTable = Readonly<Record<Vendor, Prices>>;

/** GPT-4o, Claude Sonnet 4.5 and Gemini 2.5 Pro. */
export const DEFAULT_PRICES: PriceTable = {
  openai: { input: 2.5, read: 1.25, write: 2.5, longWrite: 2.5, output: 10, storage: 0 },
  anthropic: { input: 3, read: 0.3, write: 3.75, longWrite: 6, output: 15, storage: 0 },
  gemini: { input: 1.25, read: 0.125, write: 1.25, longWrite: 1.25, output: 10, storage: 4.5 },
};

const MILLION = 1e6;

/** Returns `DEFAULT_PRICES`, overridden by the JSON file at `path`. */
export function readPrices(path: string | undefined): PriceTable {
  const table: Record<string, Record<string, number>> = JSON.parse(JSON.stringify(DEFAULT_PRICES));
  const validateKey = (name: string, known: object) => {
    if (Object.hasOwn(known, name)) return;
    throw new SetupError(`${path}: ${JSON.stringify(name)} is not one of: ${Object.keys(known).join(', ')}.`);
  };
  for (const [vendor, prices] of Object.entries(path === undefined ? {} : readJsonFile(path))) {
    validateKey(vendor, table);
    if (!isJsonObject(prices)) throw new SetupError(`${path}: ${vendor} must be an object of prices.`);
    for (const [name, price] of Object.entries(prices)) {
      validateKey(name, table[vendor]!);
      if (typeof price !== 'number' || !(price >= 0 && price < Infinity)) {
        throw new SetupError(
          `${path}: ${vendor}.${name} must be a non-negative number of dollars per million tokens, got ${inspect(price).slice(0, 40)}.`,
        );
      }
      table[vendor]![name] = price;
    }
  }
  return table as unknown as PriceTable;
}

/** A vendor rule set's name starts with the vendor's name. */
export function getVendor(rulesName = ''): Vendor {
  return (Object.keys(DEFAULT_PRICES) as Vendor[]).find((vendor) => rulesName.startsWith(vendor)) ?? 'openai';
}

export function computeCost(usage: Omit<Usage, 'reasoningTokens'>, prices: Prices): Cost {
  const withoutCache = usage.promptTokens * prices.input + usage.outputTokens * prices.output;
  const writeSurcharge = Object.entries(usage.cacheWriteTokensByTtlMs).reduce((sum, [ttlMs, tokenCount]) => {
    return sum + tokenCount * ((Number(ttlMs) < HOUR_MS ? prices.write : prices.longWrite) - prices.input);
  }, 0);
  return {
    withCache: (withoutCache + writeSurcharge) / MILLION - computeReadSavings(usage.cachedTokens, prices),
    withoutCache: withoutCache / MILLION,
  };
}

export function computeReadSavings(tokenCount: number, prices: Prices): number {
  return (tokenCount * (prices.input - prices.read)) / MILLION;
}

export function computeOutputCost(tokenCount: number, prices: Prices): number {
  return (tokenCount * prices.output) / MILLION;
}

export function computeStorageCost(tokenHours: number, prices: Prices): number {
  return (tokenHours * prices.storage) / MILLION;
}

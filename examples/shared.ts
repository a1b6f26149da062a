// Shared by the examples: the server's URL and API key, and a long document to cache.

export const SERVER_URL = process.env.REPRISE_URL ?? 'http://127.0.0.1:8000';
/** A server with no configured keys accepts any value. */
export const API_KEY = process.env.REPRISE_API_KEY ?? 'unused';

const GOODS = ['rope', 'lamp oil', 'sailcloth', 'biscuit', 'tar', 'charts', 'nails'];

/** The text starts with `warehouse`, so that the examples do not share a cached prefix. */
export function createStockList(warehouse: string): string {
  const shelves = Array.from(
    { length: 80 },
    (_, index) => `Shelf ${index + 1} holds ${(index * 37) % 90} crates of ${GOODS[index % GOODS.length]}.`,
  );
  return [`${warehouse} warehouse. Answer from this stock list, in one sentence.`, ...shelves].join('\n');
}

export const QUESTIONS = [
  'What is on shelf 3?',
  'How many crates are on shelf 41?',
  'Name a shelf that holds tar.',
] as const;

// The semantic cache's hit rate on paraphrases, and its false hit rate on near misses:
// node bench/semantic-false-hits.ts [--list] [--development]
import { readFileSync } from 'node:fs';
import { dotProduct, type Embedder } from '../src/generation/embedding/embedder.ts';
import { loadEmbedder } from '../src/generation/embedding/load-embedder.ts';
import { computeSemanticKey, computeSimilarity } from '../src/generation/response-cache/semantic-key.ts';
import { RESPONSE_CACHE_DEFAULTS } from '../src/generation/response-cache/settings.ts';
import { printMarkdownRow } from './support/tables.ts';

interface QuestionPair {
  readonly question: string;
  readonly variant: string;
  /** `paraphrase`, or the category of a near miss. */
  readonly category: string;
  readonly cosineSimilarity: number;
  isHit(threshold: number): boolean;
}

const DEFAULT_THRESHOLD = RESPONSE_CACHE_DEFAULTS.threshold;
const THRESHOLDS = [0.85, 0.9, DEFAULT_THRESHOLD, 0.95, 0.98];
const QUESTIONS_FILE = `support/${process.argv.includes('--development') ? 'development' : 'held-out'}-questions.txt`;

async function embedPairs(embedder: Embedder): Promise<QuestionPair[]> {
  const pairs: QuestionPair[] = [];
  let category = '';
  for (const line of readFileSync(new URL(QUESTIONS_FILE, import.meta.url), 'utf8').split('\n')) {
    if (line.startsWith('[')) category = line.trim().slice(1, -1);
    if (!/^\w/.test(line)) continue;
    const [question = '', ...variants] = line.trim().split(' | ');
    const questionKey = (await computeSemanticKey(question, embedder))!;
    for (const [index, variant] of variants.entries()) {
      const variantKey = (await computeSemanticKey(variant, embedder))!;
      pairs.push({
        question,
        variant,
        category: index === 0 ? 'paraphrase' : category,
        cosineSimilarity: dotProduct(questionKey.vector, variantKey.vector),
        isHit: (threshold) => computeSimilarity(questionKey, variantKey, threshold) !== undefined,
      });
    }
  }
  return pairs;
}

const embedder = await loadEmbedder();
const pairs = await embedPairs(embedder);
await embedder.close();

const nearMisses = pairs.filter(({ category }) => category !== 'paraphrase');
const groups = new Map([
  ['paraphrase', pairs.filter(({ category }) => category === 'paraphrase')],
  ['all near misses', nearMisses],
  ...Map.groupBy(nearMisses, ({ category }) => category),
]);

function printHitRates(label: string | number, isHit: (pair: QuestionPair) => boolean): void {
  const cells = groups.values().map((group) => {
    const hitCount = group.filter(isHit).length;
    return `${Math.round((100 * hitCount) / group.length)}% (${hitCount}/${group.length})`;
  });
  printMarkdownRow([label, ...cells]);
}

printMarkdownRow(['threshold', ...groups.keys()]);
console.log(`|${'---|'.repeat(groups.size + 1)}`);
for (const threshold of THRESHOLDS) printHitRates(threshold, (pair) => pair.isHit(threshold));
printHitRates(`${DEFAULT_THRESHOLD}, cosine alone`, (pair) => pair.cosineSimilarity >= DEFAULT_THRESHOLD);
if (process.argv.includes('--list')) {
  for (const { cosineSimilarity, question, variant } of nearMisses.filter((pair) => pair.isHit(DEFAULT_THRESHOLD))) {
    console.log(`${cosineSimilarity.toFixed(3)}  ${question}  ->  ${variant}`);
  }
}

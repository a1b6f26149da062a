import { dotProduct, type Embedder } from '../embedding/embedder.ts';

/** The embedding model's training length. In a longer text, one changed sentence barely changes the vector. */
const MAX_QUESTION_TOKENS = 128;

const NUMBERS_AND_SIGNS = /-?\p{N}+(?:[.,:]\p{N}+)*|[\p{Sm}\p{Sc}%*/^#]|(?<=\s)-(?=\s)/gu;
const NUMBER_WORDS = new Set(
  `zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
  eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred thousand million billion dozen
  half quarter twice first second third fourth fifth sixth seventh eighth ninth tenth last`.split(/\s+/),
);
const NEGATIONS =
  /\b(?:not?|non|never|none|nor|neither|without|cannot|except|(?:do|does|did|is|are|was|has|have|ca|wo|[a-z]+ould)nt)\b|n['’]t\b/gi;
const NEGATING_PREFIX = /^(?:un|in|im|il|ir|dis|de|non)(?=.{3})/;
/** Capitalized words that do not start a sentence. */
const PROPER_NOUNS = /(?<=[\p{L}\p{N},;] +)(?!I\b)\p{Lu}[\p{L}\p{N}]*/gu;

export interface SemanticKey {
  readonly vector: Float32Array;
  /** Terms that change the correct response but barely affect `vector`. Two questions match only if these are equal. */
  readonly exactMatchTerms: string;
  /** Lower-cased, with a trailing `s` removed. */
  readonly words: readonly string[];
}

/** Resolves to undefined if `question` is too long or has out-of-vocabulary words. */
export async function computeSemanticKey(question: string, embedder: Embedder): Promise<SemanticKey | undefined> {
  const embedding = await embedder.embed(question, MAX_QUESTION_TOKENS);
  if (!embedding || embedding.hasUnknownTokens) return undefined;
  const words = (question.toLowerCase().match(/\p{L}+/gu) ?? []).map((word) => word.replace(/(?<=..)s$/, ''));
  const exactMatchTerms = [
    question.match(NUMBERS_AND_SIGNS),
    words.filter((word) => NUMBER_WORDS.has(word)),
    question.match(NEGATIONS)?.length,
    question.match(PROPER_NOUNS),
  ];
  return { vector: embedding.vector, exactMatchTerms: JSON.stringify(exactMatchTerms), words };
}

/** Returns the cosine similarity, or undefined if it is below `threshold` or a lexical rule rejects the match. */
export function computeSimilarity(first: SemanticKey, second: SemanticKey, threshold: number): number | undefined {
  if (first.exactMatchTerms !== second.exactMatchTerms) return undefined;
  const similarity = dotProduct(first.vector, second.vector);
  // The epsilon lets a question match itself at a `threshold` of 1, despite rounding.
  if (similarity + 1e-6 < threshold) return undefined;
  const [firstWords, secondWords] = [first.words, second.words];
  return hasNegatedWord(firstWords, secondWords) ||
    hasNegatedWord(secondWords, firstWords) ||
    hasSwappedWords(firstWords, secondWords)
    ? undefined
    : similarity;
}

/** Whether one of `firstWords` is one of `secondWords` with a negating prefix, such as `illegal` and `legal`. */
function hasNegatedWord(firstWords: readonly string[], secondWords: readonly string[]): boolean {
  return firstWords.some(
    (word) => !secondWords.includes(word) && secondWords.includes(word.replace(NEGATING_PREFIX, '')),
  );
}

/** Whether two words are swapped around a third, as in `savings to checking`. Moving a phrase is not a swap. */
function hasSwappedWords(firstWords: readonly string[], secondWords: readonly string[]): boolean {
  const occursOnce = (word: string, words: readonly string[]) => words.filter((other) => other === word).length === 1;
  const positions = firstWords
    .filter((word) => occursOnce(word, firstWords) && occursOnce(word, secondWords))
    .map((word) => secondWords.indexOf(word));
  return positions.some(
    (position, index) =>
      positions.slice(0, index).some((before) => before > position) &&
      positions.slice(index).some((after) => after < position),
  );
}

import { createHash } from 'node:crypto';

/** Words that encode to one token, with a leading space, in common vocabularies. */
const WORDS = `the of and to in is that for it as was with be by on not he this are or his from at which but have an had
they you were their one all we can her has there been if more when will would who so no time people year way day man
thing world life hand part child eye place work week case point number group problem fact water room area money story
month book word side kind head house friend power hour game line end law car city name team idea body face level door
health art war history result change reason light food music paper table field road river tree fire stone ship bird
school state night home`.split(/\s+/);

/** Pseudorandom numbers in [0, 1), seeded by `key`. The result for a smaller `count` is a prefix of a larger one's. */
export function createSeededFractions(key: string, count: number): number[] {
  const bytes = createHash('shake128', { outputLength: count * 4 })
    .update(key)
    .digest();
  return Array.from({ length: count }, (_, index) => bytes.readUInt32LE(index * 4) / 2 ** 32);
}

/** Token ids that skip the first 1/32 of the vocabulary, where control tokens and raw bytes usually are. */
export function createSeededTokens(key: string, count: number, vocabSize = 32_000): number[] {
  const minTokenId = vocabSize >> 5;
  return createSeededFractions(key, count).map(
    (fraction) => minTokenId + Math.floor(fraction * (vocabSize - minTokenId)),
  );
}

export function createSeededText(key: string, wordCount: number): string {
  return createSeededFractions(key, wordCount)
    .map((fraction) => ` ${WORDS[Math.floor(fraction * WORDS.length)]}`)
    .join('');
}

/** The arrival times of a Poisson process, the first at 0. */
export function createPoissonArrivalsMs(key: string, count: number, ratePerSecond: number): number[] {
  let clockMs = 0;
  return createSeededFractions(key, count).map((fraction) => {
    const arrivalMs = clockMs;
    clockMs -= (Math.log(1 - fraction) * 1000) / ratePerSecond;
    return arrivalMs;
  });
}

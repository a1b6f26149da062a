/**
 * A stub for compile-grammar.ts on a grammar worker, with fault injection. The source `{text}` allows exactly that
 * ASCII text. `{fault}` makes its compilation loop forever, throw, or allocate without bound. Computing the mask after
 * `!` blocks while the source's `maskLock` is 1, by default forever. A thread starts once the vocabulary's `startLock` is 0.
 */
export function createMaskBuilder(vocabulary) {
  if (vocabulary.startLock) waitForUnlock(vocabulary.startLock);
  return vocabulary;
}

export function compileGrammar({ size }, { text, fault, maskLock }) {
  if (fault === 'throw') throw new Error('stub failure');
  for (const arrays = []; fault === 'allocate';) arrays.push(Array(100_000).fill(0.5));
  if (fault === 'loop') waitForUnlock();
  return { createMatcher: () => createMatcher(text, size, maskLock) };
}

function createMatcher(text, vocabularySize, maskLock) {
  let index = 0;
  return {
    acceptToken: (token) => token === text.charCodeAt(index++),
    computeMask() {
      if (text[index - 1] === '!') waitForUnlock(maskLock);
      const mask = new Int32Array(Math.ceil(vocabularySize / 32));
      const token = index < text.length ? text.charCodeAt(index) : vocabularySize - 1;
      mask[token >>> 5] = 1 << (token & 31);
      return mask;
    },
    isTerminated: () => false,
  };
}

/** Its second word becomes 1 once a thread has reached it. */
export const createLock = (value) => new Int32Array(new SharedArrayBuffer(8)).fill(value, 0, 1);

function waitForUnlock(lock = createLock(1)) {
  Atomics.store(lock, 1, 1);
  while (Atomics.load(lock, 0) === 1) Atomics.wait(lock, 0, 1, 10);
}

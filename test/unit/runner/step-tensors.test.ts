import { expect, test } from 'vitest';
import { orderBySharedPages } from '../../../src/runner/step-tensors.ts';
import { createSeededRandom } from '../../support/engine/cache-checks.ts';

test('sequences are ordered lexicographically by page table, and equal tables keep their order', () => {
  const random = createSeededRandom(1);
  for (let count = 0; count < 60; count++) {
    const sequences = Array.from({ length: count }, () => ({
      pages: [...random.nextTokens(1 + random.nextInt(6), 3)],
    }));
    const getKey = (index) => sequences[index].pages.join('');
    const expected = [...sequences.keys()].sort((first, second) => getKey(first).localeCompare(getKey(second)));
    expect(orderBySharedPages(sequences)).toEqual(expected);
  }
});

import { expect, it } from 'vitest';
import { createHarness, createPrompt } from '../../support/engine/harness.ts';

const ONE_TOKEN = { maxTokens: 1 };

it("keeps the last request's interval checkpoints in a full pool", () => {
  const cacheGroups = { hasFullAttention: true, recurrent: { pagesPerState: 19 } };
  const harness = createHarness({ cacheGroups, pageSize: 128, pageCount: 640, maxBatchTokens: 512 });
  for (let seed = 10; harness.engine.getStats().evictedCheckpoints === 0; seed++) {
    harness.runRequest(createPrompt(seed, 1000), ONE_TOKEN);
  }
  for (let seed = 100; seed < 108; seed++) {
    const document = createPrompt(seed, 1100);
    harness.runRequest([...document, ...createPrompt(2, 500)], ONE_TOKEN);
    expect(harness.runRequest([...document, ...createPrompt(3, 20)], ONE_TOKEN).cachedTokens).toBe(1024);
  }
});

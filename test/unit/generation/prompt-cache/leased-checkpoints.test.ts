import { describe, expect, it } from 'vitest';
import { getCommonPrefixLength } from '../../../../src/common/radix.ts';
import { InputProcessor } from '../../../../src/generation/input/input-processor.ts';
import { PromptBreakpoints } from '../../../../src/generation/prompt-cache/prompt-breakpoints.ts';
import { createScopeKey } from '../../../../src/kv-cache/scope.ts';
import { createHarness, createPrompt } from '../../../support/engine/harness.ts';
import { createTokenizerStub, createUserMessage } from '../../../support/tokenizer/fixtures.ts';

const cacheGroups = { hasFullAttention: true, recurrent: { pagesPerState: 4 } };
const SYSTEM_MESSAGE = { role: 'system', content: 'Be brief.' };
const DOCUMENT = createUserMessage('The text ends here.');
const createChatPrompt = (...messages) => ({ kind: 'chat', chat: { messages, generationPromptMode: 'add' } });

describe.each(['qwen2', 'llama3', 'gemma3'])("a lease's checkpoints with the tokenizer of %s", (family) => {
  const createProcessor = (limits) => new InputProcessor(createTokenizerStub(family), { getTaskRunner() {} }, limits);
  const processor = createProcessor({ cacheGroups });

  /** Requires one of `positions` at most `maxLoss` tokens before the end of what `messages` share with `tokens`. */
  async function expectResumable(tokens, positions, messages, maxLoss) {
    const later = await processor.encodePrompt(createChatPrompt(...messages), [], {});
    const sharedLength = Math.min(getCommonPrefixLength(tokens, later.tokens), later.tokens.length - 1);
    expect(sharedLength - Math.max(...positions.filter((position) => position <= sharedLength))).toBeLessThanOrEqual(
      maxLoss,
    );
  }

  it('serve every request that starts with a named cache', async () => {
    const { promptTokenIds, leasedPositions } = await processor.encodeChatPrefix({ messages: [DOCUMENT] }, {});
    const positions = [...leasedPositions, promptTokenIds.length];
    await expectResumable(promptTokenIds, positions, [DOCUMENT, createUserMessage('why?')], 0);
    await expectResumable(promptTokenIds, positions, [DOCUMENT, createUserMessage('\nwhy?')], 0);
    await expectResumable(promptTokenIds, positions, [DOCUMENT, { role: 'assistant', content: 'Yes' }, DOCUMENT], 1);
  });

  it('serve a pinned prompt, another question, and a question after its text', async () => {
    const { promptTokenIds, leasedPositions } = await processor.encodePreloadedPrompt(
      createChatPrompt(SYSTEM_MESSAGE, DOCUMENT),
      {},
    );
    for (const rest of [[DOCUMENT], [createUserMessage('why?')], [DOCUMENT, createUserMessage('why?')]]) {
      await expectResumable(promptTokenIds, leasedPositions, [SYSTEM_MESSAGE, ...rest], 0);
    }
  });

  it.each([
    ['absent', [SYSTEM_MESSAGE]],
    ['empty', [SYSTEM_MESSAGE, createUserMessage('')]],
  ])('serve a question after a pinned prompt in which it is %s', async (_, messages) => {
    const { promptTokenIds, leasedPositions } = await processor.encodePreloadedPrompt(
      createChatPrompt(...messages),
      {},
    );
    await expectResumable(promptTokenIds, leasedPositions, [SYSTEM_MESSAGE, createUserMessage('why?')], 0);
  });

  it('serve a text part after a breakpoint, and are not computed without cache groups', async () => {
    const prompt = createChatPrompt(DOCUMENT);
    const breakpoints = new PromptBreakpoints({ breakpoints: [{ at: 'end', ttlMs: 1 }] }, prompt);
    const encode = (encoder) => encoder.encodePrompt(prompt, breakpoints.locations, {}, breakpoints);
    const input = await encode(processor);
    const [{ tokenCount, checkpointPositions }] = breakpoints.createLeaseRequests(input);
    await expectResumable(input.tokens, [...checkpointPositions, tokenCount], [DOCUMENT, createUserMessage('why?')], 0);
    expect(breakpoints.listCheckpointPositions(await encode(createProcessor({})))).toBeUndefined();
  });
});

it('keeps as many of the further checkpoints as the quota allows, and never denies the lease for them', () => {
  // The quota is 16 pages: three for the KV, and three states.
  const harness = createHarness({ cacheGroups, pageSize: 16, pageCount: 32 }, { eviction: 'lru' });
  const prompt = createPrompt(1, 48);
  harness.runRequest(prompt, {
    leases: [{ name: 'pin', tokenCount: 40, ttlMs: Infinity, checkpointPositions: [10, 20, 30] }],
  });
  for (let seed = 2; seed < 12; seed++) harness.runRequest(createPrompt(seed, 100));
  const cachedLengths = [45, 35, 15].map((length) =>
    harness.engine.kvCache.getMatchLength(createScopeKey('', ''), Int32Array.from(prompt), length),
  );
  expect(cachedLengths).toEqual([40, 20, 10]);
});

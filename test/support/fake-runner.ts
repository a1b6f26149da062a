import assert from 'node:assert/strict';
import { CPU_COST_MODEL } from '../../src/runner/step-cost.ts';
import { createSynchronousRunner } from '../../src/runner/synchronous-runner.ts';
import { createFakeMemory, mixHash } from './fake-memory.ts';
import { createFakeTransfer } from './fake-transfer.ts';

export { mixHash };

const DEFAULT_LIMITS = {
  vocabularySize: 32,
  maxModelLength: 4096,
  pageSize: 16,
  pageCount: 512,
  maxBatchTokens: 128,
  maxBatchSequences: 32,
  maxLogitsRows: 32,
  isAsynchronous: false,
  maxModelDraftLength: 0,
  costModel: CPU_COST_MODEL,
};

/** HostLogits for `rows` of `{ logits, temperature }`, computed naively. */
export function createRunnerOutput(rows, candidateCount) {
  const topIds = rows.map(({ logits }) => getTopTokens(logits, candidateCount));
  const computeSumExp = (row, temperature) => {
    const { logits } = rows[row];
    return logits.reduce((sum, logit) => sum + Math.exp((logit - logits[topIds[row][0]]) / temperature), 0);
  };
  return {
    candidateCount,
    candidateIds: Int32Array.from(topIds.flat()),
    candidateLogits: Float32Array.from(topIds.flatMap((ids, row) => ids.map((id) => rows[row].logits[id]))),
    sumExp: Float32Array.from(rows, (_, row) => computeSumExp(row, 1)),
    temperatureScaledSumExp: Float32Array.from(rows, ({ temperature }, row) => computeSumExp(row, temperature)),
    readLogits: (row) => rows[row].logits,
  };
}

function getTopTokens(logits, count) {
  const ids = [];
  for (let id = 0; id < logits.length; id++) {
    let rank = ids.length;
    while (rank > 0 && logits[ids[rank - 1]] < logits[id]) rank--;
    if (rank < count) ids.splice(rank, 0, id);
    if (ids.length > count) ids.pop();
  }
  return ids;
}

/** Pseudo-random logits that depend on every token of the context. */
export function createHashedLogits(contextHash, vocabularySize) {
  return new Float32Array(vocabularySize).map((_, token) => (mixHash(contextHash, token) >>> 8) / 2 ** 22);
}

/**
 * A Runner with real paged memory, in which a wrong, stale or unwritten page of any cache group changes the output.
 * Options are RunnerLimits and:
 * - `getLogits(contextHash, contextTokens)`, the model;
 * - `onStep(batch)`, called before each step. If it throws, the step fails and corrupts every slot that it would write.
 * With `maxModelDraftLength`, its MTP head drafts the greedy token for three contexts in four.
 */
export function createFakeRunner({ getLogits, onStep, candidateCount = 20, ...overrides } = {}) {
  const limits = { ...DEFAULT_LIMITS, canCopySlots: !overrides.cacheGroups, ...overrides };
  const { pageSize, vocabularySize } = limits;
  const memory = createFakeMemory(limits);
  const { slotTokens, slotHashes } = memory;

  let draftTokens = [];

  function runForward(sequence, rows) {
    const { tokens, logitsRowCount, modelDraftLength = 0, temperature } = sequence;
    let { hash, context } = memory.readContext(sequence);
    for (let index = 0; index < tokens.length; index++) {
      const isModelDraft = index >= tokens.length - modelDraftLength;
      if (isModelDraft) draftTokens.push(getTopTokens(rows.at(-1).logits, 2)[Number(hash % 4 === 0)]);
      const token = isModelDraft ? draftTokens.at(-1) : tokens[index];
      hash = memory.writeToken(sequence, sequence.position + index, token, hash);
      context.push(token);
      if (index < tokens.length - logitsRowCount) continue;
      rows.push({ logits: getLogits?.(hash, context) ?? createHashedLogits(hash, vocabularySize), temperature });
    }
  }

  function copyPage({ from, to, slots }) {
    assert(!slots || (limits.canCopySlots && from !== to && slots.count > 0));
    const { from: fromSlot = 0, to: toSlot = 0, count = pageSize } = slots ?? {};
    assert(Math.max(fromSlot, toSlot) + count <= pageSize && Math.max(from, to) * pageSize < slotTokens.length);
    const start = from * pageSize + fromSlot;
    for (const values of [slotTokens, slotHashes]) values.copyWithin(to * pageSize + toSlot, start, start + count);
  }

  function corruptSlots({ pageCopies, sequences }) {
    for (const pageCopy of pageCopies) {
      copyPage(pageCopy);
      if (!pageCopy.slots) slotHashes.fill(-1, pageCopy.to * pageSize, (pageCopy.to + 1) * pageSize);
    }
    for (const sequence of sequences) {
      for (const [index, token] of sequence.tokens.entries())
        memory.writeToken(sequence, sequence.position + index, token, -1);
    }
  }

  function run(batch) {
    try {
      onStep?.(batch);
    } catch (error) {
      corruptSlots(batch);
      throw error;
    }
    for (const pageCopy of batch.pageCopies) copyPage(pageCopy);
    // Like a padding sequence on a GPU, a forward pass overwrites the scratch page.
    if (batch.sequences.length > 0)
      for (const values of [slotTokens, slotHashes]) values.fill(-1, limits.pageCount * pageSize);
    const rows = [];
    draftTokens = [];
    for (const sequence of batch.sequences) runForward(sequence, rows);
    return createRunnerOutput(rows, Math.min(candidateCount, vocabularySize));
  }

  const transfer = createFakeTransfer(limits, memory);
  const model = { limits, run, transfer, readDraftTokens: () => Int32Array.from(draftTokens), close() {} };
  return { ...createSynchronousRunner(model), memory, readToken: memory.readToken };
}

/** For startEngine's `runnerModule`. Its `runner` option is passed to createFakeRunner. */
export function loadRunner(options) {
  return { runner: createFakeRunner(options), description: { device: 'cpu', notes: [] }, fingerprint: 'fake' };
}

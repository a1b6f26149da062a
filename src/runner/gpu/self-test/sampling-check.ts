import { GREEDY_SAMPLING } from '../../../common/sampling-options.ts';
import { toFloat32 } from '../../../model/weights/float-types.ts';
import type { SamplingParams, SamplingRequest } from '../../runner.ts';
import { getSamplingLaunches, getScratchBytes, RESOLVE_TOKENS_LAUNCHES } from '../cuda/sampling-module.ts';
import { BatchedSampler } from '../sampling/batched-sampler.ts';
import { SampleBatch } from '../sampling/sample-batch.ts';
import { getSlotWordCount } from '../sampling/token-state-slots.ts';
import type { KernelCheck } from './check-kernels.ts';
import type { KernelExecutor } from './kernel-executor.ts';
import { measureSampleErrors } from './sampling-reference.ts';
import { createNanTensor, createRandomTensor } from './tensors.ts';

/** Two blocks of the scans with a partial tile, and more tokens than the selection holds in shared memory. */
const VOCABULARY_SIZE = 4701;
const LIMITS = { vocabularySize: VOCABULARY_SIZE, maxJobCount: 16, maxUpdateCount: 4096, maxSampleCount: 16 };
const RESOLVED_TOKEN_COUNT = 300;
const SLOT_COUNT = 2;

/** Two rows with ties, as a 16-bit LM head gives, then one of equal logits and one with a NaN. */
function createRows(): Float32Array[] {
  const rows = ['a', 'b'].map((name) => toFloat32('bf16', createRandomTensor(name, 'bf16', VOCABULARY_SIZE, 6)));
  return [...rows, new Float32Array(VOCABULARY_SIZE), rows[0]!.with(4600, Number.NaN)];
}

function createRequests(rows: readonly Float32Array[]): SamplingRequest[] {
  const [firstRanking, secondRanking] = [0, 1].map((row) =>
    [...rows[row]!.keys()].sort((a, b) => rows[row]![b]! - rows[row]![a]!),
  );
  // The prompt and the output have the first row's best tokens, and the draft token is the second row's.
  const tokens = Int32Array.of(...firstRanking!.slice(0, 500), ...firstRanking!.slice(400, 600), secondRanking![0]!);
  const createRequest = (options: Partial<SamplingParams>, fields?: Partial<SamplingRequest>) => {
    const defaults = {
      ...GREEDY_SAMPLING,
      temperature: 1,
      choice: 0,
      promptLength: 300,
      minTokens: 0,
      stopTokenIds: [],
    };
    const params = { ...defaults, ...options };
    return { firstRow: 0, rowCount: 1, tokens, position: tokens.length - 1, params, ...fields };
  };
  const mask = Uint32Array.from({ length: Math.ceil(VOCABULARY_SIZE / 32) }, (_, word) => Math.imul(word, 0x9e3779b9));
  const logitBias = new Map(firstRanking!.slice(700, 1000).map((token, index) => [token, (index % 7) - 3]));
  const penalties = { repetitionPenalty: 1.3, presencePenalty: 0.5, frequencyPenalty: 0.25, logitBias };
  const stopping = { temperature: 0, minTokens: 1000, stopTokenIds: [firstRanking![600]!], frequencyPenalty: 2 };
  return [
    createRequest({ temperature: 0 }, { topLogprobs: 20 }),
    createRequest({ temperature: 2, seed: 1 }),
    createRequest({ topK: 700, topP: 0.8, seed: 2 }),
    createRequest({ minP: 0.5, seed: 3 }, { masks: [mask] }),
    createRequest({ ...penalties, seed: 4 }, { rowCount: 2 }),
    createRequest({ ...stopping, promptLength: 0 }, { rowCount: 2 }),
    // This seed selects one of the last tokens, which do not fit in shared memory.
    createRequest({ seed: 17 }, { firstRow: 2 }),
    createRequest({}, { firstRow: 3 }),
    createRequest({}, { masks: [new Uint32Array(mask.length)] }),
    createRequest({}, { firstRow: 1, params: undefined, topLogprobs: 0 }),
  ];
}

/** Whether a step's input of several thread blocks gets each of `samples` and keeps its other tokens. */
function areSamplesResolved(execute: KernelExecutor, samples: Int32Array, sampledTokens: Int32Array): boolean {
  const sources = new Int32Array(RESOLVED_TOKEN_COUNT).map((_, index) =>
    index % 2 ? -1 - (((index - 1) / 2) % samples.length) : index,
  );
  // The extra element must stay unchanged.
  const tokens = new Int32Array(sources.length + 1).fill(-1);
  execute(RESOLVE_TOKENS_LAUNCHES, [sources, sampledTokens, tokens], { rowCount: sources.length });
  const expected = [...sources.map((source) => (source < 0 ? Math.max(samples[-1 - source]!, 0) : source)), -1];
  return tokens.every((token, index) => token === expected[index]);
}

function measureSamplingError(execute: KernelExecutor): number {
  const rows = createRows();
  const requests = createRequests(rows);
  const logits = Float32Array.from(rows.flatMap((row) => [...row]));
  const batch = new SampleBatch(LIMITS, (bytes) => new ArrayBuffer(bytes));
  const slotWordCount = getSlotWordCount(VOCABULARY_SIZE);
  const tokenStates = new Int32Array(SLOT_COUNT * slotWordCount);
  const scratch = getScratchBytes(VOCABULARY_SIZE, LIMITS.maxJobCount).map(createNanTensor);
  const sampledTokens = new Int32Array(LIMITS.maxSampleCount).fill(-1);
  const input = new Int32Array(batch.inputWordCount);
  const tensors = [logits, input, tokenStates, ...scratch, batch.results, sampledTokens];
  const sampler = new BatchedSampler(batch, SLOT_COUNT, {
    clearSlot: (offset) => tokenStates.fill(0, offset, offset + slotWordCount),
    launch(firstSample) {
      const { uploads, scalars } = batch.finish(firstSample);
      for (const { offset, words } of uploads) input.set(words, offset);
      execute(getSamplingLaunches(VOCABULARY_SIZE, batch), tensors, scalars);
    },
    synchronize() {},
  });
  sampler.sample(requests);
  const output = sampler.readOutput();
  const isFed = areSamplesResolved(execute, output.tokens, sampledTokens);
  return isFed ? Math.max(...measureSampleErrors(rows, requests, output)) : Infinity;
}

/** One batch with every sampling mode. */
export function createSamplingCheck(): KernelCheck {
  return { name: 'sampling', tolerance: 1e-4, measureError: measureSamplingError };
}

// The sampling kernels, emulated on the CPU, against the host sampler's rules.
import { describe, expect, test } from 'vitest';
import { findKernelError } from '../../../src/runner/gpu/self-test/check-kernels.ts';
import { measureSampleErrors } from '../../../src/runner/gpu/self-test/sampling-reference.ts';
import { NO_ALLOWED_TOKEN, NON_FINITE_LOGITS } from '../../../src/runner/runner.ts';
import { HostSampler } from '../../../src/runner/sampling/host-sampler.ts';
import { createSeededTokens } from '../../../src/tools/bench/index.ts';
import {
  createEmulatedSampler,
  createSamplingParams,
  SAMPLING_MODULE,
} from '../../support/cuda-kernels/emulated-sampler.ts';
import { createEmulatedExecutor } from '../../support/cuda-kernels/emulator.ts';
import { INJECTED_SAMPLING_FAULTS } from '../../support/cuda-kernels/injected-faults.ts';
import { fillBitmask } from '../../support/engine/fake-grammar.ts';
import { createRunnerOutput } from '../../support/fake-runner.ts';

/** `levelCount` distinct values in [-range / 2, range / 2), so that few levels give many ties. */
const createRow = (key, length, levelCount, range) =>
  Float32Array.from(createSeededTokens(key, length, levelCount), (level) => (level / levelCount - 0.5) * range);
const rankTokens = (row) => [...row.keys()].sort((a, b) => row[b] - row[a] || a - b);
const createMask = (key, length) =>
  Uint32Array.from(createSeededTokens(key, Math.ceil(length / 32), 2 ** 16), (bits) => bits * 0x10001);

function createRequest(options, fields) {
  const params = createSamplingParams(options);
  return { firstRow: 0, rowCount: 1, tokens: new Int32Array(0), position: 0, params, ...fields };
}

function expectMatchesReference(rows, requests, output = createEmulatedSampler(rows)(requests)) {
  const errors = measureSampleErrors(rows, requests, output);
  expect([...errors.entries()].filter(([, error]) => !(error < 2e-5))).toEqual([]);
  expect(output.sampledTokens).toEqual(output.tokens.map((token) => Math.max(token, 0)));
  return output;
}

/** One request for each mode. The prompt, the output and the drafts consist of the likeliest tokens of `row`. */
function createRequestsForAllModes(row, seed = 0) {
  const ranking = rankTokens(row);
  const tokens = Int32Array.from([0, 1, 2, 2, 3, 3, 4, 4, 5], (rank) => ranking[rank % row.length]);
  const history = { tokens, position: 7, rowCount: 1 };
  const logitBias = new Map([
    [ranking[0], -100],
    [ranking.at(-1), 100],
    [ranking[row.length >> 1], 7.3],
  ]);
  const penalties = { repetitionPenalty: 1.7, presencePenalty: 0.3, frequencyPenalty: 0.9 };
  const modes = [
    [{ temperature: 0 }, { topLogprobs: 20 }],
    [{ temperature: 1e-5 }],
    [{}, { topLogprobs: 0 }],
    [{ temperature: 50 }],
    [{ topK: 1 }],
    [{ topK: 70, temperature: 2 }],
    [{ topK: row.length - 1 }],
    [{ topK: 2 ** 40 }],
    [{ topP: 0 }],
    [{ topP: 0.93 }],
    [{ minP: 1 }],
    [{ minP: 0.07 }],
    [{ topK: 300, topP: 0.83, minP: 0.3, temperature: 0.7 }],
    [{ logitBias }, { topLogprobs: 3 }],
    [{ ...penalties, topK: 3 }],
    [{ ...penalties, temperature: 0 }],
    [{ repetitionPenalty: 0.1, frequencyPenalty: -2, topP: 0.51 }],
    [{ temperature: 0, minTokens: 5, stopTokenIds: [ranking[0]] }],
    [{ temperature: 0, minTokens: 4, stopTokenIds: [ranking[0]] }],
    [{ topP: 0.91, ...penalties, logitBias }, { masks: [createMask('mask', row.length)] }],
    [{}, { params: undefined, topLogprobs: 5 }],
  ];
  return modes.map(([options, fields], choice) =>
    createRequest({ promptLength: 3, seed, choice, ...options }, { ...history, ...fields }),
  );
}

describe('in every mode, the kernels select the token that the rules give', () => {
  test.each([
    ['one token', Float32Array.of(-3)],
    ['fewer tokens than logprobs', createRow('a', 7, 1000, 4)],
    ['one full tile of distinct values', createRow('b', 512, 2 ** 20, 30)],
    ['an odd length and many ties', createRow('c', 4099, 40, 10)],
    ['mostly -Infinity', createRow('d', 1500, 999, 5).map((logit, id) => (id % 701 < 4 ? logit : -Infinity))],
    ['increasing values', Float32Array.from({ length: 1100 }, (_, id) => id / 100)],
    ['more equal values than fit in shared memory, and -0', new Float32Array(4500).with(3, -0)],
  ])('from a row with %s', (name, row) => {
    expectMatchesReference([row], createRequestsForAllModes(row, name.length));
  });

  test('from a row with more tiles than logprobs and than warps', () => {
    const row = createRow('e', 12_001, 300, 12);
    expectMatchesReference([row], [createRequest({ topP: 0.9 }, { topLogprobs: 20 })]);
  });
});

test('error codes affect only their own samples', () => {
  const row = createRow('f', 700, 100, 5);
  const rows = [
    row.with(699, Number.NaN),
    row.with(5, Infinity),
    row.map(() => -Infinity),
    row,
    row.with(9, -Infinity),
  ];
  const onlyToken9 = new Uint32Array(22).with(0, 1 << 9);
  const requests = [
    createRequest({}, { rowCount: 4, topLogprobs: 2 }),
    createRequest({ temperature: 0 }, { rowCount: 1, masks: [onlyToken9] }),
    createRequest({}, { firstRow: 3, rowCount: 2, masks: [onlyToken9, onlyToken9] }),
    createRequest({ minTokens: 1, stopTokenIds: [9] }, { firstRow: 3, masks: [onlyToken9] }),
  ];
  const { tokens } = expectMatchesReference(rows, requests);
  expect([...tokens].toSpliced(3, 1)).toEqual([
    ...Array(4).fill(NON_FINITE_LOGITS),
    9,
    NO_ALLOWED_TOKEN,
    NO_ALLOWED_TOKEN,
  ]);
});

test('a repetition penalty that overflows a logit selects its token', () => {
  const request = createRequest(
    { repetitionPenalty: 1e-300, promptLength: 1 },
    { tokens: Int32Array.of(1), position: 1 },
  );
  expect([...createEmulatedSampler([Float32Array.of(9, 1, 8)])([request]).tokens]).toEqual([1]);
});

describe('against the host sampler', () => {
  const SAMPLE_COUNT = 128;
  const row = createRow('g', 24, 12, 3);
  const sampleOnDevice = createEmulatedSampler([row], { maxLogitsRows: SAMPLE_COUNT });
  const sampleOnHost = (requests, candidateCount) => {
    const logits = createRunnerOutput([{ logits: row, temperature: 1 }], candidateCount);
    return [...new HostSampler(row.length).sample(logits, requests).tokens];
  };
  const createChoices = (count, options, fields) =>
    Array.from({ length: count }, (_, choice) => createRequest({ ...options, choice }, fields));
  const countTokens = (tokens) => Array.from(row, (_, id) => tokens.filter((token) => token === id).length);

  test("the tokens are the same if the host's candidates decide them", () => {
    const requests = createChoices(32, { topK: 9, topP: 0.9 });
    expect([...sampleOnDevice(requests).tokens]).toEqual(sampleOnHost(requests, 10));
  });

  test.each([
    [{ topP: 0.6 }, {}],
    [{ minP: 0.3 }, { masks: [createMask('h', row.length)] }],
  ])('the support and the distribution are the same if the host reads the full row: %o', (options, fields) => {
    const actual = countTokens([...sampleOnDevice(createChoices(SAMPLE_COUNT, options, fields)).tokens]);
    const hostCounts = countTokens(sampleOnHost(createChoices(40 * SAMPLE_COUNT, options, fields), 2));
    expect(actual.map(Boolean)).toEqual(hostCounts.map(Boolean));
    const terms = hostCounts.flatMap((count, id) => (count > 0 ? [(actual[id] - count / 40) ** 2 / (count / 40)] : []));
    // Chi-squared, with a threshold of three standard deviations.
    expect(terms.reduce((a, b) => a + b)).toBeLessThan(terms.length + 3 * Math.sqrt(2 * terms.length));
  });
});

describe('token states', () => {
  const row = createRow('i', 600, 5000, 2);
  const rows = [row, row, row];
  const ranking = rankTokens(row);
  /** The free memory that gives two slots. */
  const freeBytes = 32 * 2 * 4 * (2048 + 1024);

  /** A greedy choice whose penalties, bias and stop token each change its samples. Its tokens follow `ranking`. */
  function createChoice(index) {
    const logitBias = new Map([[ranking[40 + index], 0.1 + index / 100]]);
    const penalties = { repetitionPenalty: 1.01, presencePenalty: 0.01, frequencyPenalty: 0.02 };
    const options = { temperature: 0, promptLength: 1 + index, minTokens: 3, stopTokenIds: [ranking[5 + index]] };
    const params = createSamplingParams({ ...penalties, ...options, logitBias });
    return { params, tokens: ranking.slice(0, params.promptLength) };
  }

  function runStep(sample, choices, draftTokens = []) {
    const requests = choices.map(({ params, tokens }) => ({
      firstRow: 0,
      rowCount: 1 + draftTokens.length,
      tokens: Int32Array.of(...tokens, ...draftTokens),
      position: tokens.length,
      params,
    }));
    const output = expectMatchesReference(rows, requests, sample(requests));
    for (const [index, { tokens }] of choices.entries()) tokens.push(output.tokens[index * (1 + draftTokens.length)]);
    return output;
  }

  test('a decode step uploads one job and one update for each choice, and does not synchronize', () => {
    const sample = createEmulatedSampler(rows);
    const choices = [0, 1, 2].map(createChoice);
    runStep(sample, choices);
    for (let step = 0; step < 8; step++) {
      expect(runStep(sample, choices)).toMatchObject({ uploadBytes: 3 * (112 + 8), synchronizeCount: 0 });
    }
  });

  test('draft tokens count for later rows of their step only, and discarded tokens are forgotten', () => {
    const sample = createEmulatedSampler(rows);
    const choice = createChoice(0);
    for (let step = 0; step < 5; step++) runStep(sample, [choice], [ranking[40], ranking[1 + step]]);
    choice.tokens.length = 1;
    for (let step = 0; step < 3; step++) runStep(sample, [choice]);
  });

  test("a reassigned slot keeps nothing of its previous choice, also if a step's choices outnumber the slots", () => {
    const sample = createEmulatedSampler(rows, { freeBytes });
    const choices = [4, 3, 2, 1, 0].map(createChoice);
    for (const choice of choices) for (let step = 0; step < 3; step++) runStep(sample, [choice]);
    for (let step = 0; step < 2; step++) expect(runStep(sample, choices).synchronizeCount).toBeGreaterThan(0);
  });

  test('an invalid request throws, and the choices of its step rebuild their slots', () => {
    const sample = createEmulatedSampler(rows);
    const choice = createChoice(0);
    const invalidRequest = createRequest({}, { topLogprobs: 21 });
    expect(() => runStep((requests) => sample([...requests, invalidRequest]), [choice])).toThrow(
      'topLogprobs must be at most 20, got 21',
    );
    runStep(sample, [choice]);
  });
});

describe('the mask cache', () => {
  const row = createRow('k', 640, 5000, 2);
  const JOB_BYTES = 112;
  const MASK_BYTES = row.length / 8;
  const createMaskedRequest = (token, id = token) =>
    createRequest({}, { masks: [fillBitmask(new Uint32Array(MASK_BYTES / 4), [token])], maskIds: Float64Array.of(id) });

  test('uploads a mask once, until the cache is full', () => {
    const sample = createEmulatedSampler([row], { maxLogitsRows: 3 });
    const uploadedMaskCounts = Array.from({ length: 24 }, (_, step) => {
      const tokens = [600, step, step];
      const output = sample(tokens.map((token) => createMaskedRequest(token)));
      expect([...output.tokens]).toEqual(tokens);
      return (output.uploadBytes - 3 * JOB_BYTES) / MASK_BYTES;
    });
    expect(uploadedMaskCounts).toEqual([2, ...Array(20).fill(1), 2, 1, 1]);
  });

  test('keeps no mask whose id was invalidated, or whose step failed', () => {
    const sample = createEmulatedSampler([row]);
    const overwritten = createMaskedRequest(1, 5);
    const { masks } = overwritten;
    const invalidateId = () => overwritten.maskIds.fill(Number.NaN) && masks[0];
    sample([{ ...overwritten, masks: Object.defineProperty([], 0, { get: invalidateId }) }]);
    expect([
      ...sample([5, 6, 7].map((token) => createMaskedRequest(token, token > 5 ? Number.NaN : 5))).tokens,
    ]).toEqual([5, 6, 7]);
    expect(() => sample([createMaskedRequest(8), createRequest({}, { topLogprobs: 21 })])).toThrow('topLogprobs');
    expect([...sample([createMaskedRequest(8)]).tokens]).toEqual([8]);
  });
});

test('a sample does not depend on its batch, also if the step needs several batches', () => {
  const row = createRow('j', 900, 5000, 8);
  const requests = createRequestsForAllModes(row);
  const describeSamples = (output) =>
    requests.map(({ topLogprobs }, i) => [output.tokens[i], topLogprobs === undefined || output.getLogprobs(i)]);
  const batched = expectMatchesReference([row], requests, createEmulatedSampler([row], { maxLogitsRows: 2 })(requests));
  expect(batched.synchronizeCount).toBe(Math.ceil(requests.length / 2) - 1);
  expect(describeSamples(batched)).toEqual(describeSamples(createEmulatedSampler([row])(requests)));
});

describe('the self-test', () => {
  const findError = (edit) => findKernelError(SAMPLING_MODULE.spec, createEmulatedExecutor(SAMPLING_MODULE, edit));

  test('passes correct kernels', () => {
    expect(findError()).toBeUndefined();
  });

  test.each(Object.entries(INJECTED_SAMPLING_FAULTS))('detects %s', (_, edit) => {
    expect(findError(edit)).toMatch(/^sampling error .*, tolerance/);
  });
});

import { describe, expect, it } from 'vitest';
import { computeLogprobs } from '../../../../src/runner/sampling/logprobs.ts';
import { Sampler } from '../../../../src/runner/sampling/sampler.ts';
import { TokenDistribution } from '../../../../src/runner/sampling/token-distribution.ts';
import { createHashedLogits, createRunnerOutput } from '../../../support/fake-runner.ts';
import { createEngineRequest } from '../../../support/local-engine.ts';

const VOCABULARY_SIZE = 40;
const SAMPLE_COUNT = 6000;
/** Rounded, so that there are ties at the filter cutoffs. */
const LOGITS = createHashedLogits(5, VOCABULARY_SIZE).map((logit) => Math.round(4 * logit) / 4 - 2);
const RANKED_TOKENS = [...LOGITS.keys()].sort((first, second) => LOGITS[second] - LOGITS[first]);
const distribution = new TokenDistribution(VOCABULARY_SIZE);
const sum = (values) => values.reduce((total, value) => total + value, 0);

/** Each token's probability, computed by sorting the full row. */
function computeReferenceProbabilities({ sampling, promptTokenIds, minTokens, stopTokenIds }, outputTokens) {
  const logits = Array.from(LOGITS, (raw, token) => {
    if (outputTokens.length < minTokens && stopTokenIds.includes(token)) return -Infinity;
    let logit = raw + (sampling.logitBias.get(token) ?? 0);
    const count = outputTokens.filter((other) => other === token).length;
    if (count > 0 || promptTokenIds.includes(token)) logit *= sampling.repetitionPenalty ** (logit > 0 ? -1 : 1);
    return logit - count * sampling.frequencyPenalty - Math.min(count, 1) * sampling.presencePenalty;
  });
  const ranked = [...logits.keys()].sort((first, second) => logits[second] - logits[first]);
  const getWeight = (token) => Math.exp((logits[token] - logits[ranked[0]]) / (sampling.temperature || 1));
  const top = ranked.slice(0, sampling.temperature === 0 ? 1 : sampling.topK || VOCABULARY_SIZE);
  const sumWeights = (tokens) => sum(tokens.map(getWeight));
  const allowed = top.filter(
    (token, rank) =>
      rank === 0 ||
      (sumWeights(top.slice(0, rank)) < sampling.topP * sumWeights(top) && getWeight(token) >= sampling.minP),
  );
  return logits.map((_, token) => (allowed.includes(token) ? getWeight(token) / sumWeights(allowed) : 0));
}

function createCountingOutput(temperature, candidateCount) {
  const output = createRunnerOutput([{ logits: LOGITS.slice(), temperature: temperature || 1 }], candidateCount);
  const { readLogits } = output;
  output.readCount = 0;
  output.readLogits = (row) => {
    output.readCount++;
    return readLogits(row);
  };
  return output;
}

function createSampler({ sampling, promptTokenIds, minTokens, stopTokenIds }, choice = 0) {
  return new Sampler({ ...sampling, choice, minTokens, stopTokenIds }, promptTokenIds, distribution);
}

const createRequest = (sampling, options) =>
  createEngineRequest(RANKED_TOKENS.slice(0, 2), { ...options, sampling: { temperature: 1, ...sampling } });

describe.each([6, 30])('with %i candidates', (candidateCount) => {
  it.each([
    [{}],
    [{ temperature: 0.4 }],
    [{ temperature: 3 }],
    [{ topK: 4 }],
    [{ topK: 13 }],
    [{ topK: 1000 }],
    [{ topP: 0 }],
    [{ topP: 0.3 }],
    [{ topP: 0.8 }],
    [{ minP: 0.7 }],
    [{ minP: 0.2 }],
    [{ topK: 12, topP: 0.7 }],
    [{ topK: 25, topP: 0.95, minP: 0.3, temperature: 0.7 }],
    [{ repetitionPenalty: 1.5, topK: 3 }],
    [{ repetitionPenalty: 1.5, topP: 0.7 }],
    [{ repetitionPenalty: 0.7, minP: 0.4 }],
    [{ logitBias: new Map([[RANKED_TOKENS[39], 5]]), topK: 5 }],
    [{ logitBias: new Map([[RANKED_TOKENS[0], -100]]), minP: 0.6 }],
    [{}, { minTokens: 1, stopTokenIds: RANKED_TOKENS.slice(0, 7) }],
  ])('samples from the same distribution as a full sort: %o %o', (sampling, options) => {
    const request = createRequest(sampling, options);
    const output = createCountingOutput(request.sampling.temperature, candidateCount);
    const counts = new Array(VOCABULARY_SIZE).fill(0);
    for (let position = 0; position < SAMPLE_COUNT; position++) {
      counts[createSampler(request).sample(output, 0, position)]++;
    }
    const expected = computeReferenceProbabilities(request, []).map((probability) => probability * SAMPLE_COUNT);
    expect(counts.filter((count, token) => count > 0 && expected[token] === 0)).toEqual([]);
    const terms = expected.flatMap((mean, token) => (mean > 0 ? [(counts[token] - mean) ** 2 / mean] : []));
    // Chi-squared, with a threshold of five standard deviations.
    expect(sum(terms)).toBeLessThan(terms.length + 5 * Math.sqrt(2 * terms.length));
    expect(output.readLogits(0)).toEqual(LOGITS);
  });

  it.each([
    [{ frequencyPenalty: 0.375, presencePenalty: 0.625 }],
    [{ frequencyPenalty: 0.5, presencePenalty: -1 }],
    [{ repetitionPenalty: 2, frequencyPenalty: 0.125 }],
  ])('accumulates penalties over a greedy output: %o', (sampling) => {
    const request = createRequest({ ...sampling, temperature: 0 }, { minTokens: 9, stopTokenIds: [RANKED_TOKENS[2]] });
    const sampler = createSampler(request);
    const output = createCountingOutput(0, candidateCount);
    const outputTokens = [];
    while (outputTokens.length < 60) {
      const expected = computeReferenceProbabilities(request, outputTokens).indexOf(1);
      outputTokens.push(sampler.sample(output, 0, outputTokens.length));
      sampler.recordToken(outputTokens.at(-1));
      expect(outputTokens.at(-1)).toBe(expected);
    }
  });
});

describe('Sampler', () => {
  const sampleMany = (request, output, choice = 0, mask = undefined) => {
    const sampler = createSampler(request, choice);
    return Array.from({ length: 200 }, (_, position) => {
      const token = sampler.sample(output, 0, position, mask);
      sampler.recordToken(token);
      return token;
    });
  };

  it.each([
    [{}],
    [{ temperature: 0 }],
    [{ temperature: 1e-30 }],
    [{ topK: 5, topP: 0.9 }],
    [{ topK: 5, repetitionPenalty: 1.01 }],
    [{ topK: 20, topP: 0.95, logitBias: new Map([[RANKED_TOKENS[30], -100]]) }],
  ])('reads the full logits only for samples outside the top-k candidates: %o', (sampling) => {
    const output = createCountingOutput(1, 20);
    const outputTokens = sampleMany(createRequest(sampling), output);
    expect(output.readCount).toBe(outputTokens.filter((token) => RANKED_TOKENS.indexOf(token) >= 20).length);
  });

  it('has a distinct, deterministic random stream for each seed and choice', () => {
    const sampleStream = (seed, choice) =>
      String(sampleMany(createRequest({ seed }), createCountingOutput(1, 20), choice));
    const streams = [0, 1, -1, 2 ** 32, 2 ** 53 - 1].flatMap((seed) => [sampleStream(seed, 0), sampleStream(seed, 1)]);
    expect(new Set(streams).size).toBe(10);
    expect(sampleStream(1, 1)).toBe(streams[3]);
  });

  it.each([0, 1])('applies a mask at temperature %i', (temperature) => {
    const tokens = sampleMany(createRequest({ temperature }), createCountingOutput(1, 6), 0, Uint32Array.of(3, 0));
    expect(new Set(tokens).size).toBe(1 + temperature);
    expect(Math.max(...tokens)).toBeLessThan(2);
  });

  it.each([
    [4, 0],
    [6, 1],
  ])('with a mask that allows only ranks from %i on, a greedy sample reads %i full rows', (firstRank, readCount) => {
    const mask = new Uint32Array(2);
    for (const token of RANKED_TOKENS.slice(firstRank)) mask[token >> 5] |= 1 << token;
    const output = createCountingOutput(1, 6);
    const sampler = createSampler(createRequest({ temperature: 0, repetitionPenalty: 1.001 }), 0);
    expect([sampler.sample(output, 0, 0, mask), output.readCount]).toEqual([RANKED_TOKENS[firstRank], readCount]);
  });

  it('reports the log-softmax, inside and outside the top-k candidates', () => {
    const logSumExp = Math.log(sum(Array.from(LOGITS, Math.exp)));
    const closeToLogprob = (token) => expect.closeTo(LOGITS[token] - logSumExp, 5);
    const top = RANKED_TOKENS.slice(0, 2).map((token) => ({ token, logprob: closeToLogprob(token) }));
    for (const token of [RANKED_TOKENS[3], RANKED_TOKENS[30]]) {
      expect(computeLogprobs(createCountingOutput(0.5, 6), 0, token, 2)).toEqual({
        logprob: closeToLogprob(token),
        top,
      });
    }
  });
});

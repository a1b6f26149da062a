import { copyFileSync, readFileSync, renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { computeLogits, createPageAllocator, runStep } from '../../../../bench/support/drive-runner.ts';
import { writeRandomCheckpoint } from '../../../../bench/support/model/random-checkpoint.ts';
import { openSafetensors, SHARD_INDEX_FILE, WEIGHTS_FILE } from '../../../../src/model/weights/safetensors.ts';
import { getTensorBytes } from '../../../../src/model/weights/tensor-bytes.ts';
import { loadRunner } from '../../../../src/runner/load-runner.ts';
import { createEngineRequest, startLocalEngine, trackRequest } from '../../../support/local-engine.ts';
import { editWeights, expectRecordedDrafts, MTP_MODEL_NAMES, scheduleDraft } from '../../../support/mtp.ts';
import { getQuantizedDirectory } from '../../../support/quantized-models.ts';
import { sampleSweep } from '../../../support/sweep.ts';
import { createTempDirectory, writeMtpCheckpoint, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const TOKENS = Int32Array.from({ length: 40 }, (_, index) => (index * 37) % 331);

function loadModel(directory, options) {
  const loaded = loadRunner({
    directory,
    device: 'cpu',
    threads: 2,
    kvTokens: 4096,
    computesFingerprint: true,
    ...options,
  });
  onTestFinished(() => loaded.runner.close());
  return loaded;
}

const computeAllLogits = ({ runner }) =>
  computeLogits(runner, TOKENS, createPageAllocator(runner)(TOKENS.length), { chunkTokens: 17 });

function editConfig(directory, overrides) {
  const path = join(directory, 'config.json');
  writeFileSync(path, JSON.stringify({ ...JSON.parse(readFileSync(path, 'utf8')), ...overrides }));
}

test.each(MTP_MODEL_NAMES)("%s drafts transformers' tokens", (name) => {
  const { runner } = loadModel(writeMtpCheckpoint(name), { dtype: 'f32' });
  expectRecordedDrafts(runner, name, () => runner.model.drafter.hiddenStates, 2e-4);
});

test.each(
  sampleSweep(
    [
      ['qwen3_5', {}],
      ['qwen3_5_moe', { quantize: 'int4', kvDtype: 'int8' }],
      ['qwen4_moe', {}],
    ],
    2,
  ),
)('a head changes the fingerprint of %s with %o, and no logit', (name, options) => {
  const directory = writeMtpCheckpoint(name);
  const [withHead, disabled] = [true, false].map((speculation) => loadModel(directory, { ...options, speculation }));
  const plain = loadModel(writeTinyCheckpoint(name), options);
  expect([withHead, disabled].map(({ runner }) => runner.limits.maxModelDraftLength)).toEqual([4, 0]);
  expect(disabled.fingerprint).toBe(plain.fingerprint);
  expect(withHead.fingerprint).not.toBe(plain.fingerprint);
  expect(computeAllLogits(withHead)).toEqual(computeAllLogits(plain));
});

test("a sequence's KV and state, moved through host memory, give the same drafts", () => {
  const { runner } = loadModel(writeMtpCheckpoint('qwen3_5'), { dtype: 'f32' });
  const { limits, transfer } = runner;
  const allocatePages = createPageAllocator(runner);
  const [source, target] = [allocatePages(64), allocatePages(64)];
  computeLogits(runner, TOKENS, source);
  const bytes = new Uint8Array(2 ** 20);
  for (const index of transfer.layout.groups.statePageBytes.keys()) {
    transfer.groups.readState(source[index], index, bytes);
    transfer.groups.writeState(target[index], index, bytes);
  }
  transfer.read(source.at(-1), bytes);
  transfer.write(target.at(-1), bytes);
  const [expected, actual] = [source, target].map((pageList) => {
    runStep(runner, { pageCopies: [], sequences: [scheduleDraft(limits, pageList, 5, TOKENS.length, 2)] });
    return runner.model.drafter.hiddenStates.slice(0, 64);
  });
  expect(actual).toEqual(expected);
});

test('a checkpoint without the head that its config announces loads like any other', () => {
  const directory = writeTinyCheckpoint('qwen3_5');
  const expected = loadModel(directory);
  editConfig(directory, { mtp_num_hidden_layers: 1 });
  const { runner, description, fingerprint } = loadModel(directory);
  expect(runner.limits.maxModelDraftLength).toBe(0);
  expect([description, fingerprint]).toEqual([expected.description, expected.fingerprint]);
});

test('an incomplete head is skipped with a note', () => {
  const directory = writeMtpCheckpoint('qwen3_5');
  editWeights(directory, (name) => (name === 'mtp.fc.weight' ? null : undefined));
  const { runner, description } = loadModel(directory);
  expect(runner.limits.maxModelDraftLength).toBe(0);
  expect(description.notes.join()).toMatch(/The MTP head is not used: .* has no tensor mtp\.fc\.weight/);
});

test('a head that leaves no room for the KV cache is skipped with a note', () => {
  const directory = writeMtpCheckpoint('qwen3_5', { num_hidden_layers: 2 });
  const { runner: plain, description: plainDescription } = loadModel(directory, { speculation: false, kvTokens: 128 });
  const { runner, description } = loadModel(directory, {
    kvTokens: undefined,
    kvMemoryBytes: plainDescription.kvBytes,
  });
  expect(runner.limits).toEqual(plain.limits);
  expect(description.notes.join()).toMatch(/The MTP head is not used: --kv-memory is/);
});

test('the head reuses the large weights of the decoder graph', () => {
  const { graph, draftGraph } = loadModel(writeMtpCheckpoint('qwen3_5', { vocab_size: 4096 })).runner.model.graph;
  const getLargestBytes = ({ constants }) =>
    Math.max(...constants.map(({ type, shape }) => getTensorBytes(type, shape)));
  // The bf16 LM head, and its int4 copy with a scale for each 32 weights.
  expect(getLargestBytes(graph)).toBeGreaterThanOrEqual(4096 * 64 * 2);
  expect(getLargestBytes(draftGraph.graph)).toBeLessThan(4096 * 64);
});

test('a quantized checkpoint drafts with its 16-bit head', () => {
  const source = getQuantizedDirectory('qwen3_5_moe.ct-fp8-channel');
  const directory = createTempDirectory();
  const config = { ...JSON.parse(readFileSync(join(source, 'config.json'), 'utf8')), mtp_num_hidden_layers: 1 };
  writeRandomCheckpoint(directory, config);
  editWeights(directory, (name) => (name.startsWith('mtp.') ? undefined : null));
  const listEntries = (path, file) => Array.from(openSafetensors(path).keys(), (name) => [name, file]);
  const weightMap = [...listEntries(directory, 'mtp.safetensors'), ...listEntries(source, 'main.safetensors')];
  renameSync(join(directory, WEIGHTS_FILE), join(directory, 'mtp.safetensors'));
  copyFileSync(join(source, WEIGHTS_FILE), join(directory, 'main.safetensors'));
  writeFileSync(join(directory, SHARD_INDEX_FILE), JSON.stringify({ weight_map: Object.fromEntries(weightMap) }));
  const { runner } = loadModel(directory);
  runStep(runner, {
    pageCopies: [],
    sequences: [scheduleDraft(runner.limits, createPageAllocator(runner)(8), 5, 0, 3)],
  });
  expect(new Set(runner.readDraftTokens()).size).toBe(3);
});

test('a draft that does not follow exactly one token is rejected', () => {
  const { runner } = loadModel(writeMtpCheckpoint('qwen3_5'));
  const sequence = scheduleDraft(runner.limits, createPageAllocator(runner)(8), 5, 0, 3);
  expect(() => runner.submit({ pageCopies: [], sequences: [{ ...sequence, modelDraftLength: 2 }] })).toThrow(
    'modelDraftLength is 2 for 4 tokens, expected 3 and at most 4',
  );
});

/**
 * With small branches, the model mostly predicts from the current token's embedding. A head that passes the embedding
 * through, and has the model's final norm, then mostly agrees with it.
 */
function writePredictableCheckpoint() {
  const directory = writeMtpCheckpoint('qwen3_5', { num_hidden_layers: 8, tie_word_embeddings: false });
  editWeights(directory, (name, values, [rowCount, columnCount]) => {
    if (/(o_proj|out_proj|down_proj)/.test(name)) values.set(values.map((value) => value / 256));
    if (/^(model\.norm|mtp\.norm|mtp\.pre_fc_norm_embedding)\./.test(name)) values.fill(0);
    if (name !== 'mtp.fc.weight') return;
    values.fill(0);
    for (let row = 0; row < rowCount; row++) values[row * columnCount + row] = 1;
  });
  return directory;
}

test('the engine accepts most drafts of a good head, and generates the same tokens without it', async () => {
  const directory = writePredictableCheckpoint();
  const generate = async (speculation) => {
    const { runner } = loadModel(directory, { speculation });
    const counts = { stepCount: 0, modelDraftCount: 0 };
    const submit = (input) => {
      counts.stepCount++;
      for (const { modelDraftLength = 0 } of input.sequences) counts.modelDraftCount += modelDraftLength;
      runner.submit(input);
    };
    const engine = startLocalEngine({ ...runner, submit, close() {} }, { speculation });
    const outputs = [];
    // Later prompts resume from the cache.
    for (const [index, sampling] of [{}, {}, { temperature: 0.1, seed: 1 }].entries()) {
      const request = createEngineRequest(TOKENS.subarray(0, 20 + 10 * index), { maxTokens: 20, sampling });
      outputs.push((await trackRequest(engine, request).done).tokens);
    }
    await engine.close();
    return { outputs, ...counts };
  };
  const [expected, actual] = [await generate(false), await generate(true)];
  expect(actual.outputs).toEqual(expected.outputs);
  expect(actual.modelDraftCount).toBeGreaterThan(20);
  expect(actual.stepCount).toBeLessThan(0.6 * expected.stepCount);
});

// A corrupt checkpoint must either load with every tensor inside its file, or be rejected with a one-line `SetupError`.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { writeSafetensors } from '../../../bench/support/model/random-checkpoint.ts';
import { SetupError } from '../../../src/common/errors.ts';
import { readGenerationDefaults } from '../../../src/model/generation-defaults.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { openSafetensors } from '../../../src/model/weights/safetensors.ts';
import { getTensorBytes } from '../../../src/model/weights/tensor-bytes.ts';
import { sampleSweep } from '../../support/sweep.ts';
import {
  createTempDirectory,
  EXTENDED_TINY_MODELS,
  MOE_TINY_MODELS,
  QWEN4_TINY_MODELS,
  TINY_MODELS,
  writeTinyCheckpoint,
} from '../../support/tiny-models.ts';

const NUMBERS = [0, -1, 1, 2, 3, 0.5, 4096, 2 ** 31, 2 ** 32, 2 ** 53 - 1, 2 ** 53, 1e308];
const STRINGS = ['', 'F32', 'BF16', 'I8', '__proto__', 'constructor', 'toString', 'a\nb', 'linear', 'yarn', 'llama3'];
const edgeCaseValue = fc.oneof(
  fc.constantFrom(undefined, null, true, [], {}, { toString: 1 }, ...STRINGS),
  fc.constantFrom(...NUMBERS),
  fc.array(fc.constantFrom(...NUMBERS), { maxLength: 3 }),
  fc.jsonValue({ maxDepth: 2 }),
);

const listPaths = (value) =>
  Object.entries(value ?? {}).flatMap(([key, item]) => [
    [key],
    ...(typeof item === 'object' ? listPaths(item).map((path) => [key, ...path]) : []),
  ]);

/** The JSON text of `document` with a few of its values replaced or removed. */
const mutateJson = (document) =>
  fc
    .array(fc.tuple(fc.constantFrom(...listPaths(document)), edgeCaseValue), { minLength: 1, maxLength: 2 })
    .map((edits) => {
      const copy = structuredClone(document);
      for (const [path, value] of edits.toSorted(([a], [b]) => b.length - a.length)) {
        path.slice(0, -1).reduce((parent, key) => parent[key], copy)[path.at(-1)] = value;
      }
      return Buffer.from(JSON.stringify(copy));
    });

const flipBit = (bytes) =>
  fc
    .tuple(fc.nat(bytes.length - 1), fc.nat(7))
    .map(([byteIndex, bit]) => bytes.map((byte, i) => byte ^ ((i === byteIndex) << bit)));

async function fuzzFile(path, contents, numRuns, load) {
  const outcomes = new Set();
  const property = fc.property(contents, (bytes) => {
    writeFileSync(path, bytes);
    try {
      load();
      outcomes.add('loaded');
    } catch (error) {
      if (!(error instanceof SetupError) || error.message.includes('\n')) throw error;
      outcomes.add('rejected');
    }
  });
  await fc.assert(property, { seed: 8, numRuns: numRuns * (process.env.FUZZ_SCALE ?? 1) });
  expect([...outcomes].sort()).toEqual(['loaded', 'rejected']);
}

test('a corrupt safetensors file loads or is rejected', async () => {
  const directory = createTempDirectory();
  const path = join(directory, 'model.safetensors');
  const createTensor = (name, type, shape) => ({
    name,
    type,
    shape,
    read: () => new Uint8Array(getTensorBytes(type, shape)),
  });
  writeSafetensors(path, [
    createTensor('a', 'f32', [2, 3]),
    createTensor('b', 'bf16', [4]),
    createTensor('c', 'f16', []),
  ]);
  const validFile = readFileSync(path);
  const dataStart = 8 + validFile.readUInt32LE();
  const replaceHeader = (json) =>
    Buffer.concat([Buffer.from(BigUint64Array.of(BigInt(json.length)).buffer), json, validFile.subarray(dataStart)]);
  const files = fc.oneof(
    flipBit(validFile),
    mutateJson(JSON.parse(validFile.subarray(8, dataStart))).map(replaceHeader),
  );
  await fuzzFile(path, files, 1000, () => {
    const readable = [...openSafetensors(directory).values()].filter((tensor) => tensor.read);
    for (const { type, shape, read } of readable) expect(read()).toHaveLength(getTensorBytes(type, shape));
  });
});

test.each(
  sampleSweep(Object.entries({ ...TINY_MODELS, ...EXTENDED_TINY_MODELS, ...MOE_TINY_MODELS, ...QWEN4_TINY_MODELS }), 4),
)('a corrupt config.json of %s loads or is rejected', async (name, config) => {
  const directory = writeTinyCheckpoint(name);
  const path = join(directory, 'config.json');
  const files = fc.oneof({ arbitrary: mutateJson(config), weight: 5 }, flipBit(readFileSync(path)));
  await fuzzFile(path, files, 150, () => [readModelSpec(directory), readGenerationDefaults(directory)]);
});

test('a corrupt shard index loads or is rejected', async () => {
  const directory = writeTinyCheckpoint('mistral');
  const path = join(directory, 'model.safetensors.index.json');
  await fuzzFile(path, mutateJson(JSON.parse(readFileSync(path))), 150, () => readModelSpec(directory));
});

test('a corrupt generation_config.json loads or is rejected', async () => {
  const directory = writeTinyCheckpoint('llama');
  const config = { eos_token_id: [1, 2], do_sample: true, temperature: 0.7, top_p: 0.9, top_k: 20, min_p: 0.1 };
  await fuzzFile(join(directory, 'generation_config.json'), mutateJson(config), 200, () =>
    readGenerationDefaults(directory),
  );
});

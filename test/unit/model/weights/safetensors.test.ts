import { copyFileSync, readdirSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { openSafetensors } from '../../../../src/model/weights/safetensors.ts';
import { getSetupErrorMessage } from '../../../support/setup-error.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../../support/tiny-models.ts';

const createEntry = (dtype, shape, ...offsets) => ({ dtype, shape, data_offsets: offsets });

function createSafetensorsBytes(header, dataBytes) {
  const json = Buffer.from(typeof header === 'string' ? header : JSON.stringify(header));
  const data = Uint8Array.from({ length: dataBytes }, (_, index) => index);
  return Buffer.concat([new Uint8Array(BigUint64Array.of(BigInt(json.length)).buffer), json, data]);
}

function createDirectoryWithFile(bytes, file = 'model.safetensors') {
  const directory = createTempDirectory();
  writeFileSync(join(directory, file), bytes);
  return directory;
}

const VALID_FILE = createSafetensorsBytes(
  {
    late: createEntry('F16', [1, 2], 7, 11),
    __metadata__: {},
    mask: createEntry('BOOL', [3], 0, 3),
    one: createEntry('F32', [], 3, 7),
  },
  11,
);

test('tensors are read from their own offsets, and tensors of other dtypes are tolerated', () => {
  const tensors = openSafetensors(createDirectoryWithFile(VALID_FILE));
  expect(tensors.get('late')).toMatchObject({ type: 'f16', shape: [1, 2] });
  expect(tensors.get('late').read()).toEqual(Uint8Array.of(7, 8, 9, 10));
  expect(tensors.get('one').read()).toEqual(Uint8Array.of(3, 4, 5, 6));
  expect(tensors.get('mask')).toEqual({ name: 'mask', unsupportedType: 'BOOL' });
});

test('a file truncated at any byte is rejected, even after it was opened', async () => {
  const directory = createDirectoryWithFile(VALID_FILE);
  const late = openSafetensors(directory).get('late');
  for (let length = VALID_FILE.length - 1; length >= 0; length--) {
    truncateSync(join(directory, 'model.safetensors'), length);
    expect(await getSetupErrorMessage(() => openSafetensors(directory))).toContain(`truncated: ${length} bytes`);
    expect(await getSetupErrorMessage(late.read)).toContain('truncated');
  }
});

test.each([
  ['an LFS pointer', 'version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n', /git lfs pull/],
  ['a web page', '<!doctype html><title>Sign in</title>', /not a safetensors file/],
  ['a file of zeros', Buffer.alloc(64), /not a safetensors file/],
  ['a header that is not JSON', createSafetensorsBytes('{"a":\n\nx', 0), /header of .* not valid JSON/],
  ['a header that is a list', createSafetensorsBytes('[]', 0), /must hold a JSON object/],
  ['a null entry', createSafetensorsBytes({ a: null }, 0), /tensor a has no valid/],
  ['a negative size', createSafetensorsBytes({ a: createEntry('F32', [-1, -1], 0, 4) }, 4), /tensor a has no valid/],
  ['reversed offsets', createSafetensorsBytes({ a: createEntry('F32', [1], 4, 0) }, 4), /tensor a has no valid/],
  [
    'a shape too large for its bytes',
    createSafetensorsBytes({ a: createEntry('BF16', [3], 0, 4) }, 4),
    /4 bytes, but BF16 \[3\] takes 6/,
  ],
  [
    'an overlap',
    createSafetensorsBytes({ a: createEntry('F32', [1], 0, 4), b: createEntry('F32', [1], 2, 6) }, 6),
    /tensor b starts at offset 2, expected 4/,
  ],
  ['a gap', createSafetensorsBytes({ a: createEntry('F32', [1], 4, 8) }, 8), /tensor a starts at offset 4, expected 0/],
  ['trailing bytes', createSafetensorsBytes({ a: createEntry('F32', [1], 0, 4) }, 9), /5 bytes follow/],
])('%s is rejected', async (_, bytes, message) => {
  expect(await getSetupErrorMessage(() => openSafetensors(createDirectoryWithFile(bytes)))).toMatch(message);
});

test.each([
  ['pytorch_model.bin', '', /has no model\.safetensors.* are pickled.* save_pretrained/],
  ['model.safetensors.index.json', '{}', /has no weight_map/],
  [
    'model.safetensors.index.json',
    '{"weight_map":{"a":"../a.safetensors"}}',
    /not a safetensors file in the same directory/,
  ],
])('a directory with only %s containing %j is rejected', async (file, text, message) => {
  expect(await getSetupErrorMessage(() => openSafetensors(createDirectoryWithFile(text, file)))).toMatch(message);
});

test('a duplicate or missing shard is reported', async () => {
  const directory = writeTinyCheckpoint('mistral');
  const shards = readdirSync(directory).filter((file) => file.endsWith('.safetensors'));
  const [first, second] = shards.map((file) => join(directory, file));
  copyFileSync(first, second);
  expect(await getSetupErrorMessage(() => openSafetensors(directory))).toContain('in two shards');
  rmSync(second);
  expect(await getSetupErrorMessage(() => openSafetensors(directory))).toBe(`${second} is missing.`);
});

import { rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { expect, onTestFinished, test } from 'vitest';
import { readJsonFile } from '../../../src/common/json/json-file.ts';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { DEFAULT_MODEL, locateModel } from '../../../src/model/locate-model.ts';
import { getSetupErrorMessage } from '../../support/setup-error.ts';
import { createTempDirectory, writeTinyCheckpoint } from '../../support/tiny-models.ts';

const directory = writeTinyCheckpoint('gpt2');
const name = basename(directory);
const locateOffline = (nameOrPath, env) =>
  locateModel(nameOrPath, { env: { HF_HUB_OFFLINE: '1', HF_HOME: createTempDirectory(), ...env } });

test('a directory is found by its path, or relative to INIT_CWD', async () => {
  expect(await locateOffline(`${directory}/`)).toEqual({ name, directory });
  expect(await locateOffline(`./${name}`, { INIT_CWD: dirname(directory) })).toEqual({ name, directory });
});

test('a directory in models/ is found by its name', async () => {
  const link = resolvePackagePath(`models/${name}`);
  symlinkSync(directory, link);
  onTestFinished(() => rmSync(link));
  expect(await locateOffline(name)).toEqual({ name, directory: link });
});

test('each catalog name resolves, case-insensitively, to a Hub id', async () => {
  const catalog = readJsonFile(resolvePackagePath('models/catalogue.json'));
  expect(Object.values(catalog)).toContain(DEFAULT_MODEL);
  for (const [catalogName, id] of Object.entries(catalog)) {
    expect(await getSetupErrorMessage(() => locateOffline(catalogName.toUpperCase()))).toContain(
      `${id} is not fully cached in`,
    );
  }
});

test.each([
  [['adapter_config.json', 'adapter_model.safetensors', 'tokenizer.json'], /PEFT adapter\. Merge it/],
  [['model-Q4_K_M.gguf'], /GGUF is not supported/],
  [['params.json', 'consolidated.safetensors'], /Mistral's or Meta's own format/],
  [['checkpoint-500', 'runs'], /Pass one of its checkpoint-N subdirectories/],
  [['model.safetensors', 'pytorch_model.bin'], /has no config\.json\. Copy it from the original model/],
])('the error for a directory with only %j names the remedy', async (fileNames, message) => {
  const otherDirectory = createTempDirectory();
  for (const fileName of fileNames) writeFileSync(join(otherDirectory, fileName), '');
  expect(await getSetupErrorMessage(() => locateOffline(otherDirectory))).toMatch(message);
});

test.each([
  ['an empty name', '', /is empty/],
  ['an unknown name', 'smolm', /"smolm" is not a directory, a Hub id \(owner\/name\) or one of: smollm2-135m/],
  ['a missing directory', '../no/such', /is not a directory/],
  ['an empty directory', createTempDirectory(), /has no config\.json/],
  ['a file', join(directory, 'model.safetensors'), /is a file\. Pass the directory/],
])('%s is rejected', async (_, nameOrPath, message) => {
  expect(await getSetupErrorMessage(() => locateOffline(nameOrPath))).toMatch(message);
});

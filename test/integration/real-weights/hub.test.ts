import { readdirSync } from 'node:fs';
import { expect, test } from 'vitest';
import { readGenerationDefaults } from '../../../src/model/generation-defaults.ts';
import { DEFAULT_MODEL, locateModel } from '../../../src/model/locate-model.ts';
import { readModelSpec } from '../../../src/model/read-model-spec.ts';
import { IS_FULL_SWEEP } from '../../support/sweep.ts';
import { createTempDirectory } from '../../support/tiny-models.ts';

test('the default model downloads into an empty cache, and is then found offline', async () => {
  const env = { ...process.env, HF_HOME: createTempDirectory(), HF_HUB_CACHE: '', HUGGINGFACE_HUB_CACHE: '' };
  let lastProgress;
  const model = await locateModel(DEFAULT_MODEL, { env, onProgress: (progress) => (lastProgress = progress) });

  expect(model.directory.startsWith(env.HF_HOME)).toBe(true);
  expect(lastProgress.totalBytes).toBeGreaterThan(269_000_000);
  expect(lastProgress.doneBytes).toBe(lastProgress.totalBytes);
  expect(readdirSync(model.directory).sort()).toEqual([
    'config.json',
    'generation_config.json',
    'model.safetensors',
    'special_tokens_map.json',
    'tokenizer.json',
    'tokenizer_config.json',
  ]);
  const spec = readModelSpec(model.directory);
  expect(spec.architecture).toBe('llama');
  expect(spec.layers[0].mixer).toMatchObject({ headCount: 9, kvHeadCount: 3, headSize: 64 });
  expect(readGenerationDefaults(model.directory)).toEqual({ eosTokenIds: [2] });
  expect(await locateModel('smollm2-135m', { env: { ...env, HF_HUB_OFFLINE: '1' } })).toEqual(model);
});

test.runIf(IS_FULL_SWEEP)("reads GPT-2's checkpoint, which has unprefixed tensor names and stored masks", async () => {
  const spec = readModelSpec((await locateModel('gpt2')).directory);
  expect(spec).toMatchObject({ architecture: 'gpt2', vocabularySize: 50_257, maxModelLength: 1024 });
  expect(spec.layers).toHaveLength(12);
});

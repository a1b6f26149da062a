import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, test } from 'vitest';
import { readGenerationDefaults } from '../../../src/model/generation-defaults.ts';
import { getSetupErrorMessage } from '../../support/setup-error.ts';
import { createTempDirectory } from '../../support/tiny-models.ts';

function readDefaults(config, generation) {
  const directory = createTempDirectory();
  writeFileSync(join(directory, 'config.json'), JSON.stringify(config));
  if (generation) writeFileSync(join(directory, 'generation_config.json'), JSON.stringify(generation));
  return readGenerationDefaults(directory);
}

test('generation_config.json overrides config.json, and the EOS token ids of both are merged', () => {
  const generation = { temperature: 0, top_p: 0.95, top_k: 20, min_p: 0.05, eos_token_id: [9, 0] };
  const config = { temperature: 1, repetition_penalty: 1.1, eos_token_id: [0, 4], text_config: { eos_token_id: 5 } };
  expect(readDefaults(config, generation)).toEqual({
    temperature: 0,
    topP: 0.95,
    topK: 20,
    minP: 0.05,
    repetitionPenalty: 1.1,
    eosTokenIds: [9, 0, 4, 5],
  });
});

test('unset parameters are omitted', () => {
  expect(readDefaults({ eos_token_id: 2 })).toStrictEqual({ eosTokenIds: [2] });
  expect(readDefaults({}, { top_p: null, top_k: -1, eos_token_id: null })).toStrictEqual({ topK: 0, eosTokenIds: [] });
});

test.each([
  ['temperature', '0.7'],
  ['top_p', 0],
  ['top_k', 1.5],
  ['min_p', 2],
  ['repetition_penalty', 0],
  ['eos_token_id', [1, -1]],
  ['suppress_tokens', ['<eos>']],
])('%s of %j is rejected', async (key, value) => {
  expect(await getSetupErrorMessage(() => readDefaults({}, { [key]: value }))).toContain(
    `generation_config.json: ${key} must be`,
  );
});

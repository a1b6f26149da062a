import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { writeRandomCheckpoint } from '../../bench/support/model/random-checkpoint.ts';
import { toFloat32 } from '../../src/model/weights/float-types.ts';
import { afterEachFile } from './file-hooks.ts';

export const readFixture = (name) =>
  JSON.parse(readFileSync(new URL(`../fixtures/${name}.json`, import.meta.url), 'utf8'));

/** test/support/oracles/record_logits.py reads these fixtures too. Run it after changing them. */
const BASE_CHECKPOINTS = readFixture('logits/checkpoints');
const EXTENDED_CHECKPOINTS = readFixture('logits/extended-checkpoints');
const MOE_CHECKPOINTS = readFixture('logits/moe-checkpoints');
const QWEN4_CHECKPOINTS = readFixture('logits/qwen4-checkpoints');
const CHECKPOINTS = { ...QWEN4_CHECKPOINTS, ...MOE_CHECKPOINTS, ...BASE_CHECKPOINTS, ...EXTENDED_CHECKPOINTS };

const getConfigs = (checkpoints) =>
  Object.fromEntries(Object.entries(checkpoints).map(([name, { config }]) => [name, config]));

/** A config.json for each architecture that needs only Llama's and GPT-2's operators, by name. */
export const TINY_MODELS = getConfigs(BASE_CHECKPOINTS);

/** The same for those that need more, such as recurrent layers, output gates, several head shapes or partial RoPE. */
export const EXTENDED_TINY_MODELS = getConfigs(EXTENDED_CHECKPOINTS);

/** The same for the mixture-of-experts architectures. */
export const MOE_TINY_MODELS = getConfigs(MOE_CHECKPOINTS);

/** The same for Qwen4, whose recorded sequences exceed the budget of its sparse attention. */
export const QWEN4_TINY_MODELS = getConfigs(QWEN4_CHECKPOINTS);

const tempDirectories = [];
afterEachFile(() => {
  for (const directory of tempDirectories.splice(0)) rmSync(directory, { recursive: true, force: true });
});

/** Creates an empty directory that is removed when the test file ends. */
export function createTempDirectory() {
  tempDirectories.push(mkdtempSync(join(tmpdir(), 'reprise-test-')));
  return tempDirectories.at(-1);
}

/** Writes a fresh copy of a tiny model, which the caller may modify, and returns its directory. */
export function writeTinyCheckpoint(name, overrides) {
  const directory = createTempDirectory();
  writeRandomCheckpoint(directory, { ...CHECKPOINTS[name].config, ...overrides }, CHECKPOINTS[name].options);
  return directory;
}

/** `writeTinyCheckpoint` for a Qwen model with a random MTP head. Its other weights are unchanged. */
export function writeMtpCheckpoint(name, overrides) {
  const directory = createTempDirectory();
  const config = structuredClone(CHECKPOINTS[name].config);
  Object.assign(config.text_config ?? config, { mtp_num_hidden_layers: 1 }, overrides);
  writeRandomCheckpoint(directory, config, CHECKPOINTS[name].options);
  return directory;
}

/** transformers' f32 logits: `logits[i]` predicts the token after `tokens[positions[i]]`. */
export function readRecordedLogits(name) {
  const { tokens, positions, logits } = readFixture(`logits/${name}`);
  const decodeRow = (row) => toFloat32('f32', new Uint8Array(Buffer.from(row, 'base64')));
  return { tokens: Int32Array.from(tokens), positions, logits: logits.map(decodeRow) };
}

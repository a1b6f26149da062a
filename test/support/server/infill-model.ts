import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { writeTinyCheckpoint } from '../tiny-models.ts';

const INFILL_TOKENS = ['<|fim_prefix|>', '<|fim_suffix|>', '<|fim_middle|>', '<|repo_name|>', '<|file_sep|>'];
const FIRST_INFILL_TOKEN = 259;
export const FILE_SEPARATOR_TOKEN = FIRST_INFILL_TOKEN + INFILL_TOKENS.indexOf('<|file_sep|>');

/** Writes a tiny model with Qwen's fill-in-the-middle tokens, which are not `special`, and returns its directory. */
export function writeInfillCheckpoint() {
  const directory = writeTinyCheckpoint('llama');
  const path = join(directory, 'tokenizer.json');
  const json = JSON.parse(readFileSync(path, 'utf8'));
  json.added_tokens.push(...INFILL_TOKENS.map((content, index) => ({ id: FIRST_INFILL_TOKEN + index, content })));
  writeFileSync(path, JSON.stringify(json));
  return directory;
}

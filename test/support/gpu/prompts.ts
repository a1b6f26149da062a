// Prompts of natural text, as token ids, so that their lengths are exact.
import { readFileSync } from 'node:fs';
import { resolvePackagePath } from '../../../src/common/package-path.ts';
import { loadTokenizer } from '../../../src/tokenizer/tokenizer-client.ts';
import { modelDirectory } from './settings.ts';

const readText = (path) => readFileSync(resolvePackagePath(path), 'utf8');

/** Reference outputs from transformers for the default model. */
export const RECORDED = JSON.parse(readText('test/fixtures/real/SmolLM2-135M-Instruct.json'));

const tokenizer = await loadTokenizer(modelDirectory);
const text = `${readText('test/support/gpu/passage.txt')}\n${RECORDED.drift.text}\n\n`;
const [firstToken, ...otherTokens] = await tokenizer.encodeText(text, { addSpecialTokens: true }, '');
await tokenizer.close();

/**
 * `length` tokens: the text's first, which may be a BOS token, then those from `offset`. The text repeats after about
 * 1,000 tokens, so predicting the end of a longer prompt takes attention over that distance.
 */
export function createPrompt(offset, length) {
  const rest = Array.from({ length: length - 1 }, (_, index) => otherTokens[(offset + index) % otherTokens.length]);
  return [firstToken, ...rest];
}

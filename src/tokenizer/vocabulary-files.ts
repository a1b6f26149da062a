import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { readJsonFile, readTextFile } from '../common/json/json-file.ts';
import { listExtraSpecialTokens } from './encoding/added-tokens.ts';
import { GPT2_PATTERN, QWEN2_PATTERN, QWEN3_5_PATTERN } from './encoding/byte-level.ts';
import type { TokenizerConfig, TokenizerJson } from './encoding/tokenizer-json.ts';

/** Each entry matches a `tokenizer_class`, or a `model_type` that has that class by default. */
const PIPELINES = [
  { namePattern: /^qwen(?:3_5|4)/i, Regex: QWEN3_5_PATTERN, normalizer: { type: 'NFC' } },
  { namePattern: /^qwen/i, Regex: QWEN2_PATTERN, normalizer: { type: 'NFC' } },
  { namePattern: /^gpt2/i, Regex: GPT2_PATTERN, normalizer: null },
];
const DEFAULT_SPECIAL_TOKEN = '<|endoftext|>';

/**
 * Builds the tokenizer.json of a tokenizer that was saved as vocab.json and merges.txt, as the slow classes of
 * transformers 4 save it. Returns undefined if the files are missing, or if the class's pipeline is unknown.
 */
export function convertVocabularyFiles(
  directory: string,
  config: TokenizerConfig,
  modelType: string,
): TokenizerJson | undefined {
  // transformers knows that checkpoints of these types name the wrong class.
  const name = /^qwen(?:2|3_5|4)/.test(modelType) ? modelType : String(config.tokenizer_class ?? modelType);
  const pipeline = PIPELINES.find(({ namePattern }) => namePattern.test(name));
  const [vocabularyPath, mergesPath] = [join(directory, 'vocab.json'), join(directory, 'merges.txt')];
  if (!pipeline || !existsSync(vocabularyPath) || !existsSync(mergesPath)) return undefined;
  const vocab = readJsonFile(vocabularyPath) as Record<string, number>;
  const merges = readTextFile(mergesPath)
    .split(/\r?\n/)
    .filter((line) => line !== '' && !line.startsWith('#version'));
  const addedIds = readJsonFile(join(directory, 'added_tokens.json'), { optional: true }) as Record<string, number>;
  const specialContents = new Set(listExtraSpecialTokens(config));
  const addedTokens = Object.entries(addedIds).map(([content, id]) => {
    const special = specialContents.has(content);
    return { id, content, special, normalized: !special };
  });
  const specialId = vocab[DEFAULT_SPECIAL_TOKEN];
  const { Regex, normalizer } = pipeline;
  const splits = Regex === GPT2_PATTERN ? [] : [{ type: 'Split', pattern: { Regex }, behavior: 'Isolated' }];
  return {
    added_tokens: [
      ...addedTokens,
      ...(specialId === undefined ? [] : [{ id: specialId, content: DEFAULT_SPECIAL_TOKEN, special: true }]),
    ],
    normalizer,
    pre_tokenizer: {
      type: 'Sequence',
      pretokenizers: [...splits, { type: 'ByteLevel', use_regex: splits.length === 0 }],
    },
    model: { vocab, merges },
  };
}

import { BYTE_FALLBACK_TOKEN, parseMerge, type TokenizerFiles, type TokenizerJson } from './tokenizer-json.ts';

/**
 * Removes the tokens that have no embedding row, so that their text is encoded with the tokens that remain.
 * Gemma 3 1B has one, `<image_soft_token>`.
 */
export function limitVocabulary({ json, config }: TokenizerFiles, vocabularySize = Infinity): TokenizerFiles {
  const configured = Object.entries(config.added_tokens_decoder ?? {}).filter(([id]) => Number(id) < vocabularySize);
  return {
    json: {
      ...json,
      added_tokens: json.added_tokens?.filter(({ id }) => id < vocabularySize),
      model: json.model?.merges ? limitModel(json.model, vocabularySize) : json.model,
    },
    config: { ...config, added_tokens_decoder: Object.fromEntries(configured) },
  };
}

function limitModel(model: TokenizerJson['model'], vocabularySize: number): TokenizerJson['model'] {
  // A byte token has no replacement. It stays, and the engine rejects the prompts that contain it.
  const isByte = (token: string) => (model.byte_fallback ? BYTE_FALLBACK_TOKEN.test(token) : token.length === 1);
  const removed = new Set<string>();
  for (const token in model.vocab) if (model.vocab[token]! >= vocabularySize && !isByte(token)) removed.add(token);
  if (removed.size === 0) return model;
  return {
    ...model,
    vocab: Object.fromEntries(Object.entries(model.vocab).filter(([token]) => !removed.has(token))),
    merges: model.merges.filter((merge) => {
      const [left, right] = parseMerge(merge);
      return !removed.has(left) && !removed.has(right) && !removed.has(left + right);
    }),
  };
}

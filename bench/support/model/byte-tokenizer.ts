import type { JsonObject } from '../../../src/common/json/json-file.ts';

const CONTROL_TOKENS = ['<|endoftext|>', '<|im_start|>', '<|im_end|>'];

const CHATML_TEMPLATE =
  "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}" +
  "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}";

/**
 * Creates tokenizer files that encode byte `b` as token `b`, with ChatML's control tokens from 256.
 * Text never encodes to the ids after those, but each decodes to a word (" w300"), so every sampled token is visible.
 */
export function createByteTokenizerFiles(vocabularySize: number): Record<string, JsonObject> {
  const tokens = [...createByteLevelAlphabet(), ...CONTROL_TOKENS];
  if (vocabularySize < tokens.length)
    throw new RangeError(`vocabularySize must be at least ${tokens.length}, got ${vocabularySize}.`);
  while (tokens.length < vocabularySize) tokens.push(`${tokens[0x20]}w${tokens.length}`);
  const byteLevel = { type: 'ByteLevel', add_prefix_space: false, trim_offsets: false, use_regex: true };
  const addedTokenOptions = { single_word: false, lstrip: false, rstrip: false, normalized: false, special: true };
  return {
    'tokenizer.json': {
      version: '1.0',
      added_tokens: CONTROL_TOKENS.map((content) => ({ id: tokens.indexOf(content), content, ...addedTokenOptions })),
      normalizer: null,
      pre_tokenizer: byteLevel,
      post_processor: null,
      decoder: byteLevel,
      model: { type: 'BPE', vocab: Object.fromEntries(tokens.map((token, id) => [token, id])), merges: [] },
    },
    'tokenizer_config.json': {
      tokenizer_class: 'PreTrainedTokenizerFast',
      eos_token: '<|im_end|>',
      chat_template: CHATML_TEMPLATE,
    },
    'generation_config.json': { eos_token_id: tokens.indexOf('<|im_end|>') },
  };
}

/** Printable Latin-1 bytes map to themselves. The others map to code points from 256, in order. */
function createByteLevelAlphabet(): string[] {
  let nextCodePoint = 256;
  return Array.from({ length: 256 }, (_, byte) => {
    const character = String.fromCharCode(byte);
    return /[\p{C}\p{Z}]/u.test(character) ? String.fromCharCode(nextCodePoint++) : character;
  });
}

import { METASPACE } from './pre-tokenizer.ts';
import { getPrependScheme } from './sentence-piece.ts';
import { flattenStages, type PipelineStage, type TokenizerFiles, type TokenizerJson } from './tokenizer-json.ts';

/** transformers loads the tokenizer.json of these model types as written, whatever `tokenizer_class` says. */
const GENERIC_MODEL_TYPE_PATTERN = /^(?:mistral|ministral|phi3|granite)/;

/**
 * Applies an `add_prefix_space` in tokenizer_config.json that contradicts tokenizer.json, for the tokenizer classes that
 * read it.
 */
export function applyPrefixSpaceSetting({ json, config }: TokenizerFiles, modelType: string): TokenizerJson {
  const { add_prefix_space: addsSpace, tokenizer_class: className } = config;
  if (typeof addsSpace !== 'boolean' || GENERIC_MODEL_TYPE_PATTERN.test(modelType)) return json;
  const stages = flattenStages(json.pre_tokenizer);
  if (stages.some(({ type }) => type === 'ByteLevel')) {
    if (!/^(?:GPT2|Qwen2|Qwen3_5)Tokenizer/.test(String(className))) return json;
    const pretokenizers = stages.map((stage) =>
      stage.type === 'ByteLevel' ? { ...stage, add_prefix_space: addsSpace } : stage,
    );
    return { ...json, pre_tokenizer: { type: 'Sequence', pretokenizers } };
  }
  const hasPrefix = [...flattenStages(json.normalizer), ...stages].some(
    (stage) => stage.type === 'Prepend' || (stage.type === 'Metaspace' && getPrependScheme(stage) !== 'never'),
  );
  if (hasPrefix === addsSpace || !/^LlamaTokenizer/.test(String(className))) return json;
  const prependScheme = addsSpace ? (config.legacy ? 'always' : 'first') : 'never';
  const metaspace: PipelineStage = {
    type: 'Metaspace',
    replacement: METASPACE,
    prepend_scheme: prependScheme,
    split: false,
  };
  return { ...json, normalizer: null, pre_tokenizer: metaspace, decoder: metaspace };
}

import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { SetupError } from '../common/errors.ts';
import { readJsonFile, readTextFile } from '../common/json/json-file.ts';
import { applyPrefixSpaceSetting } from './encoding/prefix-space.ts';
import type { TokenizerConfig, TokenizerFiles, TokenizerJson } from './encoding/tokenizer-json.ts';
import { convertVocabularyFiles } from './vocabulary-files.ts';

/** Jinja sources by name. A chat with tools uses `tool_use` if it exists, and any other chat uses `default`. */
export type TemplateSources = ReadonlyMap<string, string>;

export interface TokenizerAndTemplateFiles extends TokenizerFiles {
  readonly templates: TemplateSources;
}

export function readTokenizerFiles(directory: string, chatTemplatePath?: string): TokenizerAndTemplateFiles {
  const readOptionalFile = (name: string) => readJsonFile(join(directory, name), { optional: true });
  const [ownConfig, specialTokens] = [
    readOptionalFile('tokenizer_config.json'),
    readOptionalFile('special_tokens_map.json'),
  ];
  // As in transformers, special_tokens_map.json takes precedence unless the config has added_tokens_decoder.
  const config: TokenizerConfig = ownConfig.added_tokens_decoder
    ? { ...specialTokens, ...ownConfig }
    : { ...ownConfig, ...specialTokens };
  const modelType = String(readOptionalFile('config.json').model_type);
  const json = readTokenizerJson(directory, config, modelType);
  return {
    json: applyPrefixSpaceSetting({ json, config }, modelType),
    config,
    templates: readTemplates(directory, config, chatTemplatePath),
  };
}

function readTokenizerJson(directory: string, config: TokenizerConfig, modelType: string): TokenizerJson {
  const path = join(directory, 'tokenizer.json');
  if (existsSync(path)) return readJsonFile(path) as unknown as TokenizerJson;
  const converted = convertVocabularyFiles(directory, config, modelType);
  if (converted) return converted;
  throw new SetupError(
    `${path} is missing. Copy it from the base model, or load the tokenizer with AutoTokenizer and call save_pretrained().`,
  );
}

function readTemplates(directory: string, config: TokenizerConfig, overridePath?: string): TemplateSources {
  if (overridePath !== undefined) return new Map([['default', readTextFile(overridePath)]]);
  const files = Object.entries({
    default: join(directory, 'chat_template.jinja'),
    tool_use: join(directory, 'additional_chat_templates', 'tool_use.jinja'),
  }).filter(([, path]) => existsSync(path));
  if (files.length > 0) return new Map(files.map(([name, path]) => [name, readTextFile(path)]));
  // Older multimodal checkpoints keep the template in their processor's file.
  const processorConfig: TokenizerConfig = readJsonFile(join(directory, 'chat_template.json'), { optional: true });
  const configuredTemplates = config.chat_template ?? processorConfig.chat_template ?? [];
  return new Map(
    typeof configuredTemplates === 'string'
      ? [['default', configuredTemplates]]
      : configuredTemplates.map(({ name, template }) => [name, template]),
  );
}

import { SetupError } from '../../common/errors.ts';

export interface TokenizerFiles {
  readonly json: TokenizerJson;
  readonly config: TokenizerConfig;
}

/** The parts of tokenizer.json that are read. */
export interface TokenizerJson {
  readonly added_tokens?: readonly AddedToken[];
  readonly normalizer?: PipelineStage | null;
  readonly pre_tokenizer?: PipelineStage | null;
  readonly post_processor?: PipelineStage | null;
  readonly decoder?: PipelineStage | null;
  readonly model: BpeJson;
}

export type Merge = [left: string, right: string];

interface BpeJson {
  readonly type?: string;
  readonly vocab: Readonly<Record<string, number>>;
  readonly merges: readonly (string | Merge)[];
  readonly byte_fallback?: boolean;
  readonly ignore_merges?: boolean;
  readonly continuing_subword_prefix?: string | null;
  readonly end_of_word_suffix?: string | null;
}

export interface AddedToken {
  readonly id: number;
  readonly content: string;
  readonly special?: boolean;
  readonly normalized?: boolean;
  readonly single_word?: boolean;
  readonly lstrip?: boolean;
  readonly rstrip?: boolean;
  /**
   * Not in the file: the id of `▁`, if this is a control token whose normalized content starts with that prefix. Such a
   * token matches only together with a space before it, or with the prefix that the normalizer adds to a segment.
   */
  readonly prefixSpaceId?: number;
  /** Not in the file: whether the normalizer replaces spaces before `lstrip` and `rstrip` could consume them. */
  readonly keepsSpaces?: boolean;
}

/** A normalizer, pre-tokenizer, post-processor or decoder. Its `type` decides which fields it has. */
export interface PipelineStage {
  readonly type: string;
  readonly normalizers?: readonly PipelineStage[];
  readonly pretokenizers?: readonly PipelineStage[];
  readonly processors?: readonly PipelineStage[];
  readonly decoders?: readonly PipelineStage[];
  readonly pattern?: { readonly String?: string; readonly Regex?: string };
  readonly behavior?: string;
  readonly invert?: boolean;
  readonly content?: string;
  readonly delimiter?: string;
  readonly prepend?: string;
  readonly replacement?: string;
  readonly prepend_scheme?: 'always' | 'first' | 'never';
  readonly split?: boolean;
  readonly add_prefix_space?: boolean;
  readonly use_regex?: boolean;
  readonly individual_digits?: boolean;
  readonly start?: number;
  readonly cls?: readonly [token: string, id: number];
  readonly sep?: readonly [token: string, id: number];
  readonly single?: readonly { readonly SpecialToken?: { readonly id: string } }[];
  readonly special_tokens?: Readonly<Record<string, { readonly ids: readonly number[] }>>;
}

/** tokenizer_config.json. Keys that end in `_token` name tokens, as a string or as `{ content }`. */
export interface TokenizerConfig {
  readonly chat_template?: string | readonly { readonly name: string; readonly template: string }[] | null;
  readonly added_tokens_decoder?: Readonly<Record<string, Omit<AddedToken, 'id'>>>;
  readonly [key: string]: unknown;
}

export const BYTE_FALLBACK_TOKEN = /^<0x[0-9A-F]{2}>$/;

/** Older files store a merge as one string, with a space between its two tokens. */
export function parseMerge(merge: string | Merge): Merge {
  return typeof merge === 'string' ? (merge.split(' ') as Merge) : merge;
}

/** The stages in order, with every `Sequence` expanded. */
export function flattenStages(stage: PipelineStage | null | undefined): PipelineStage[] {
  if (!stage) return [];
  const inner = stage.normalizers ?? stage.pretokenizers ?? stage.processors ?? stage.decoders;
  return inner ? inner.flatMap(flattenStages) : [stage];
}

export function createUnsupportedError(feature: string): SetupError {
  return new SetupError(`tokenizer.json uses ${feature}, which Reprise does not support.`);
}

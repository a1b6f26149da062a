import { SequenceNormalizer } from '@huggingface/tokenizers';
import { type Coroutine, runToCompletion } from '../../common/threads/time-slices.ts';
import { sortLongCombiningRuns } from './combining-marks.ts';
import type { SegmentPosition } from './pre-tokenizer.ts';
import { type AddedToken, createUnsupportedError, type PipelineStage } from './tokenizer-json.ts';

export type Normalizer = (text: string, position: SegmentPosition) => Coroutine<string>;

const UNICODE_FORMS = ['NFC', 'NFD', 'NFKC', 'NFKD'];
/** The library only approximates `Precompiled`, SentencePiece's character map. */
const SUPPORTED_TYPES = [...UNICODE_FORMS, 'Lowercase', 'Prepend', 'Replace', 'Strip', 'StripAccents'];
const CHARACTERS_PER_STEP = 8192;

export function createNormalizer(stages: readonly PipelineStage[]): Normalizer {
  const normalizers = stages.map(createStageNormalizer);
  return function* (text, position) {
    let normalized = text;
    for (const normalize of normalizers) normalized = yield* normalize(normalized, position);
    return normalized;
  };
}

/** `token` with the content that it matches in normalized text, and that it decodes to. */
export function normalizeToken(token: AddedToken, normalize: Normalizer): AddedToken {
  return token.normalized ? { ...token, content: runToCompletion(normalize(token.content, 'first')) } : token;
}

function createStageNormalizer(stage: PipelineStage): Normalizer {
  if (!SUPPORTED_TYPES.includes(stage.type)) throw createUnsupportedError(`the ${stage.type} normalizer`);
  // The library passes `content` to replaceAll, where `$` is special.
  const normalizers = [{ ...stage, content: stage.content?.split('$').join('$$') }] as never;
  const normalizer = new SequenceNormalizer({ type: 'Sequence', normalizers });
  const isUnicodeForm = UNICODE_FORMS.includes(stage.type);
  const sliceLength = stage.pattern?.String?.length === 1 ? CHARACTERS_PER_STEP : Infinity;
  return function* (text, position) {
    if (isUnicodeForm) return normalizer.normalize(yield* sortLongCombiningRuns(text));
    if (stage.type === 'Prepend' && position === 'continued') return text;
    let normalized = '';
    for (let start = 0; start < text.length; start += sliceLength) {
      if (start > 0) yield;
      normalized += normalizer.normalize(text.slice(start, start + sliceLength));
    }
    return normalized;
  };
}

import { isHighSurrogate } from '../../common/surrogates.ts';
import {
  type BoundaryPredicate,
  METASPACE,
  type PreTokenizer,
  packCodeUnitPair,
  replaceSpace,
} from './pre-tokenizer.ts';
import {
  applyTransforms,
  createMapTransform,
  createPrefixTransform,
  createSplitTransform,
  getSplitRule,
  type WordTransform,
} from './split-stages.ts';
import {
  BYTE_FALLBACK_TOKEN,
  createUnsupportedError,
  flattenStages,
  type Merge,
  type PipelineStage,
  type TokenizerJson,
} from './tokenizer-json.ts';

/** These only replace spaces with `METASPACE`, prepend one and split before one. */
const SPLITTABLE_PIPELINES = new Set(['Replace', 'Prepend + Replace', 'Metaspace']);

/**
 * SentencePiece-style BPE, as in Gemma and Mistral: the entire text is merged from its characters, with byte fallback
 * for those outside the vocabulary. No token can span two adjacent characters that no merge joins, so the text still
 * splits into short words.
 */
export function createSentencePiecePreTokenizer(
  json: TokenizerJson,
  merges: readonly Merge[],
  vocabulary: ReadonlyMap<string, number>,
): PreTokenizer {
  const normalizers = flattenStages(json.normalizer);
  // Gemma's Split runs when no space is left to split at.
  const stages = flattenStages(json.pre_tokenizer).filter(
    ({ pattern, invert }) => pattern?.String !== ' ' || invert || !normalizers.some(isSpaceReplacement),
  );
  // If Metaspace is the last stage, the spaces of a long word are replaced in blocks.
  const lastMetaspace = stages.at(-1)?.type === 'Metaspace' ? stages.at(-1) : undefined;
  const toVocabularyAlphabet = lastMetaspace ? replaceSpaces : (word: string) => word;
  const transforms = stages.flatMap((stage) => {
    if (stage.type !== 'Metaspace') return [createSplitTransform(getSplitRule(stage))];
    return [
      ...createMetaspaceTransforms(stage),
      ...(stage === lastMetaspace ? [] : [createMapTransform(replaceSpaces)]),
    ];
  });
  const mergedPairs = new Set<number>();
  for (const [left, right] of merges) {
    mergedPairs.add(
      packCodeUnitPair(replaceSpace(left.charCodeAt(left.length - 1)), replaceSpace(right.charCodeAt(0))),
    );
  }

  function isMergeBoundary(left: number, right: number): boolean {
    return !isHighSurrogate(left) && !mergedPairs.has(packCodeUnitPair(replaceSpace(left), replaceSpace(right)));
  }

  /** Such a character becomes byte-fallback tokens, which `mergeLongWord` could not concatenate back into text. */
  function isUnknownAstral(text: string, index: number): boolean {
    return isHighSurrogate(text.charCodeAt(index)) && !vocabulary.has(text.slice(index, index + 2));
  }

  function selectBoundaryPredicate(): BoundaryPredicate {
    if (!SPLITTABLE_PIPELINES.has([...normalizers, ...stages].map(describeStage).join(' + '))) return () => false;
    // `ignore_merges` depends on all of a word, so only the pre-tokenizer's own boundaries remain.
    if (!json.model.ignore_merges) return isMergeBoundary;
    const splitsAtSpaces = lastMetaspace !== undefined && lastMetaspace.split !== false;
    return (_, right) => splitsAtSpaces && right === 0x20;
  }

  return {
    stripsLeadingSpace: flattenStages(json.decoder).some(isLeadingSpaceStripper),
    isBoundary: selectBoundaryPredicate(),
    *splitWords(normalized, position) {
      for (const text of applyTransforms(transforms, normalized, position)) {
        const id = json.model.ignore_merges ? vocabulary.get(toVocabularyAlphabet(text)) : undefined;
        if (id !== undefined) {
          yield id;
          continue;
        }
        let start = 0;
        for (let index = 1; index < text.length; index++) {
          const isMerged = !isMergeBoundary(text.charCodeAt(index - 1), text.charCodeAt(index));
          if (isMerged && !isUnknownAstral(text, index) && !isUnknownAstral(text, index - 2)) continue;
          yield text.slice(start, index);
          start = index;
        }
        yield text.slice(start);
      }
    },
    toVocabularyAlphabet,
    getTokenBytes: (tokenText) =>
      BYTE_FALLBACK_TOKEN.test(tokenText)
        ? Buffer.from(tokenText.slice(3, 5), 'hex')
        : Buffer.from(tokenText.replaceAll(METASPACE, ' ')),
  };
}

function replaceSpaces(word: string): string {
  return word.includes(' ') ? word.split(' ').join(METASPACE) : word;
}

/** Older files have `add_prefix_space`, and neither `prepend_scheme` nor `split`. */
export function getPrependScheme(metaspace: PipelineStage): NonNullable<PipelineStage['prepend_scheme']> {
  return metaspace.add_prefix_space === false ? 'never' : (metaspace.prepend_scheme ?? 'always');
}

function createMetaspaceTransforms(stage: PipelineStage): WordTransform[] {
  if (stage.replacement !== METASPACE)
    throw createUnsupportedError(`Metaspace with the replacement ${stage.replacement}`);
  const scheme = getPrependScheme(stage);
  const spaces = ` ${METASPACE}`;
  return [
    ...(scheme === 'never' ? [] : [createPrefixTransform(scheme, spaces)]),
    ...(stage.split === false
      ? []
      : [createSplitTransform({ pattern: { Regex: `[${spaces}]` }, behavior: 'MergedWithNext' })]),
  ];
}

export function isSpaceReplacement(stage: PipelineStage): boolean {
  return stage.pattern?.String === ' ' && stage.content === METASPACE;
}

/** The type of `stage`, or undefined if it has options that are not SentencePiece's. */
function describeStage(stage: PipelineStage): string | undefined {
  const isStandard = stage.type === 'Metaspace' || stage.prepend === METASPACE || isSpaceReplacement(stage);
  return isStandard ? stage.type : undefined;
}

function isLeadingSpaceStripper(stage: PipelineStage): boolean {
  if (stage.type === 'Metaspace') return getPrependScheme(stage) !== 'never';
  return stage.type === 'Strip' && stage.content === ' ' && stage.start === 1;
}

// How a model's MTP head is prepared for a device, and what it costs.
import type { DecoderLayer, ModelSpec } from '../model/model-spec.ts';
import { isQuantized, VALUE_BITS, type Weight } from '../model/weights/quantized-weight.ts';
import { getElementCount } from '../model/weights/tensor-bytes.ts';
import { quantizeWeight } from './quantize-weight.ts';
import type { RunnerLimits, StepCostModel } from './runner.ts';

/** A head is trained to predict a few tokens at most, and each further one is accepted less often. */
export const MAX_MODEL_DRAFT_LENGTH = 4;
const HALF_BITS = 16;

export type DraftLimits = Pick<RunnerLimits, 'maxModelDraftLength' | 'costModel'>;

export function omitMtpHead(spec: ModelSpec): ModelSpec {
  return { ...spec, mtpHead: undefined };
}

/**
 * Gives the head an int4 copy of an unquantized LM head, which is most of what a draft pass reads. The copy's argmax is
 * often wrong, but its best few tokens include the right one. A subset of the vocabulary would be as cheap, but could
 * never draft the other languages' tokens.
 */
export function withDraftLmHead(spec: ModelSpec): ModelSpec {
  const { mtpHead, lmHead } = spec;
  const copy = mtpHead && quantizeWeight({ weight: lmHead }, 'int4');
  return copy && copy !== lmHead ? { ...spec, mtpHead: { ...mtpHead, lmHead: copy } } : spec;
}

/** The size of the matrices at any depth of `value`, without their scales. */
function countWeightBits(value: unknown): number {
  if (typeof value !== 'object' || value === null || ArrayBuffer.isView(value)) return 0;
  if (!('shape' in value)) return Object.values(value).reduce((sum, child) => sum + countWeightBits(child), 0);
  const weight = value as Weight;
  return getElementCount(weight.shape) * (isQuantized(weight) ? VALUE_BITS[weight.encoding.valueType] : HALF_BITS);
}

/** What one token reads of a layer. */
function countActiveBits({ mixer, feedForward, connections }: DecoderLayer): number {
  const activeFeedForward =
    feedForward.kind === 'moe'
      ? { ...feedForward, experts: feedForward.experts.slice(0, feedForward.router.expertsPerToken) }
      : feedForward;
  return countWeightBits([mixer, activeFeedForward, connections]);
}

/** The limits that depend on the head. A decode step and a draft pass are both bound by reading their weights. */
export function getDraftLimits({ layers, lmHead, mtpHead }: ModelSpec, costModel: StepCostModel): DraftLimits {
  if (!mtpHead) return { maxModelDraftLength: 0, costModel };
  const { layer, ...otherWeights } = mtpHead;
  const draftBits = countActiveBits(layer) + countWeightBits({ ...otherWeights, lmHead: mtpHead.lmHead ?? lmHead });
  const stepBits = layers.reduce((sum, modelLayer) => sum + countActiveBits(modelLayer), countWeightBits(lmHead));
  return {
    maxModelDraftLength: MAX_MODEL_DRAFT_LENGTH,
    costModel: { ...costModel, draftPassFraction: draftBits / stepBits },
  };
}

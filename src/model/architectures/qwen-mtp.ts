import { SetupError } from '../../common/errors.ts';
import { type DecoderLayer, listAttentionMixers, type ModelSpec } from '../model-spec.ts';
import type { MtpHead } from '../mtp-spec.ts';
import type { ArchitectureSpec, Checkpoint } from './architecture.ts';
import { createWeightReader, type LlamaVariantOptions } from './llama-base.ts';
import { LlamaLayerReader } from './llama-layer.ts';
import type { WeightReader } from './weight-reader.ts';

/** The published checkpoints have the first, and transformers saves the second. */
const LAYER_COUNT_KEYS = ['mtp_num_hidden_layers', 'num_mtp_layers'];

export interface MtpReader {
  /** Reads a full-attention layer. */
  readLayer(layer: LlamaLayerReader): MtpHead['layer'];
  /** Reads the tensors of the module `mtp` that surround its layer. */
  readEnds(weights: WeightReader): Omit<MtpHead, 'layer' | 'embeddingNorm'>;
}

const isRecurrent = ({ mixer }: DecoderLayer) => mixer.kind === 'gated-delta-net';

/**
 * Reads the head that the config announces, unless the checkpoint omits it, as fine-tunes do. Of several layers, it
 * reads the first, which predicts the first draft token. The model is usable without its head, so this does not throw.
 */
export function readMtpHead(
  checkpoint: Checkpoint,
  spec: ArchitectureSpec,
  variant: LlamaVariantOptions,
  reader: MtpReader,
): Pick<ModelSpec, 'mtpHead' | 'mtpHeadError'> {
  const { config, resolveTensor } = checkpoint;
  const weights = createWeightReader(checkpoint, variant.normWeightOffset).getSubmodule('mtp');
  try {
    if (LAYER_COUNT_KEYS.every((key) => config.getNonNegativeInteger(key, 0) === 0)) return {};
    if (resolveTensor.has && !weights.hasTensor('pre_fc_norm_embedding.weight')) return {};
    // The last hidden state is stored with the recurrent state.
    if (!spec.layers.some(isRecurrent)) throw config.createError('layer_types has no linear_attention layer');
    const { headCount, kvHeadCount, headSize, rope } = listAttentionMixers(spec)[0]!;
    const layout = { headCount, kvHeadCount, headSize, rope };
    const source = { index: spec.layers.length, config, weights: weights.getSubmodule('layers.0'), layout };
    const mtpHead = {
      embeddingNorm: weights.readNorm('pre_fc_norm_embedding', spec.hiddenSize),
      ...reader.readEnds(weights),
      layer: reader.readLayer(new LlamaLayerReader(source, variant)),
    };
    return { mtpHead };
  } catch (error) {
    if (!(error instanceof SetupError)) throw error;
    return { mtpHeadError: error.message };
  }
}

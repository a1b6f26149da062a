import type { ConfigReader } from '../config-reader.ts';
import type { ModelArchitecture } from './architecture.ts';
import { createLlamaSpec, LLAMA_BASE_DEFAULTS } from './llama-base.ts';
import { getRopeConfig, readContextLength, readRopeType } from './rope.ts';
import { selectOutputs } from './weight-reader.ts';

/** Phi-3, Phi-3.5 and Phi-4. */
export const phi3: ModelArchitecture = {
  name: 'phi3',
  modelTypes: ['phi3'],
  defaults: {
    ...LLAMA_BASE_DEFAULTS,
    vocab_size: 32_064,
    hidden_size: 3072,
    intermediate_size: 8192,
    rms_norm_eps: 1e-5,
    max_position_embeddings: 4096,
    original_max_position_embeddings: 4096,
  },
  createSpec(checkpoint) {
    const { config } = checkpoint;
    const rope = readRopeConfig(config);
    const { maxModelLength } = readContextLength(checkpoint, rope);
    // The long-context checkpoints set a window that no sequence can exceed.
    const hasWindow = config.getPositiveInteger('sliding_window', maxModelLength) < maxModelLength;
    const intermediateSize = config.getPositiveInteger('intermediate_size');
    return createLlamaSpec(checkpoint, {
      supportsPartialRotary: true,
      getRopeConfig: () => rope,
      isSlidingWindowLayer: hasWindow ? () => true : undefined,
      readLayer(layer) {
        const { headCount, kvHeadCount } = layer.layout;
        const gateAndUp = layer.weights.readProjection('mlp.gate_up_proj', 2 * intermediateSize, layer.hiddenSize);
        const selectHalf = (start: number) => selectOutputs(gateAndUp, { start, count: intermediateSize });
        return {
          mixer: layer.readAttention({ qkv: [layer.readHeadProjection('qkv', headCount + 2 * kvHeadCount)] }),
          feedForward: layer.readMlp({ gate: selectHalf(0), up: selectHalf(intermediateSize) }),
        };
      },
    });
  },
};

/** The first Phi-3 checkpoints call LongRoPE "su" or "yarn". */
function readRopeConfig(config: ConfigReader): ConfigReader {
  const rope = getRopeConfig(config);
  return ['su', 'yarn'].includes(readRopeType(rope)) ? rope.withOverrides({ rope_type: 'longrope' }) : rope;
}

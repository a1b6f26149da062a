import type { ConfigReader } from '../config-reader.ts';
import type { DecoderLayer, Norm, Projection } from '../model-spec.ts';
import { selectRows } from '../weights/derived-tensors.ts';
import {
  divideExactly,
  type ModelArchitecture,
  readActivation,
  readEmbeddings,
  readLayerCount,
  resolveModelLength,
} from './architecture.ts';

/** transformers also accepts the keys of other architectures, and they take precedence. */
const KEY_ALIASES = {
  n_embd: 'hidden_size',
  n_positions: 'max_position_embeddings',
  n_head: 'num_attention_heads',
  n_layer: 'num_hidden_layers',
};

function resolveKeyAliases(config: ConfigReader): ConfigReader {
  const aliases = Object.entries(KEY_ALIASES).filter(([, alias]) => config.has(alias));
  return config.withOverrides(
    Object.fromEntries(aliases.map(([key, alias]) => [key, config.getPositiveInteger(alias)])),
  );
}

export const gpt2: ModelArchitecture = {
  name: 'gpt2',
  modelTypes: ['gpt2'],
  defaults: {
    vocab_size: 50_257,
    n_embd: 768,
    n_layer: 12,
    n_head: 12,
    activation_function: 'gelu_new',
    layer_norm_epsilon: 1e-5,
    n_positions: 1024,
    tie_word_embeddings: true,
  },
  createSpec(checkpoint) {
    const { resolveTensor } = checkpoint;
    const config = resolveKeyAliases(checkpoint.config);
    const hiddenSize = config.getPositiveInteger('n_embd');
    const intermediateSize = config.getPositiveInteger('n_inner', 4 * hiddenSize);
    const headSize = divideExactly(config, 'n_embd', 'n_head');
    const positionCount = config.getPositiveInteger('n_positions');
    const maxModelLength = resolveModelLength(checkpoint, positionCount);
    const readWeightAndBias = (name: string, shape: number[]) => ({
      weight: resolveTensor([`transformer.${name}.weight`], shape),
      bias: resolveTensor([`transformer.${name}.bias`], shape.slice(-1)),
    });
    const readNorm = (name: string): Norm => ({
      kind: 'layer',
      epsilon: config.getPositiveNumber('layer_norm_epsilon'),
      ...readWeightAndBias(name, [hiddenSize]),
    });
    const readProjection = (name: string, inputSize: number, outputSize: number): Projection => ({
      transposed: true,
      ...readWeightAndBias(name, [inputSize, outputSize]),
    });
    const headCount = config.getPositiveInteger('n_head');
    const attentionScale = config.getBoolean('scale_attn_weights', true) ? headSize ** -0.5 : 1;
    const scalesByLayer = config.getBoolean('scale_attn_by_inverse_layer_idx');
    const readLayer = (index: number): DecoderLayer => ({
      mixer: {
        kind: 'attention',
        headCount,
        kvHeadCount: headCount,
        headSize,
        attentionScale: scalesByLayer ? attentionScale / (index + 1) : attentionScale,
        inputNorm: readNorm(`h.${index}.ln_1`),
        qkv: [readProjection(`h.${index}.attn.c_attn`, hiddenSize, 3 * hiddenSize)],
        output: readProjection(`h.${index}.attn.c_proj`, hiddenSize, hiddenSize),
      },
      feedForward: {
        kind: 'dense',
        inputNorm: readNorm(`h.${index}.ln_2`),
        up: readProjection(`h.${index}.mlp.c_fc`, hiddenSize, intermediateSize),
        activation: readActivation(config, 'activation_function'),
        output: readProjection(`h.${index}.mlp.c_proj`, intermediateSize, hiddenSize),
      },
    });
    return {
      ...readEmbeddings(config, resolveTensor, 'transformer.wte.weight', hiddenSize),
      maxModelLength,
      embeddingScale: 1,
      positionEmbedding: selectRows(resolveTensor(['transformer.wpe.weight'], [positionCount, hiddenSize]), {
        start: 0,
        count: maxModelLength,
      }),
      layers: Array.from({ length: readLayerCount(config, 'n_layer') }, (_, index) => readLayer(index)),
      finalNorm: readNorm('ln_f'),
    };
  },
};

import type { ConfigReader } from '../config-reader.ts';
import type { Attention, DenseMlp, Norm, Projection } from '../model-spec.ts';
import { divideExactly, readActivation } from './architecture.ts';
import type { WeightReader } from './weight-reader.ts';

/** How an architecture's layers differ from Llama's. */
export interface LlamaLayerOptions {
  readonly biases?: { readonly qkv?: boolean; readonly attentionOutput?: boolean; readonly mlp?: boolean };
  readonly hasQkNorm?: boolean;
  /** Whether the sublayers and the LM head normalize their inputs, as they do by default. */
  readonly hasInputNorms?: boolean;
  /** Sandwich norm: the outputs of attention and of the MLP are normalized too. */
  readonly hasOutputNorms?: boolean;
  /** Defaults to `rms_norm_eps`. */
  readonly outputNormEpsilon?: number;
  readonly activationKey?: string;
  /** Defaults to `1 / sqrt(headSize)`. */
  readonly attentionScale?: number;
}

export function readAttentionBiases(config: ConfigReader): LlamaLayerOptions['biases'] {
  const hasBias = config.getBoolean('attention_bias');
  return { qkv: hasBias, attentionOutput: hasBias };
}

export function readLlamaBiases(config: ConfigReader): LlamaLayerOptions['biases'] {
  return { ...readAttentionBiases(config), mlp: config.getBoolean('mlp_bias') };
}

export type HeadShape = Pick<Attention, 'headCount' | 'kvHeadCount' | 'headSize'>;

export function readHeadShape(config: ConfigReader): HeadShape {
  const headCount = config.getPositiveInteger('num_attention_heads');
  const groupSize = config.has('num_key_value_heads')
    ? divideExactly(config, 'num_attention_heads', 'num_key_value_heads')
    : 1;
  const headSize = config.getPositiveInteger(
    'head_dim',
    Math.floor(config.getPositiveInteger('hidden_size') / headCount),
  );
  return { headCount, kvHeadCount: headCount / groupSize, headSize };
}

/** The attention fields that depend on a layer's type and index, and not on its weights. */
export type AttentionLayout = HeadShape & Pick<Attention, 'rope' | 'slidingWindow'>;

export interface LlamaLayerSource {
  readonly index: number;
  readonly config: ConfigReader;
  /** The module `layers.<index>`. */
  readonly weights: WeightReader;
  readonly layout: AttentionLayout;
}

/** Reads the sublayers of one layer. A field in `overrides` replaces Llama's, whose tensors are then not required. */
export class LlamaLayerReader {
  readonly index: number;
  readonly weights: WeightReader;
  readonly layout: AttentionLayout;
  readonly hiddenSize: number;
  private readonly config: ConfigReader;
  private readonly options: LlamaLayerOptions;

  constructor({ index, config, weights, layout }: LlamaLayerSource, options: LlamaLayerOptions) {
    this.index = index;
    this.config = config;
    this.weights = weights;
    this.layout = layout;
    this.options = options;
    this.hiddenSize = config.getPositiveInteger('hidden_size');
  }

  /** Reads `self_attn.<name>_proj`, which has `headCount` heads of outputs. */
  readHeadProjection(name: string, headCount: number): Projection {
    const { weights, layout, hiddenSize, options } = this;
    return weights.readProjection(
      `self_attn.${name}_proj`,
      headCount * layout.headSize,
      hiddenSize,
      options.biases?.qkv,
    );
  }

  readHeadNorm(name: 'q' | 'k'): Norm {
    return this.weights.readNorm(`self_attn.${name}_norm`, this.layout.headSize);
  }

  readMixerInputNorm(): Norm | undefined {
    return this.readInputNorm('input_layernorm');
  }

  /** post_attention_layernorm follows attention if `hasOutputNorms`, and otherwise precedes the MLP. */
  readFeedForwardInputNorm(): Norm | undefined {
    const name = this.options.hasOutputNorms ? 'pre_feedforward' : 'post_attention';
    return this.readInputNorm(`${name}_layernorm`);
  }

  readAttention(overrides: Partial<Attention> = {}): Attention {
    const { weights, layout, hiddenSize, options } = this;
    const { headCount, kvHeadCount, headSize } = layout;
    const headCounts = Object.entries({ q: headCount, k: kvHeadCount, v: kvHeadCount });
    return {
      kind: 'attention',
      ...layout,
      attentionScale: options.attentionScale ?? headSize ** -0.5,
      inputNorm: this.readMixerInputNorm(),
      qkv: overrides.qkv ?? headCounts.map(([name, count]) => this.readHeadProjection(name, count)),
      ...(options.hasQkNorm && { queryNorm: this.readHeadNorm('q'), keyNorm: this.readHeadNorm('k') }),
      output: weights.readProjection(
        'self_attn.o_proj',
        hiddenSize,
        headCount * headSize,
        options.biases?.attentionOutput,
      ),
      outputNorm: this.readOutputNorm('post_attention_layernorm'),
      ...overrides,
    };
  }

  readMlp(overrides: Partial<Pick<DenseMlp, 'gate' | 'up'>> & { intermediateSize?: number } = {}): DenseMlp {
    const { config, weights, hiddenSize } = this;
    const { biases, activationKey = 'hidden_act' } = this.options;
    const { intermediateSize = config.getPositiveInteger('intermediate_size') } = overrides;
    return {
      kind: 'dense',
      inputNorm: this.readFeedForwardInputNorm(),
      gate: overrides.gate ?? weights.readProjection('mlp.gate_proj', intermediateSize, hiddenSize, biases?.mlp),
      up: overrides.up ?? weights.readProjection('mlp.up_proj', intermediateSize, hiddenSize, biases?.mlp),
      activation: readActivation(config, activationKey),
      output: weights.readProjection('mlp.down_proj', hiddenSize, intermediateSize, biases?.mlp),
      outputNorm: this.readOutputNorm('post_feedforward_layernorm'),
    };
  }

  private readInputNorm(name: string): Norm | undefined {
    return this.options.hasInputNorms === false ? undefined : this.weights.readNorm(name, this.hiddenSize);
  }

  private readOutputNorm(name: string): Norm | undefined {
    const { hasOutputNorms, outputNormEpsilon: epsilon } = this.options;
    return hasOutputNorms ? this.weights.readNorm(name, this.hiddenSize, epsilon ? { epsilon } : {}) : undefined;
  }
}

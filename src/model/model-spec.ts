import type { MtpHead } from './mtp-spec.ts';
import type { NgramEmbedding } from './ngram-spec.ts';
import type { Weight } from './weights/quantized-weight.ts';
import type { StoredTensor } from './weights/stored-tensor.ts';

/**
 * An architecture-independent description of a decoder-only model. Every tensor exists and has the shape noted. An
 * undefined field means that its step is skipped.
 *
 *     embeddings = embeddingNorm(tokenEmbedding[token] * embeddingScale + positionEmbedding[position])
 *     logits = softCap(lmHead(finalNorm(layers(embeddings))) * logitsScale)
 */
export interface ModelSpec {
  /** `ModelArchitecture.name`. */
  readonly architecture: string;
  readonly vocabularySize: number;
  readonly hiddenSize: number;
  readonly maxModelLength: number;
  /** The context length that LongRoPE's long factors allow, if `maxModelLength` defaults to that of its short factors. */
  readonly longRopeLength?: number;
  /** The decoder layers' stored weights and biases that config.json does not describe. Absent if there are none. */
  readonly unusedTensorNames?: readonly string[];
  /** `[vocabularySize, hiddenSize]` */
  readonly tokenEmbedding: StoredTensor;
  readonly embeddingScale: number;
  /** `[maxModelLength, hiddenSize]` */
  readonly positionEmbedding?: StoredTensor;
  readonly embeddingNorm?: Norm;
  /** Defined if and only if every layer has a `perLayerInput`. */
  readonly perLayerEmbedding?: PerLayerEmbedding;
  /** At least one layer has an `Attention` mixer. */
  readonly layers: readonly DecoderLayer[];
  /** Every layer has `connections` if this is defined. The model then has no `finalNorm` or `inputNorm`. */
  readonly finalConnection?: HyperConnection;
  readonly finalNorm?: Norm;
  /** `[vocabularySize, hiddenSize]`. The same object as `tokenEmbedding` if the weights are tied. */
  readonly lmHead: Weight;
  readonly logitsScale?: number;
  /** `softCap(x) = tanh(x / logitsSoftCap) * logitsSoftCap` */
  readonly logitsSoftCap?: number;
  /** Only in a model that has a `GatedDeltaNet`. It drafts tokens, and does not affect the logits. */
  readonly mtpHead?: MtpHead;
  /** Why the checkpoint's MTP head could not be read. */
  readonly mtpHeadError?: string;
}

/**
 *     x = x + mixer(x) * residualScale
 *     x = x + feedForward(x) * residualScale
 *     x = x + perLayerInput(x)
 *     x = x * outputScale[0]
 */
export interface DecoderLayer {
  readonly mixer: Attention | GatedDeltaNet;
  readonly feedForward: DenseMlp | Moe;
  /** Replaces the equations above: each branch reads and writes several residual streams. */
  readonly connections?: { readonly mixer: HyperConnection; readonly feedForward: HyperConnection };
  /** Only in a layer that has `connections` and a `GatedDeltaNet`. */
  readonly ngramEmbedding?: NgramEmbedding;
  readonly residualScale?: number;
  readonly perLayerInput?: PerLayerInput;
  /** `[1]` */
  readonly outputScale?: StoredTensor;
}

/**
 * Connects a branch to `streamCount` residual streams, which start as copies of the embeddings. `x` is their
 * concatenation, and `x[s]` is one stream.
 *
 *     n = norm(x)
 *     gates = sigmoid(up(silu(down(n) / streamCount)))
 *     y = branch(sum(gates[s] * n[s]) / streamCount)
 *     x[s] = x[s] + y * 2 * sigmoid(injection[s] · n / streamCount)
 */
export interface HyperConnection {
  readonly streamCount: number;
  /** An RMSNorm of each stream on its own, with a weight for every element of `x`. */
  readonly norm: Norm;
  readonly down: Projection;
  readonly up: Projection;
  /** `[streamCount, streamCount * hiddenSize]`. The final connection, whose branch is the LM head, has none. */
  readonly injection?: Weight;
}

/** A residual branch. It computes `outputNorm(output(f(inputNorm(x))))`, and each subtype defines `f`. */
export interface Sublayer {
  readonly inputNorm?: Norm;
  /** Projects to `hiddenSize`. */
  readonly output: Projection;
  readonly outputNorm?: Norm;
}

/**
 * Causal grouped-query attention. Query head `h` reads KV head `floor(h * kvHeadCount / headCount)`.
 *
 *     q, k, v = qkv(x)
 *     q, k, v = rope(queryNorm(q)), rope(keyNorm(k)), valueNorm(v)
 *     f(x) = softmax(q · k * attentionScale) · v * sigmoid(outputGate(x))
 */
export interface Attention extends Sublayer {
  readonly kind: 'attention';
  readonly headCount: number;
  readonly kvHeadCount: number;
  readonly headSize: number;
  readonly attentionScale: number;
  /**
   * Their concatenated outputs are the queries, the keys and the values, or only the queries if `kvSourceLayer` is
   * defined. A layer that projects keys and values with one weight lists the same object twice.
   */
  readonly qkv: readonly Projection[];
  /** The three head norms are RMSNorms over `headSize` elements, with equal `epsilon`. */
  readonly queryNorm?: Norm;
  readonly keyNorm?: Norm;
  readonly valueNorm?: Norm;
  /** Layers with equal RoPE parameters share one object. */
  readonly rope?: RopeSpec;
  /** The number of positions that a token attends to, including its own. */
  readonly slidingWindow?: number;
  /**
   * The index of an earlier layer whose keys and values, including the current token's, this layer attends to. It then
   * has no cache, `keyNorm` or `valueNorm`. The source has its own cache, and the same head shape and window.
   */
  readonly kvSourceLayer?: number;
  /** Projects to `headCount * headSize`. */
  readonly outputGate?: Projection;
  /** `[headCount]`. Each head's softmax has this extra logit, unscaled, whose value vector is zero. */
  readonly sinks?: StoredTensor;
  /** Makes the attention sparse. The layer then has no `slidingWindow` or `sinks`, and shares no KV. */
  readonly indexer?: Indexer;
}

/**
 * Selects the positions that a token attends to. Positions form groups of `tokensPerGroup`. A token attends to the
 * `selectedGroupCount` groups with the highest scores among those that end at or before it, and to the positions of
 * its own group if that is incomplete. A tie goes to the lower group. `rope` is the attention's.
 *
 *     q, k = projection(x)
 *     q[h] = rope(queryNorm(q[h]))
 *     groupKey = rope(keyNorm(mean(k over the group))), at the group's first position
 *     score = sum(relu(q[h] · groupKey), over the heads h)
 */
export interface Indexer {
  /** The number of query heads. There is one key head. */
  readonly headCount: number;
  /** At least the rotary size. */
  readonly headSize: number;
  readonly tokensPerGroup: number;
  readonly selectedGroupCount: number;
  /** Projects to `(headCount + 1) * headSize`: the queries, then the key. */
  readonly projection: Projection;
  /** Both are RMSNorms over `headSize` elements, with equal `epsilon`. */
  readonly queryNorm: Norm;
  readonly keyNorm: Norm;
}

/**
 * Gated DeltaNet (Yang et al., 2024), a recurrent layer. Value head `h` has a state `S` of `[keyHeadSize,
 * valueHeadSize]`, initially zero, and reads query and key head `floor(h * keyHeadCount / valueHeadCount)`.
 *
 *     qkv, z, b, a = inputs(x)
 *     q, k, v = silu(convolution(qkv))
 *     q = q / sqrt(sum(q²) + 1e-6) / sqrt(keyHeadSize)
 *     k = k / sqrt(sum(k²) + 1e-6)
 *     S = S * exp(-exp(logDecayRate[h]) * softplus(a[h] + timeStepBias[h]))
 *     S = S + k ⊗ (v - k · S) * sigmoid(b[h])
 *     f(x) = headNorm(q · S) * silu(z)
 */
export interface GatedDeltaNet extends Sublayer {
  readonly kind: 'gated-delta-net';
  readonly keyHeadCount: number;
  /** A multiple of `keyHeadCount`. */
  readonly valueHeadCount: number;
  readonly keyHeadSize: number;
  readonly valueHeadSize: number;
  /**
   * Their concatenated outputs are q and k (`keyHeadCount * keyHeadSize` each), v and z (`valueHeadCount *
   * valueHeadSize` each), and b and a (`valueHeadCount` each).
   */
  readonly inputs: readonly Projection[];
  readonly convolutionSize: number;
  /**
   * `[channels of q, k and v, 1, convolutionSize]`. Depthwise and causal, with no bias: tap `j` multiplies the input of
   * `convolutionSize - 1 - j` tokens earlier, which is zero before the first token.
   */
  readonly convolution: StoredTensor;
  /** `[valueHeadCount]`: `A_log` in the checkpoint. */
  readonly logDecayRate: StoredTensor;
  /** `[valueHeadCount]`: `dt_bias` in the checkpoint. */
  readonly timeStepBias: StoredTensor;
  /** An RMSNorm over `valueHeadSize` elements, with no `weightOffset`. */
  readonly headNorm: Norm;
  /** If set, `sigmoid(z)` replaces `silu(z)`. */
  readonly hasSigmoidGate?: true;
}

/** `f(x) = activation(gate(x)) * up(x)`, or `activation(up(x))` if there is no gate. `output` is the down projection. */
export interface DenseMlp extends Sublayer {
  readonly kind: 'dense';
  readonly gate?: Projection;
  readonly up: Projection;
  readonly activation: Activation;
}

/**
 * A mixture-of-experts branch.
 *
 *     routed = sum(weight[e] * experts[e](inputNorm(x))), over the experts `e` that the router selects
 *     moe(x) = outputNorm(expertsNorm(routed) + sharedExpert(x))
 */
export interface Moe {
  readonly kind: 'moe';
  readonly inputNorm?: Norm;
  readonly router: Router;
  /** All have the same shapes. */
  readonly experts: readonly Expert[];
  readonly activation: Activation | ClampedSwiglu;
  readonly expertsNorm?: Norm;
  readonly sharedExpert?: SharedExpert;
  readonly outputNorm?: Norm;
}

/**
 * Selects the `expertsPerToken` experts with the highest logits. A tie goes to the lower index.
 *
 *     logits = projection(norm(x)) * logitsScale
 *     weight[e] = softmax(logits)[e] * expertScales[e]
 */
export interface Router {
  /** Defaults to `Moe.inputNorm`. */
  readonly norm?: Norm;
  /** Projects `hiddenSize` to one logit for each expert. */
  readonly projection: Projection;
  readonly logitsScale?: number;
  readonly expertsPerToken: number;
  /** Whether the softmax is over the selected experts, instead of all. */
  readonly normalizesSelected: boolean;
  /** `[experts.length]` */
  readonly expertScales?: StoredTensor;
}

/** `output(activation(gate(x)) * up(x))`. No projection is `transposed`. */
export interface Expert {
  readonly gate: Projection;
  readonly up: Projection;
  readonly output: Projection;
}

/**
 * Replaces `activation(gate) * up`:
 *
 *     g, u = min(gate, limit), clamp(up, -limit, limit)
 *     g * sigmoid(alpha * g) * (u + 1)
 */
export interface ClampedSwiglu {
  readonly alpha: number;
  readonly limit: number;
}

/** An MLP that every token passes through. */
export interface SharedExpert extends DenseMlp {
  /** Projects `inputNorm(x)` to one logit, whose sigmoid scales the result. There is then no bias or `outputNorm`. */
  readonly outputGate?: Projection;
}

/**
 * Computes a vector of `size` elements for each token and layer. Layer `i` reads columns `i * size` up to
 * `(i + 1) * size` of the table and of the projection's output, and `embeddings` is the first layer's input.
 *
 *     vector = (norm(projection(embeddings) * projectionScale) + table[token] * tableScale) * outputScale
 */
export interface PerLayerEmbedding {
  readonly size: number;
  /** `[vocabularySize, layers.length * size]`. It can exceed 4 GiB. */
  readonly table: StoredTensor;
  readonly tableScale: number;
  /** Projects `hiddenSize` to `layers.length * size`. */
  readonly projection: Projection;
  readonly projectionScale: number;
  /** Over `size` elements. All layers share it. */
  readonly norm: Norm;
  readonly outputScale: number;
}

/** `outputNorm(output(activation(gate(x)) * vector))`, where `vector` is the layer's `PerLayerEmbedding`. */
export interface PerLayerInput {
  /** Projects `hiddenSize` to `PerLayerEmbedding.size`. */
  readonly gate: Projection;
  readonly activation: Activation;
  readonly output: Projection;
  readonly outputNorm: Norm;
}

export type Activation = 'silu' | 'gelu-tanh';

export interface Projection {
  /** `[outputSize, inputSize]`, or `[inputSize, outputSize]` when `transposed`, which it never is if quantized. */
  readonly weight: Weight;
  readonly transposed?: boolean;
  readonly bias?: StoredTensor;
}

/** `x / sqrt(mean(x²) + epsilon) * (weight + weightOffset) + bias`. A layer norm first subtracts the mean from `x`. */
export interface Norm {
  readonly kind: 'rms' | 'layer';
  readonly epsilon: number;
  /** A norm with no learned gain has a weight of ones. */
  readonly weight: StoredTensor;
  /** Gemma 3 and Qwen3.5 store `gain - 1`. */
  readonly weightOffset?: number;
  readonly bias?: StoredTensor;
}

/**
 * With `n = inverseFrequencies.length`, rotates element `i < n` of each head with element `i + n`. The rotary size `2n`
 * can be less than the head size, and the elements from `2n` on are then unchanged.
 *
 *     angle = fround(position * inverseFrequencies[i])
 *     x[i], x[i + n] = (x[i] * cos(angle) - x[i + n] * sin(angle), x[i + n] * cos(angle) + x[i] * sin(angle)) * attentionFactor
 */
export interface RopeSpec {
  /** Proportional RoPE ends in zeros. */
  readonly inverseFrequencies: Float32Array;
  /** Multiplies the cosines and sines, so it scales only the rotated elements. */
  readonly attentionFactor?: number;
}

/** The model's layers, followed by its MTP head's. */
export function listLayers({ layers, mtpHead }: Pick<ModelSpec, 'layers' | 'mtpHead'>): readonly DecoderLayer[] {
  return mtpHead ? [...layers, mtpHead.layer] : layers;
}

export function listAttentionMixers(spec: Pick<ModelSpec, 'layers' | 'mtpHead'>): Attention[] {
  return listLayers(spec)
    .map(({ mixer }) => mixer)
    .filter((mixer) => mixer.kind === 'attention');
}

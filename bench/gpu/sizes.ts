import type { JsonObject } from '../../src/common/json/json-file.ts';
import { MODEL_SHAPES } from '../support/model/shapes.ts';

export interface ModelShape {
  readonly name: string;
  readonly config: JsonObject & Record<'vocab_size' | 'num_attention_heads' | 'num_key_value_heads', number>;
}

/** Problem sizes. Written to report.json, so field names are fixed. */
export interface Sizes {
  readonly small: ModelShape;
  readonly large: ModelShape;
  readonly moe: ModelShape;
  /** `reprise bench --shrink`. The other sizes are those of single steps and kernels. */
  readonly workloadDivisor: number;
  readonly longPrefixTokens: number;
  readonly prefillTokens: number;
  /** The number of concurrent streams in a batch decode step, and the length of each. */
  readonly streams: number;
  readonly streamTokens: number;
  /** A step with shared prefixes: `groupSize` prefixes with `groupSize` sequences each. */
  readonly shared: Readonly<Record<'groupSize' | 'prefixTokens' | 'outputTokens', number>>;
  /** M, N and K of the peak throughput GEMM. */
  readonly matrixSize: number;
  readonly attention: {
    readonly headSizes: readonly number[];
    readonly rounds: number;
    readonly launchesPerRound: number;
  };
  /** The KV pool size. If absent, the pool is sized from free memory. */
  readonly kvTokens?: number;
}

export const getShape = (name: keyof typeof MODEL_SHAPES): ModelShape => ({ name, config: MODEL_SHAPES[name] });

export const FULL_SIZES: Sizes = {
  small: getShape('Qwen3-0.6B'),
  large: getShape('Llama-3.1-8B'),
  moe: getShape('Qwen3-30B-A3B'),
  workloadDivisor: 1,
  longPrefixTokens: 16_384,
  prefillTokens: 2048,
  streams: 64,
  streamTokens: 768,
  shared: { groupSize: 16, prefixTokens: 2048, outputTokens: 256 },
  matrixSize: 8192,
  attention: { headSizes: [16, 32, 64, 128, 256], rounds: 5, launchesPerRound: 8 },
};

/** Keeps the architecture and the head size, which determine the kernels. */
function toTinyShape({ name, config }: ModelShape, overrides?: JsonObject): ModelShape {
  const widths = { vocab_size: 1024, hidden_size: 256, intermediate_size: 256 };
  const heads = { num_attention_heads: 2, num_key_value_heads: 1 };
  return {
    name: `tiny ${name}`,
    config: { ...config, ...widths, ...heads, num_hidden_layers: 2, max_position_embeddings: 2048, ...overrides },
  };
}

export const SMOKE_TEST_SIZES: Sizes = {
  small: toTinyShape(FULL_SIZES.small),
  large: toTinyShape(FULL_SIZES.large),
  moe: toTinyShape(FULL_SIZES.moe, { num_experts: 4, num_experts_per_tok: 2, moe_intermediate_size: 64 }),
  workloadDivisor: 32,
  longPrefixTokens: 512,
  prefillTokens: 128,
  streams: 8,
  streamTokens: 32,
  shared: { groupSize: 4, prefixTokens: 300, outputTokens: 8 },
  matrixSize: 128,
  attention: { headSizes: [64], rounds: 1, launchesPerRound: 1 },
  kvTokens: 8192,
};

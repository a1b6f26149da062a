import { listAttentionMixers, type ModelSpec } from '../../../model/model-spec.ts';
import {
  AttentionModule,
  type AttentionSpec,
  getAttentionShape,
  getKernelVariants,
  getUnsupportedAttentionReason,
} from './attention-module.ts';
import {
  DeltaNetModule,
  type DeltaNetSpec,
  getUnsupportedDeltaNetReason,
  listDeltaNetShapes,
} from './delta-net-module.ts';
import { ExpertModule, type ExpertSpec, listExpertShapes } from './expert-module.ts';
import { GemmModule, type GemmSpec, listGemmCandidates } from './gemm-module.ts';
import type { KernelModule, KernelTarget } from './kernel-module.ts';
import { getUnsupportedMtpReason, MtpModule, type MtpSpec } from './mtp-module.ts';
import { getUnsupportedNgramReason, listNgramShapes, NgramModule, type NgramSpec } from './ngram-module.ts';
import { RowModule, type RowSpec } from './row-module.ts';
import { SamplingModule, type SamplingSpec } from './sampling-module.ts';
import { SkinnyGemmModule, type SkinnyGemmSpec } from './skinny-gemm-module.ts';
import {
  getUnsupportedIndexerReason,
  listSparseShapes,
  SparseAttentionModule,
  type SparseAttentionSpec,
} from './sparse-attention-module.ts';
import { getUnsupportedStreamReason, listStreamShapes, StreamModule, type StreamSpec } from './stream-module.ts';
import { listGemmWeights } from './weight-kernel-features.ts';

export type KernelSpec =
  | RowSpec
  | SamplingSpec
  | AttentionSpec
  | SparseAttentionSpec
  | DeltaNetSpec
  | StreamSpec
  | NgramSpec
  | MtpSpec
  | ExpertSpec
  | GemmSpec
  | SkinnyGemmSpec;

export type KernelFormat = Pick<AttentionSpec, 'type' | 'pageSize' | 'kvDtype' | 'batchInvariance'>;

export function createKernelModule(spec: KernelSpec): KernelModule {
  switch (spec.kind) {
    case 'row':
      return new RowModule(spec);
    case 'sampling':
      return new SamplingModule(spec);
    case 'attention':
      return new AttentionModule(spec);
    case 'sparse-attention':
      return new SparseAttentionModule(spec);
    case 'streams':
      return new StreamModule(spec);
    case 'ngram':
      return new NgramModule(spec);
    case 'mtp':
      return new MtpModule(spec);
    case 'delta-net':
      return new DeltaNetModule(spec);
    case 'gemm':
      return new GemmModule(spec);
    case 'skinny-gemm':
      return new SkinnyGemmModule(spec);
    case 'expert':
      return new ExpertModule(spec);
  }
}

/** Why the kernels cannot run `model`, if they cannot. */
export function getUnsupportedModelReason(model: ModelSpec): string | undefined {
  return (
    listAttentionMixers(model).map(getUnsupportedAttentionReason).find(Boolean) ??
    listAttentionMixers(model).map(getUnsupportedIndexerReason).find(Boolean) ??
    listStreamShapes(model).map(getUnsupportedStreamReason).find(Boolean) ??
    listNgramShapes(model).map(getUnsupportedNgramReason).find(Boolean) ??
    getUnsupportedMtpReason(model) ??
    listDeltaNetShapes(model).map(getUnsupportedDeltaNetReason).find(Boolean)
  );
}

/** For each module that `model` needs, the variants that can run, fastest first. */
export function listModuleCandidates(
  model: ModelSpec,
  gpu: KernelTarget['gpu'],
  { type, pageSize, kvDtype, batchInvariance }: KernelFormat,
): KernelSpec[][] {
  const target = { type, gpu };
  const shapes = new Map(
    listAttentionMixers(model)
      .map(getAttentionShape)
      .map((heads) => [JSON.stringify(heads), heads]),
  );
  return [
    ...Array.from(shapes.values(), (heads) =>
      getKernelVariants(heads, gpu).map(
        (variant): KernelSpec => ({ kind: 'attention', heads, variant, pageSize, kvDtype, batchInvariance, ...target }),
      ),
    ),
    [{ kind: 'row', ...target }],
    ...listSparseShapes(model).map((shapes): KernelSpec[] => [
      { kind: 'sparse-attention', ...shapes, pageSize, kvDtype, ...target },
    ]),
    ...listDeltaNetShapes(model).map((shape): KernelSpec[] => [{ kind: 'delta-net', shape, ...target }]),
    ...listStreamShapes(model).map((shape): KernelSpec[] => [{ kind: 'streams', shape, ...target }]),
    ...listNgramShapes(model).map((shape): KernelSpec[] => [{ kind: 'ngram', shape, ...target }]),
    ...(model.mtpHead ? [[{ kind: 'mtp' as const, ...target }]] : []),
  ];
}

/** As `listModuleCandidates`, for quantized weights and experts. These modules run on every supported GPU. */
export function listWeightModuleCandidates(
  model: ModelSpec,
  target: KernelTarget,
  fp8Activations?: boolean,
): KernelSpec[][] {
  return [
    ...listGemmCandidates(listGemmWeights(model), target, fp8Activations),
    ...listExpertShapes(model).map((shape): KernelSpec[] => [{ kind: 'expert', shape, ...target }]),
  ];
}

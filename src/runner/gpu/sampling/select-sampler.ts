import type { ModelSpec } from '../../../model/model-spec.ts';
import type { GraphBackend } from '../../graph/graph-backend.ts';
import { addTopK } from '../../graph/ort-operators.ts';
import type { CudaDevice } from '../cuda-device.ts';
import type { GpuModel } from '../gpu-forward-pass.ts';
import type { KernelSelection } from '../self-test/select-kernels.ts';
import { CudaSampler } from './cuda-sampler.ts';
import { TopKSampler } from './top-k-sampler.ts';

const MAX_CANDIDATE_COUNT = 64;

interface SamplerSelection extends Pick<GraphBackend, 'addTopK'>, Pick<GpuModel, 'createSampler'> {
  readonly notes: readonly string[];
}

/** The device samples if it has the sampling kernels. Otherwise the graph gets top-k outputs, and the host samples. */
export function selectSampler({ vocabularySize }: ModelSpec, selection?: KernelSelection): SamplerSelection {
  const { kernelSets: [kernels] = [], disabledReason, notes = [] } = selection ?? {};
  if (kernels) {
    return {
      createSampler: (device, logits, limits) => new CudaSampler(device as CudaDevice, kernels, logits.buffer, limits),
      notes,
    };
  }
  const candidateCount = Math.min(MAX_CANDIDATE_COUNT, vocabularySize);
  return {
    addTopK: (...args) => addTopK(...args, candidateCount),
    createSampler: (...args) => new TopKSampler(...args, candidateCount),
    notes: disabledReason ? [...notes, `The sampling kernels are off, so the host samples: ${disabledReason}.`] : notes,
  };
}

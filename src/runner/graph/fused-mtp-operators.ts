import { type FusedKernels, filterKernels } from '../gpu/cuda/fused-kernels.ts';
import { DRAFT_SELECTION_LAUNCHES, describeShift, MtpModule } from '../gpu/cuda/mtp-module.ts';
import { listStateInputs } from './fused-gated-delta-net.ts';
import { addFusedNode } from './fused-operators.ts';
import type { MtpOperators } from './mtp-graph.ts';
import { addWeightConstant } from './weight-constants.ts';

export function createFusedMtpOperators(kernelSets: readonly FusedKernels[]): MtpOperators | undefined {
  const [kernels] = filterKernels(kernelSets, MtpModule);
  if (!kernels) return undefined;
  return {
    addShift(graph, shift) {
      const { hiddenStates, hiddenStateSize, placement, pageStride, pagesPerState, writesStates } = shift;
      return addFusedNode(graph, kernels, {
        ...describeShift(hiddenStateSize, { ...placement, pageStride, pagesPerState }, writesStates),
        inputs: [shift.getStepInput('previousRows'), ...listStateInputs(shift), hiddenStates],
        outputColumnCounts: [hiddenStateSize],
      });
    },
    addDraftSelection(graph, { inputs, rescoring }) {
      const lmHead =
        rescoring &&
        graph.shareConstants(rescoring.isTied ? 'embeddings' : 'lmHead', () =>
          addWeightConstant(graph, kernels.module.spec.type, rescoring.lmHead),
        );
      addFusedNode(graph, kernels, {
        launches: DRAFT_SELECTION_LAUNCHES,
        inputs: [...inputs, rescoring?.lmHeadInput, lmHead],
        outputColumnCounts: [1],
        intArgument: rescoring?.lmHead.shape[1],
      });
    },
  };
}

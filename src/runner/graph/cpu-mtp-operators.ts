import { describeCpuState } from './cpu-gated-delta-net.ts';
import type { NodeOptionsFactory } from './cpu-stream-operators.ts';
import type { LinearLayer } from './graph-backend.ts';
import type { MtpOperators } from './mtp-graph.ts';
import { addPackedConstants, type PackedFloatType, type PackedWeights } from './packed-weights.ts';

export function createCpuMtpOperators(
  createNodeOptions: NodeOptionsFactory,
  weightFormat: PackedFloatType,
  packLayer: (layer: LinearLayer) => PackedWeights,
): MtpOperators {
  return {
    addShift(graph, shift) {
      const { inputs, attributes } = describeCpuState(shift);
      const options = createNodeOptions({
        ...attributes,
        unit_size: shift.placement.unitBytes / Float32Array.BYTES_PER_ELEMENT,
        hidden_state_size: shift.hiddenStateSize,
      });
      const previousRows = shift.getStepInput('previousRows');
      return graph.addNode('ShiftHiddenStates', [previousRows, ...inputs, shift.hiddenStates], options);
    },
    addDraftSelection(graph, { inputs, rescoring }) {
      const packed = rescoring && packLayer({ projections: [{ weight: rescoring.lmHead }] });
      const [lmHead] = packed ? graph.shareConstants('lmHead', () => addPackedConstants(graph, [packed])) : [];
      const options = createNodeOptions({ is_bf16: Number(weightFormat === 'bf16') });
      graph.addNode('SelectDraftTokens', [...inputs, rescoring?.lmHeadInput, lmHead], options);
    },
  };
}

import type { ValueInfo } from './onnx/encode-model.ts';

/** The per-step graph inputs. Sequences are packed without padding. Symbolic dimensions are fields of `StepShape`. */
export const STEP_INPUTS = {
  tokens: { type: 'i32', shape: ['tokenCount'] },
  // See `DraftRow`.
  tokenIndices: { type: 'i32', shape: ['tokenCount'] },
  positions: { type: 'i32', shape: ['tokenCount'] },
  cuSeqlensQ: { type: 'i32', shape: ['sequenceCount+1'] },
  pastLengths: { type: 'i32', shape: ['sequenceCount'] },
  pageTable: { type: 'i32', shape: ['sequenceCount', 'pageTableWidth'] },
  // See WindowTensors and StateTensors.
  windowPages: { type: 'i32', shape: ['windowRowCount', 'pagesPerBlock'] },
  windowRowOffsets: { type: 'i32', shape: ['sequenceCount'] },
  sequenceIndices: { type: 'i32', shape: ['tokenCount'] },
  previousRows: { type: 'i32', shape: ['tokenCount'] },
  stateSources: { type: 'i32', shape: ['sequenceCount'] },
  stateTargets: { type: 'i32', shape: ['tokenCount'] },
  stateTable: { type: 'i32', shape: ['stateRowCount', 'pagesPerState'] },
  logitsIndices: { type: 'i32', shape: ['logitsRowCount'] },
  temperatures: { type: 'f32', shape: ['logitsRowCount', 1] },
} as const satisfies Record<string, Omit<ValueInfo, 'name'>>;

export type StepInputName = keyof typeof STEP_INPUTS;

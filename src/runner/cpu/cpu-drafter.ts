import type { Session } from '../../native/addon.ts';
import { DraftPlan, getDraftPassLimits } from '../draft-passes.ts';
import { DRAFT_HIDDEN_STATES, type DraftGraph, PREVIOUS_HIDDEN_STATES, STEP_TOKENS } from '../graph/mtp-graph.ts';
import { ONNX_DATA_TYPES } from '../graph/onnx/data-types.ts';
import type { ScheduledSequence } from '../runner.ts';
import { type StepLimits, StepTensors } from '../step-tensors.ts';
import { bindStepInputs } from './cpu-session.ts';

/** Runs the MTP head's draft passes. */
export class CpuDrafter {
  private readonly session: Session;
  private readonly graph: DraftGraph;
  private readonly tensors: StepTensors;
  private readonly stepTokens: Int32Array;
  private readonly hiddenStates: Float32Array;

  /** `session` has its constants and the pool bound. `stepTokens` is the decoder graph's input. */
  constructor(session: Session, graph: DraftGraph, stepLimits: StepLimits, stepTokens: Int32Array) {
    const limits = getDraftPassLimits(stepLimits);
    this.session = session;
    this.graph = graph;
    this.tensors = new StepTensors(limits);
    this.stepTokens = stepTokens;
    this.hiddenStates = new Float32Array(limits.maxBatchTokens * graph.hiddenStateSize);
    const shape = [limits.maxBatchTokens, graph.hiddenStateSize];
    session.bindInput(PREVIOUS_HIDDEN_STATES, this.hiddenStates, ONNX_DATA_TYPES.f32, shape);
    session.bindInput(STEP_TOKENS, stepTokens, ONNX_DATA_TYPES.i32, [stepTokens.length]);
  }

  /** Replaces the placeholders in `stepTokens`, which holds `batch`. Returns the drafts in the order of `sequences`. */
  fillDrafts(sequences: readonly ScheduledSequence[], batch: readonly ScheduledSequence[]): Int32Array {
    const { session, graph, tensors } = this;
    const plan = new DraftPlan(sequences, batch);
    for (const rows of plan.passes) {
      const stepShape = tensors.fill(rows, [...rows.keys()]);
      plan.fill(rows, tensors.arrays);
      bindStepInputs(session, graph.stepInputs, tensors, stepShape);
      const shape = [rows.length, graph.hiddenStateSize];
      session.bindOutput(DRAFT_HIDDEN_STATES, this.hiddenStates, ONNX_DATA_TYPES.f32, shape);
      session.run();
    }
    return plan.selectDraftTokens(this.stepTokens);
  }
}

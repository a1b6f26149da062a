// A graph that contains only a model's Gated DeltaNet operators, to time their kernel in isolation.
import type { ModelSpec } from '../../src/model/model-spec.ts';
import { createCacheLayout, type StatePlacement } from '../../src/runner/cache-layout.ts';
import { openCpuSession } from '../../src/runner/cpu/cpu-session.ts';
import { type CpuBackendOptions, createCpuBackend } from '../../src/runner/graph/cpu-backend.ts';
import { ONNX_DATA_TYPES } from '../../src/runner/graph/onnx/data-types.ts';
import { Graph } from '../../src/runner/graph/onnx/graph.ts';
import { STEP_INPUTS, type StepInputName } from '../../src/runner/graph/step-inputs.ts';
import type { RunnerLimits, ScheduledSequence } from '../../src/runner/runner.ts';
import { resolveShape, StepTensors } from '../../src/runner/step-tensors.ts';
import { createInput } from './linear-benchmark.ts';
import { getLayerSize } from './synthetic-model.ts';

/** The layers must have equal shapes, because they share one input. */
export function createGatedDeltaNetBenchmark(spec: ModelSpec, options: CpuBackendOptions, limits: RunnerLimits) {
  const { kvFormat, gatedDeltaNet } = createCpuBackend(options);
  const { placements, pageBytes, cacheGroups } = createCacheLayout(spec, kvFormat, gatedDeltaNet!.getStateUnits);
  const mixers = spec.layers.map(({ mixer }) => mixer).filter((mixer) => mixer.kind === 'gated-delta-net');
  const inputSize = getLayerSize({ projections: mixers[0]!.inputs }).outputSize;
  const outputSize = getLayerSize({ projections: [mixers[0]!.output] }).inputSize;
  const poolShape = [limits.pageCount, pageBytes];

  const graph = new Graph();
  const stepInputs = new Map<StepInputName, string>();
  const sharedOperands = {
    input: graph.addInput({ name: 'input', type: 'f32', shape: ['tokenCount', inputSize] }),
    pool: graph.addInput({ name: 'pool', type: 'u8', shape: poolShape }),
    pageStride: pageBytes,
    pagesPerState: cacheGroups!.recurrent!.pagesPerState,
    getStepInput: (name: StepInputName) =>
      stepInputs.getOrInsertComputed(name, () => graph.addInput({ name, ...STEP_INPUTS[name] })),
  };
  const outputs = mixers.map((mixer) => {
    const placement = placements[spec.layers.findIndex((layer) => layer.mixer === mixer)] as StatePlacement;
    const name = gatedDeltaNet!.addNodes(graph, { ...sharedOperands, mixer, placement });
    return graph.addOutput({ name, type: 'f32', shape: ['tokenCount', outputSize] });
  });
  const session = openCpuSession(options.addon, graph, options.threads);
  const pool = new Uint8Array(options.addon.allocate(limits.pageCount * pageBytes));
  session.bindInput('pool', pool, ONNX_DATA_TYPES.u8, poolShape);
  const tensors = new StepTensors(limits);

  return {
    mixers,
    close: () => session.close(),
    /** Binds the inputs of one step, and returns a function that runs every layer once. */
    prepareRun(sequences: readonly ScheduledSequence[]) {
      const stepShape = tensors.fill(sequences, [...sequences.keys()]);
      const { tokenCount } = stepShape;
      for (const name of stepInputs.keys()) {
        const { type, shape } = STEP_INPUTS[name];
        session.bindInput(name, tensors.arrays[name]!, ONNX_DATA_TYPES[type], resolveShape(shape, stepShape));
      }
      session.bindInput('input', createInput(tokenCount * inputSize), ONNX_DATA_TYPES.f32, [tokenCount, inputSize]);
      const output = new Float32Array(tokenCount * outputSize);
      for (const name of outputs) session.bindOutput(name, output, ONNX_DATA_TYPES.f32, [tokenCount, outputSize]);
      return () => session.run();
    },
  };
}

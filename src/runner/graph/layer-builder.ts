import type { Attention, DecoderLayer, GatedDeltaNet, ModelSpec, Norm, RopeSpec } from '../../model/model-spec.ts';
import type { CacheLayout, KvPlacement, StatePlacement } from '../cache-layout.ts';
import type { AttentionLayer, GraphBackend, RecurrentLayer } from './graph-backend.ts';
import { addMoe } from './moe-layer.ts';
import type { Graph } from './onnx/graph.ts';
import { addSublayerOutput, type BranchTarget } from './residual-branch.ts';
import { addRopeConstants, getRopeTableWidth } from './rope-tables.ts';
import { addScale } from './standard-nodes.ts';
import { STEP_INPUTS, type StepInputName } from './step-inputs.ts';
import { addNormConstants, addWeightConstant } from './weight-constants.ts';

/** What all the graphs of one model have in common. */
export interface ModelContext {
  readonly spec: ModelSpec;
  readonly backend: GraphBackend;
  readonly cacheLayout: CacheLayout;
  /** The names of the pool's tensors, by `CacheLocation.tensorIndex`. */
  readonly caches: readonly string[];
  readonly ropeTables: Map<RopeSpec, [string, string]>;
}

/** Adds sublayers to one graph, with the step inputs that they read. */
export class LayerBuilder {
  readonly graph: Graph;
  readonly context: ModelContext;
  readonly stepInputs = new Set<StepInputName>();

  constructor(graph: Graph, context: ModelContext) {
    this.graph = graph;
    this.context = context;
  }

  readonly getStepInput = (name: StepInputName): string => {
    if (!this.stepInputs.has(name)) this.graph.addInput({ name, ...STEP_INPUTS[name] });
    this.stepInputs.add(name);
    return name;
  };

  addEmbeddings(tokens: string): string {
    const { graph } = this;
    const { spec, backend } = this.context;
    const { tokenEmbedding, embeddingScale, positionEmbedding, embeddingNorm } = spec;
    return graph.shareConstants('embeddings', () => {
      const tokenRows = backend.addEmbedding(graph, tokenEmbedding, tokens);
      let embeddings = addScale(graph, backend.activationType, tokenRows, embeddingScale);
      if (positionEmbedding) {
        const positionRows = backend.addEmbedding(graph, positionEmbedding, this.getStepInput('positions'));
        embeddings = graph.addNode('Add', [embeddings, positionRows]);
      }
      return embeddingNorm ? backend.addNorm(graph, embeddings, embeddingNorm) : embeddings;
    });
  }

  addNorm(input: string, norm: Norm): string {
    const { backend } = this.context;
    return backend.normalizeInput?.(this.graph, input, norm) ?? backend.addNorm(this.graph, input, norm);
  }

  /** Returns the input of `addAttention`. */
  addQkv(mixer: Attention, hiddenStates: string): string {
    const projections = [...mixer.qkv, mixer.indexer?.projection, mixer.outputGate].filter(
      (part) => part !== undefined,
    );
    return this.context.backend.addLinear(this.graph, hiddenStates, { norm: mixer.inputNorm, projections });
  }

  /** Returns the input of the mixer's output projection. */
  addAttention(
    mixer: Attention,
    qkv: string,
    options: Pick<AttentionLayer, 'queryIndices' | 'isCacheOnly'> & { readonly placement: KvPlacement },
  ): string {
    const { graph } = this;
    const { spec, backend, caches, cacheLayout } = this.context;
    const { headCount, kvHeadCount, headSize, attentionScale, slidingWindow, rope } = mixer;
    const ropeTables =
      rope &&
      this.context.ropeTables.getOrInsertComputed(rope, () =>
        addRopeConstants(graph, backend.activationType, rope, spec.maxModelLength),
      );
    const headNorms = [mixer.queryNorm, mixer.keyNorm, mixer.valueNorm];
    const [queryWeights, keyWeights, valueWeights] = headNorms.map(
      (norm) => norm && addNormConstants(graph, backend.activationType, norm)[0],
    );
    const { keys, values } = options.placement;
    return backend.addAttention(graph, {
      ...options,
      headCount,
      kvHeadCount,
      headSize,
      attentionScale,
      slidingWindow,
      sinks: mixer.sinks && addWeightConstant(graph, backend.activationType, mixer.sinks),
      indexer: mixer.indexer,
      qkv,
      writesKv: mixer.kvSourceLayer === undefined,
      hasOutputGate: mixer.outputGate !== undefined,
      caches: [caches[keys.tensorIndex]!, caches[values.tensorIndex]!],
      pageStride: cacheLayout.pool.pageStride,
      pagesPerBlock: cacheLayout.cacheGroups?.slidingWindow?.pagesPerBlock ?? 0,
      ropeTables: ropeTables ?? [],
      rotarySize: rope ? 2 * rope.inverseFrequencies.length : 0,
      ropeTableWidth: rope ? getRopeTableWidth(rope) : 0,
      headNormWeights: [queryWeights, keyWeights, valueWeights],
      headNormEpsilon: headNorms.find((norm) => norm)?.epsilon ?? 1e-6,
      getStepInput: this.getStepInput,
    });
  }

  /** Returns the input of the mixer's output projection. */
  addGatedDeltaNet(mixer: GatedDeltaNet, hiddenStates: string, placement: StatePlacement): string {
    const { graph } = this;
    const { backend } = this.context;
    const input = backend.addLinear(graph, hiddenStates, { norm: mixer.inputNorm, projections: mixer.inputs });
    return backend.gatedDeltaNet!.addNodes(graph, { mixer, input, ...this.describeState(placement) });
  }

  describeState(placement: StatePlacement): RecurrentLayer {
    const { caches, cacheLayout } = this.context;
    return {
      pool: caches[0]!,
      pageStride: cacheLayout.pool.pageStride,
      placement,
      pagesPerState: cacheLayout.cacheGroups!.recurrent!.pagesPerState,
      getStepInput: this.getStepInput,
    };
  }

  addFeedForward(feedForward: DecoderLayer['feedForward'], input: string, target: BranchTarget): string {
    const { graph } = this;
    const { backend } = this.context;
    if (feedForward.kind === 'moe') return addMoe(graph, backend, input, feedForward, target);
    const { inputNorm: norm, up, gate, activation } = feedForward;
    const intermediate = backend.addLinear(graph, input, { norm, projections: [up], gate, activation });
    return addSublayerOutput(graph, backend, intermediate, feedForward, target);
  }
}

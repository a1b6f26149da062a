import { dequantizeWeight } from '../../model/weights/dequantize.ts';
import type { StoredTensor } from '../../model/weights/stored-tensor.ts';
import {
  ACTIVATIONS,
  type Addon,
  CPU_KV_DTYPES,
  type CpuKvDtype,
  type KernelSet,
  NORM_KINDS,
} from '../../native/addon.ts';
import { describeCpuExperts } from './cpu-experts.ts';
import { describeCpuGatedDeltaNet } from './cpu-gated-delta-net.ts';
import { createCpuMtpOperators } from './cpu-mtp-operators.ts';
import { createCpuNgramOperators, createCpuStreamOperators } from './cpu-stream-operators.ts';
import { describeTopKOutputs } from './decoder-graph.ts';
import type { AttentionLayer, ExpertsLayer, GraphBackend, LinearLayer } from './graph-backend.ts';
import { addIndexerNormConstant, getCpuIndexerAttributes, getIndexerKeyType } from './indexer.ts';
import { ONNX_DATA_TYPES } from './onnx/data-types.ts';
import type { Graph, NodeOptions } from './onnx/graph.ts';
import { addPackedConstants, type PackedFloatType, PackedWeights } from './packed-weights.ts';
import { addStandardNorm } from './standard-nodes.ts';
import { addNormConstants, addWeightConstant } from './weight-constants.ts';

export interface CpuBackendOptions {
  readonly addon: Addon;
  readonly kernels: KernelSet;
  readonly threads: number;
  readonly weightFormat: PackedFloatType;
  readonly kvFormat: CpuKvDtype;
  /** A table that is also the LM head's weight, and whose rows are read from the packed head. */
  readonly tiedEmbedding?: StoredTensor;
}

const TIED_WEIGHTS = 'tiedWeights';

/** Emits the addon's custom operators, with f32 activations. */
export function createCpuBackend(options: CpuBackendOptions): GraphBackend {
  const { addon, kernels, threads, weightFormat, kvFormat, tiedEmbedding } = options;
  const createNodeOptions = (attributes: NodeOptions['attributes'], outputs?: readonly string[]): NodeOptions => ({
    domain: 'ai.reprise',
    attributes: { ...attributes, kernel_set: kernels.index, thread_count: threads },
    outputs,
  });

  // The decoder graph reads the table before it adds the LM head.
  let tiedWeights = TIED_WEIGHTS;
  const packLayer = (layer: LinearLayer) => new PackedWeights(addon, kernels, weightFormat, layer);

  function addLinear(graph: Graph, input: string, layer: LinearLayer, packed = packLayer(layer)): string {
    const { norm, activation, gate, multiplier, scale = 1, softCap = 0, residual, output } = layer;
    const [normWeight, normBias] = norm ? addNormConstants(graph, 'f32', norm) : [];
    const [weights, bias] = addPackedConstants(graph, [packed]);
    if (layer.projections[0]!.weight === tiedEmbedding) {
      graph.resolveForwardReference(TIED_WEIGHTS, weights);
      tiedWeights = weights;
    }
    const attributes = {
      output_size: packed.outputSize,
      format: packed.format,
      norm: NORM_KINDS[norm?.kind ?? 'none'],
      epsilon: { float: norm?.epsilon ?? 0 },
      activation: ACTIVATIONS[activation ?? 'none'],
      gated: gate ? 1 : 0,
      scale: { float: scale },
      soft_cap: { float: softCap },
    };
    const inputs = [input, weights, bias, normWeight, normBias, residual, multiplier];
    return graph.addNode('Linear', inputs, createNodeOptions(attributes, output ? [output] : undefined));
  }

  function addEmbedding(graph: Graph, table: StoredTensor, indices: string): string {
    if (table === tiedEmbedding) {
      const [rowCount, rowSize] = table.shape as [number, number];
      const attributes = { row_count: rowCount, row_size: rowSize, is_bf16: Number(weightFormat === 'bf16') };
      return graph.addNode('PackedGather', [tiedWeights, indices], createNodeOptions(attributes));
    }
    const rows = graph.addNode('Gather', [addWeightConstant(graph, table.type, table), indices]);
    return graph.addNode('Cast', [rows], { attributes: { to: ONNX_DATA_TYPES.f32 } });
  }

  function addExperts(graph: Graph, input: string, layer: ExpertsLayer): string {
    const { norm = layer.norm, projection, logitsScale } = layer.router;
    // A rounding error in the router can select another expert, so it is f32 in every weight format.
    const weight = dequantizeWeight(projection.weight);
    const router = { norm, projections: [{ ...projection, weight }], scale: logitsScale };
    const routerLogits = addLinear(graph, input, router, new PackedWeights(addon, kernels, 'f32', router));
    const { inputs, attributes } = describeCpuExperts(graph, { input, routerLogits }, layer, packLayer);
    return graph.addNode('Experts', inputs, createNodeOptions(attributes));
  }

  function addAttention(graph: Graph, layer: AttentionLayer): string {
    const { placement, getStepInput } = layer;
    const pageTables =
      placement.windowPageIndex === undefined
        ? [getStepInput('pageTable'), undefined]
        : [getStepInput('windowPages'), getStepInput('windowRowOffsets')];
    const sequenceInputs = [getStepInput('cuSeqlensQ'), getStepInput('pastLengths'), ...pageTables, layer.queryIndices];
    const [cosines, sines] = layer.ropeTables;
    const attributes = {
      head_count: layer.headCount,
      kv_head_count: layer.kvHeadCount,
      head_size: layer.headSize,
      scale: { float: layer.attentionScale },
      sliding_window: layer.slidingWindow ?? -1,
      writes_kv: Number(layer.writesKv),
      is_cache_only: Number(layer.isCacheOnly ?? false),
      has_output_gate: Number(layer.hasOutputGate),
      rotary_size: layer.rotarySize,
      head_norm_epsilon: { float: layer.headNormEpsilon },
      format: CPU_KV_DTYPES[kvFormat],
      key_offset: placement.keys.byteOffset,
      value_offset: placement.values.byteOffset,
      window_page_index: placement.windowPageIndex ?? 0,
      ...getCpuIndexerAttributes(layer),
    };
    const indexerNorms = layer.indexer && addIndexerNormConstant(graph, 'f32', layer.indexer);
    const inputs = [
      layer.qkv,
      ...layer.caches,
      ...sequenceInputs,
      cosines,
      sines,
      ...layer.headNormWeights,
      layer.sinks,
      indexerNorms,
    ];
    return graph.addNode('PagedAttention', inputs, createNodeOptions(attributes));
  }

  return {
    activationType: 'f32',
    kvFormat: {
      pageSize: addon.pageSize,
      type: 'u8',
      getBlockShape: ({ kvHeadCount, headSize }) => [
        kvHeadCount * addon.getPageBytesPerHead(CPU_KV_DTYPES[kvFormat], headSize),
      ],
      supportsArena: true,
      indexerKeyType: getIndexerKeyType(kvFormat),
    },
    supportsQueryIndices: true,
    gatedDeltaNet: {
      getStateUnits: ({ keyHeadSize, valueHeadSize, convolutionSize, valueHeadCount }) => ({
        unitBytes: addon.getDeltaNetUnitBytes(keyHeadSize, valueHeadSize, convolutionSize),
        unitCount: valueHeadCount,
      }),
      addNodes(graph, layer) {
        const { inputs, attributes } = describeCpuGatedDeltaNet(graph, layer);
        return graph.addNode('GatedDeltaNet', inputs, createNodeOptions(attributes));
      },
    },
    mtpOperators: createCpuMtpOperators(createNodeOptions, weightFormat, packLayer),
    ngramOperators: createCpuNgramOperators(createNodeOptions),
    streamOperators: createCpuStreamOperators(createNodeOptions),
    addEmbedding,
    addNorm: (graph, input, norm) => addStandardNorm(graph, 'f32', input, norm),
    addLinear,
    addExperts,
    addAttention,
    addTopK(graph, logits, temperatures) {
      const outputs = describeTopKOutputs(addon.candidateCount).map((output) => graph.addOutput(output));
      graph.addNode('TopK', [logits, temperatures], createNodeOptions({}, outputs));
    },
  };
}

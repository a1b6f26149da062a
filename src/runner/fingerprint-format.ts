import type { PageLayout, PageSegment } from '../common/page-layout.ts';
import {
  type Attention,
  type DecoderLayer,
  type DenseMlp,
  type Expert,
  type GatedDeltaNet,
  type HyperConnection,
  type Indexer,
  listAttentionMixers,
  type ModelSpec,
  type Moe,
  type Norm,
  type PerLayerEmbedding,
  type PerLayerInput,
  type Projection,
  type RopeSpec,
  type Router,
  type SharedExpert,
} from '../model/model-spec.ts';
import type { MtpHead } from '../model/mtp-spec.ts';
import type { NgramEmbedding, NgramHash, NgramTable } from '../model/ngram-spec.ts';
import {
  isQuantized,
  type QuantizedWeight,
  type Weight,
  type WeightEncoding,
} from '../model/weights/quantized-weight.ts';
import type { StoredTensor } from '../model/weights/stored-tensor.ts';

// The JSON that `Fingerprint` hashes. Page keys on disk and in Redis derive from it, so it is a stored format: its
// keys, their order and its string values (architecture names, norm kinds, activations, dtypes) must not change.

/**
 * Maps every field of `Value` to its stored key and an optional serializer, in stored order, or to null if the field
 * is not hashed. A field that affects KV must be hashed. An undefined value is omitted, so a new optional field leaves
 * the fingerprints of the models that do not set it unchanged.
 */
type StoredFields<Value> = {
  readonly [Field in keyof Value]-?:
    | readonly [storedKey: string, serialize?: (value: NonNullable<Value[Field]>) => unknown]
    | null;
};

function createSerializer<Value>(fields: StoredFields<Value>) {
  return (value: Value): Record<string, unknown> => {
    const record: Record<string, unknown> = {};
    for (const field of Object.keys(fields) as (keyof Value)[]) {
      const fieldValue = value[field];
      if (!fields[field] || fieldValue == null) continue;
      const [storedKey, serialize] = fields[field];
      record[storedKey] = serialize ? serialize(fieldValue) : fieldValue;
    }
    return record;
  };
}

/** The tensor's bytes are hashed separately, by `Fingerprint.addConstant`. */
const serializeTensor = createSerializer<StoredTensor>({
  name: ['name'],
  type: ['type'],
  shape: ['shape'],
  read: null,
});

const serializeEncoding = createSerializer<WeightEncoding>({
  valueType: ['valueType'],
  groups: ['groups', ({ size, scaleType, hasZeroPoints }) => [size, scaleType, hasZeroPoints]],
  hasRowScales: ['hasRowScales'],
});

const serializeQuantizedWeight = createSerializer<QuantizedWeight>({
  name: ['name'],
  shape: ['shape'],
  encoding: ['encoding', serializeEncoding],
  inputOrder: ['isReordered', () => true],
  readRows: null,
});

const serializeWeight = (weight: Weight) =>
  isQuantized(weight) ? serializeQuantizedWeight(weight) : serializeTensor(weight);

const serializeNorm = createSerializer<Norm>({
  kind: ['kind'],
  epsilon: ['epsilon'],
  weight: ['weight', serializeTensor],
  weightOffset: ['weightOffset'],
  bias: ['bias', serializeTensor],
});

const serializeProjection = createSerializer<Projection>({
  transposed: ['transposed'],
  weight: ['weight', serializeWeight],
  bias: ['bias', serializeTensor],
});

const serializeRope = createSerializer<RopeSpec>({
  // Stored as an object keyed by index.
  inverseFrequencies: ['inverseFrequencies', (values) => Object.fromEntries(values.entries())],
  attentionFactor: ['attentionFactor'],
});

const serializeProjections = (projections: readonly Projection[]) => projections.map(serializeProjection);

const HEAD_FIELDS = ['headCount', 'kvHeadCount', 'headSize', 'attentionScale'] as const;
type Heads = Pick<Attention, (typeof HEAD_FIELDS)[number]>;
type HeadNorms = Pick<Attention, 'queryNorm' | 'keyNorm' | 'valueNorm'>;

const serializeHeadNorms = createSerializer<HeadNorms>({
  queryNorm: ['query', serializeNorm],
  keyNorm: ['key', serializeNorm],
  valueNorm: ['value', serializeNorm],
});

const serializeIndexer = createSerializer<Indexer>({
  headCount: ['headCount'],
  headSize: ['headSize'],
  tokensPerGroup: ['tokensPerGroup'],
  selectedGroupCount: ['selectedGroupCount'],
  projection: ['projection', serializeProjection],
  queryNorm: ['queryNorm', serializeNorm],
  keyNorm: ['keyNorm', serializeNorm],
});

const serializeAttentionFields = createSerializer<Omit<Attention, keyof HeadNorms> & { headNorms?: HeadNorms }>({
  kind: null,
  rope: ['rotary', serializeRope],
  slidingWindow: ['windowTokens'],
  inputNorm: ['attentionNorm', serializeNorm],
  qkv: ['qkv', serializeProjections],
  headNorms: ['headNorms', serializeHeadNorms],
  output: ['attentionOutput', serializeProjection],
  outputNorm: ['attentionOutputNorm', serializeNorm],
  headCount: ['headCount'],
  kvHeadCount: ['kvHeadCount'],
  headSize: ['headSize'],
  attentionScale: ['attentionScale'],
  kvSourceLayer: ['kvSourceLayer'],
  outputGate: ['outputGate', serializeProjection],
  sinks: ['sinks', serializeTensor],
  indexer: ['indexer', serializeIndexer],
});

/** The model's record holds `modelHeads`, so a layer's record holds only the head fields that differ from them. */
function serializeAttention(attention: Attention, modelHeads: Heads): Record<string, unknown> {
  const hasHeadNorms = attention.queryNorm ?? attention.keyNorm ?? attention.valueNorm;
  const record = serializeAttentionFields({ ...attention, headNorms: hasHeadNorms && attention });
  for (const field of HEAD_FIELDS) if (attention[field] === modelHeads[field]) delete record[field];
  return record;
}

const serializeGatedDeltaNet = createSerializer<GatedDeltaNet>({
  kind: ['mixer'],
  keyHeadCount: ['keyHeadCount'],
  valueHeadCount: ['valueHeadCount'],
  keyHeadSize: ['keyHeadSize'],
  valueHeadSize: ['valueHeadSize'],
  inputNorm: ['inputNorm', serializeNorm],
  inputs: ['inputs', serializeProjections],
  convolutionSize: ['convolutionSize'],
  convolution: ['convolution', serializeTensor],
  logDecayRate: ['logDecayRate', serializeTensor],
  timeStepBias: ['timeStepBias', serializeTensor],
  headNorm: ['headNorm', serializeNorm],
  hasSigmoidGate: ['hasSigmoidGate'],
  output: ['output', serializeProjection],
  outputNorm: ['outputNorm', serializeNorm],
});

const serializeDenseMlp = createSerializer<DenseMlp>({
  kind: null,
  inputNorm: ['mlpNorm', serializeNorm],
  gate: ['gate', serializeProjection],
  up: ['up', serializeProjection],
  activation: ['activation'],
  output: ['down', serializeProjection],
  outputNorm: ['mlpOutputNorm', serializeNorm],
});

const serializeRouter = createSerializer<Router>({
  norm: ['norm', serializeNorm],
  projection: ['projection', serializeProjection],
  logitsScale: ['logitsScale'],
  expertsPerToken: ['expertsPerToken'],
  normalizesSelected: ['normalizesSelected'],
  expertScales: ['expertScales', serializeTensor],
});

const serializeExpert = createSerializer<Expert>({
  gate: ['gate', serializeProjection],
  up: ['up', serializeProjection],
  output: ['down', serializeProjection],
});

const serializeSharedExpert = ({ outputGate, ...mlp }: SharedExpert) => ({
  ...serializeDenseMlp(mlp),
  outputGate: outputGate && serializeProjection(outputGate),
});

const serializeMoe = createSerializer<Moe>({
  kind: null,
  inputNorm: ['mlpNorm', serializeNorm],
  router: ['router', serializeRouter],
  experts: ['experts', (experts) => experts.map(serializeExpert)],
  activation: ['activation', (value) => (typeof value === 'string' ? value : [value.alpha, value.limit])],
  expertsNorm: ['expertsNorm', serializeNorm],
  sharedExpert: ['sharedExpert', serializeSharedExpert],
  outputNorm: ['mlpOutputNorm', serializeNorm],
});

const serializePerLayerInput = createSerializer<PerLayerInput>({
  gate: ['gate', serializeProjection],
  activation: ['activation'],
  output: ['output', serializeProjection],
  outputNorm: ['outputNorm', serializeNorm],
});

const serializeHyperConnection = createSerializer<HyperConnection>({
  streamCount: ['streamCount'],
  norm: ['norm', serializeNorm],
  down: ['down', serializeProjection],
  up: ['up', serializeProjection],
  injection: ['injection', serializeWeight],
});

const serializeNgramHash = createSerializer<NgramHash>({
  multipliers: ['multipliers', String],
  rowCounts: ['rowCounts', String],
  firstRows: ['firstRows', String],
});

/** The shards are hashed as one constant. */
const serializeNgramTable = createSerializer<NgramTable>({
  type: ['type'],
  rowCount: ['rowCount'],
  columnCount: ['columnCount'],
  values: null,
  groupScales: null,
  scale: ['scale'],
});

const serializeNgramEmbedding = createSerializer<NgramEmbedding>({
  ngramSize: ['ngramSize'],
  headsPerNgram: ['headsPerNgram'],
  eosTokenId: ['eosTokenId'],
  hash: ['hash', serializeNgramHash],
  table: ['table', serializeNgramTable],
  key: ['key', serializeProjection],
  value: ['value', serializeProjection],
  keyNorm: ['keyNorm', serializeNorm],
  queryNorm: ['queryNorm', serializeNorm],
  convolutionNorm: ['convolutionNorm', serializeNorm],
  convolutionSize: ['convolutionSize'],
  convolution: ['convolution', serializeTensor],
});

const serializeLayerFields = createSerializer<Omit<DecoderLayer, 'mixer' | 'feedForward'>>({
  connections: ['connections', ({ mixer, feedForward }) => [mixer, feedForward].map(serializeHyperConnection)],
  ngramEmbedding: ['ngramEmbedding', serializeNgramEmbedding],
  residualScale: ['residualScale'],
  perLayerInput: ['perLayerInput', serializePerLayerInput],
  outputScale: ['outputScale', serializeTensor],
});

/** A layer's record is flat, so the stored keys of its parts must be distinct. */
function serializeLayer({ mixer, feedForward, ...fields }: DecoderLayer, modelHeads: Heads): Record<string, unknown> {
  return {
    ...(mixer.kind === 'attention' ? serializeAttention(mixer, modelHeads) : serializeGatedDeltaNet(mixer)),
    ...(feedForward.kind === 'dense' ? serializeDenseMlp(feedForward) : serializeMoe(feedForward)),
    ...serializeLayerFields(fields),
  };
}

const serializePerLayerEmbedding = createSerializer<PerLayerEmbedding>({
  size: ['size'],
  table: ['table', serializeTensor],
  tableScale: ['tableScale'],
  projection: ['projection', serializeProjection],
  projectionScale: ['projectionScale'],
  norm: ['norm', serializeNorm],
  outputScale: ['outputScale'],
});

const serializeMtpHead = createSerializer<MtpHead>({
  embeddingNorm: ['embeddingNorm', serializeNorm],
  hiddenNorm: ['hiddenNorm', serializeNorm],
  input: ['input', serializeProjection],
  embeddingProjection: ['embeddingProjection', serializeProjection],
  // Its head shape is the model's.
  layer: ['layer', (layer) => serializeLayer(layer, layer.mixer)],
  finalNorm: null,
  finalConnection: null,
  lmHead: null,
});

const serializeModelFields = createSerializer<Omit<ModelSpec, 'layers'> & Heads & { layers: unknown[] }>({
  architecture: ['family'],
  headCount: ['headCount'],
  kvHeadCount: ['kvHeadCount'],
  headSize: ['headSize'],
  vocabularySize: ['vocabularySize'],
  hiddenSize: ['hiddenSize'],
  tokenEmbedding: ['tokenEmbedding', serializeTensor],
  lmHead: ['unembedding', serializeWeight],
  maxModelLength: ['contextTokens'],
  attentionScale: ['attentionScale'],
  embeddingScale: ['embeddingScale'],
  positionEmbedding: ['positionEmbedding', serializeTensor],
  embeddingNorm: ['embeddingNorm', serializeNorm],
  perLayerEmbedding: ['perLayerEmbedding', serializePerLayerEmbedding],
  layers: ['layers'],
  finalConnection: ['finalConnection', serializeHyperConnection],
  finalNorm: ['finalNorm', serializeNorm],
  mtpHead: ['mtpHead', serializeMtpHead],
  mtpHeadError: null,
  longRopeLength: null,
  unusedTensorNames: null,
  logitsScale: null,
  logitsSoftCap: null,
});

/** GPT-2's record starts with these stored keys. The remaining keys follow in the usual order. */
const GPT2_LEADING_KEYS = ['family', 'vocabularySize', 'hiddenSize', 'tokenEmbedding', 'unembedding', 'contextTokens'];

export function serializeModelSpec(spec: ModelSpec): Record<string, unknown> {
  const modelHeads: Heads = listAttentionMixers(spec)[0]!;
  const layers = spec.layers.map((layer) => serializeLayer(layer, modelHeads));
  const record = serializeModelFields({ ...modelHeads, ...spec, layers });
  if (spec.architecture !== 'gpt2') return record;
  return { ...Object.fromEntries(GPT2_LEADING_KEYS.map((key) => [key, record[key]])), ...record };
}

const serializeSegment = createSerializer<PageSegment>({
  rows: ['rows'],
  slotBytes: ['slotBytes'],
  interleavedBytes: ['interleavedBytes'],
});

export const serializePageLayout = createSerializer<PageLayout>({
  pageSize: ['pageTokens'],
  segments: ['bands', (segments) => segments.map(serializeSegment)],
  // The model's layers determine the other fields.
  groups: ['statePageBytes', ({ statePageBytes }) => statePageBytes],
});

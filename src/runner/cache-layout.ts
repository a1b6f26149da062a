import type { CacheGroups, PoolGeometry } from '../common/cache-groups.ts';
import { SetupError } from '../common/errors.ts';
import {
  type Attention,
  type DecoderLayer,
  type GatedDeltaNet,
  listAttentionMixers,
  listLayers,
  type ModelSpec,
} from '../model/model-spec.ts';
import { getHiddenStateSize } from '../model/mtp-spec.ts';
import { getNgramStateSize } from '../model/ngram-spec.ts';
import { getTensorBytes } from '../model/weights/tensor-bytes.ts';
import type { DataType } from './graph/onnx/data-types.ts';

/** The page stride of an arena is a multiple of this, so that every page has the alignment of the first. */
const PAGE_ALIGNMENT_BYTES = 256;

export type KvShape = Pick<Attention, 'kvHeadCount' | 'headSize'>;

/** A recurrent layer's state, divided into equally sized units. A unit is contiguous and lies within one page. */
export interface StateUnits {
  readonly unitBytes: number;
  readonly unitCount: number;
}

/** How a backend stores KV. */
export interface KvFormat {
  readonly pageSize: number;
  /** The element type of the pool's tensors. */
  readonly type: DataType;
  /** The shape of one block of one layer's keys, or of its values. */
  getBlockShape(shape: KvShape): number[];
  /** Whether the kernels take a page stride and an offset. If not, each cache must be a dense tensor. */
  readonly supportsArena: boolean;
  /** The element type of an indexer's keys. Absent if the backend cannot run sparse attention. */
  readonly indexerKeyType?: DataType;
}

/** In page `p`, a cache starts at byte `p * pool.pageStride + byteOffset` of pool tensor `tensorIndex`. */
export interface CacheLocation {
  readonly tensorIndex: number;
  readonly byteOffset: number;
}

export interface KvPlacement {
  readonly kind: 'kv';
  /** Which of a window block's `pagesPerBlock` pages holds the layer. Undefined if it is in the full-attention page. */
  readonly windowPageIndex?: number;
  readonly keys: CacheLocation;
  readonly values: CacheLocation;
  /** One block of the keys, or of the values. */
  readonly blockBytes: number;
  /** The block that follows the values, with one vector of the layer's indexer for each token. The pool is an arena. */
  readonly indexerKeys?: CacheLocation & { readonly blockBytes: number };
}

/** The caches of one block of a layer, in stored order. */
export function listLayerCaches({ keys, values, blockBytes, indexerKeys }: KvPlacement) {
  return [{ ...keys, blockBytes }, { ...values, blockBytes }, ...(indexerKeys ? [indexerKeys] : [])];
}

/**
 * The layer has the units from `firstUnit`. Unit `u` is in the state's page `floor(u / unitsPerPage)`, at byte
 * `(u % unitsPerPage) * unitBytes`. The pool is an arena.
 */
export interface StatePlacement extends StateUnits {
  readonly kind: 'state';
  readonly firstUnit: number;
  readonly unitsPerPage: number;
  /** The last of the layer's units, which hold the state of its `ngramEmbedding`. */
  readonly ngram?: StatePlacement;
}

/** Either one arena tensor that holds whole pages, or one tensor per cache, which each hold their part of every page. */
export interface PoolTensors {
  readonly tensorCount: number;
  readonly type: DataType;
  /** A tensor's shape is `[pageCount, ...pageShape]`. */
  readonly pageShape: readonly number[];
  /** The bytes of `pageShape`. */
  readonly pageStride: number;
}

/** Where each layer's KV or recurrent state is stored in the pool's pages. */
export interface CacheLayout extends PoolGeometry {
  /** One page, over all of the pool's tensors. */
  readonly pageBytes: number;
  readonly pool: PoolTensors;
  /** By layer index, followed by those of `mtp`. A layer with a `kvSourceLayer` has the same object as its source. */
  readonly placements: readonly (KvPlacement | StatePlacement)[];
  /** The MTP head's KV, and the last hidden state as f32. */
  readonly mtp?: { readonly kv: KvPlacement; readonly state: StatePlacement };
}

const sum = (values: readonly number[]) => values.reduce((total, value) => total + value, 0);

/**
 * A page is as large as one block of all full-attention layers, or without them, of all sliding-window layers. Within a
 * group, layers follow each other in layer order, keys before values, and one that does not fit starts the next page.
 */
export function createCacheLayout(
  spec: ModelSpec,
  format: KvFormat,
  getStateUnits?: (mixer: GatedDeltaNet) => StateUnits,
): CacheLayout {
  const mixers = listLayers(spec).map(({ mixer }) => mixer);
  const kvOwners = listAttentionMixers(spec).filter(({ kvSourceLayer }) => kvSourceLayer === undefined);
  const isWindowed = ({ slidingWindow = Infinity }: Attention) => slidingWindow < spec.maxModelLength;
  const [fullLayers, windowLayers] = [kvOwners.filter((mixer) => !isWindowed(mixer)), kvOwners.filter(isWindowed)];
  const recurrentLayers = mixers.filter((mixer) => mixer.kind === 'gated-delta-net');
  const headShapes = new Set(kvOwners.map(({ kvHeadCount, headSize }) => `${kvHeadCount} of size ${headSize}`));
  if (recurrentLayers.length > 0 && !(getStateUnits && format.supportsArena)) {
    throw new SetupError('This model has Gated DeltaNet layers, which only the CPU and the fused CUDA kernels run.');
  }
  const hasIndexer = kvOwners.some(({ indexer }) => indexer);
  if (hasIndexer && !(format.indexerKeyType && format.supportsArena)) {
    throw new SetupError('This model has sparse attention, which only the CPU and the fused CUDA kernels run.');
  }
  if (headShapes.size > 1 && !format.supportsArena) {
    const shapes = [...headShapes].join(', and ');
    throw new SetupError(
      `This model's KV heads differ by layer (${shapes}), which needs the CPU or the fused CUDA kernels.`,
    );
  }

  const getBlockBytes = (mixer: Attention) => getTensorBytes(format.type, format.getBlockShape(mixer));
  const getIndexerBytes = ({ indexer }: Attention) =>
    indexer ? getTensorBytes(format.indexerKeyType!, [format.pageSize, indexer.headSize]) : 0;
  const getLayerBytes = (mixer: Attention) => 2 * getBlockBytes(mixer) + getIndexerBytes(mixer);
  const stateUnits = recurrentLayers.map((mixer) => getStateUnits!(mixer));
  const unitBytes = Math.max(0, ...stateUnits.map((units) => units.unitBytes));
  const minPageBytes = Math.max(
    sum((fullLayers.length > 0 ? fullLayers : windowLayers).map(getLayerBytes)),
    ...windowLayers.map(getLayerBytes),
    unitBytes,
  );
  const hasGroups = windowLayers.length > 0 || recurrentLayers.length > 0;
  const isArena = format.supportsArena && (hasGroups || hasIndexer || headShapes.size > 1);
  const pool = isArena ? describeArena(format, minPageBytes) : describeDenseTensors(format, kvOwners[0]!, minPageBytes);
  const pageBytes = pool.tensorCount * pool.pageStride;

  const placements = new Map<Attention | GatedDeltaNet, KvPlacement | StatePlacement>();
  const locate = (byte: number) => ({
    tensorIndex: Math.floor(byte / pool.pageStride),
    byteOffset: byte % pool.pageStride,
  });
  /** Returns the number of pages that one block of `layers` takes. */
  const placeKvLayers = (layers: readonly Attention[]): number => {
    let [pageIndex, byte] = [0, 0];
    for (const mixer of layers) {
      const blockBytes = getBlockBytes(mixer);
      if (byte + getLayerBytes(mixer) > pageBytes) [pageIndex, byte] = [pageIndex + 1, 0];
      const windowPageIndex = isWindowed(mixer) ? pageIndex : undefined;
      const [keys, values] = [locate(byte), locate(byte + blockBytes)];
      const indexerKeys = mixer.indexer && { ...locate(byte + 2 * blockBytes), blockBytes: getIndexerBytes(mixer) };
      placements.set(mixer, { kind: 'kv', windowPageIndex, keys, values, blockBytes, indexerKeys });
      byte += getLayerBytes(mixer);
    }
    return pageIndex + 1;
  };
  placeKvLayers(fullLayers);
  const pagesPerBlock = placeKvLayers(windowLayers);

  const unitsPerPage = Math.floor(pageBytes / unitBytes);
  let firstUnit = 0;
  for (const [index, { unitCount }] of stateUnits.entries()) {
    const mixer = recurrentLayers[index]!;
    const placement = { kind: 'state', firstUnit, unitCount, unitBytes, unitsPerPage } as const;
    const placed = appendNgramState(placement, spec.layers[mixers.indexOf(mixer)]!);
    placements.set(mixer, placed);
    firstUnit += placed.unitCount;
  }
  let mtp: CacheLayout['mtp'];
  if (spec.mtpHead) {
    const unitCount = Math.ceil(getTensorBytes('f32', [getHiddenStateSize(spec.mtpHead)]) / unitBytes);
    const kv = placements.get(spec.mtpHead.layer.mixer) as KvPlacement;
    mtp = { kv, state: { kind: 'state', firstUnit, unitCount, unitBytes, unitsPerPage } };
    firstUnit += unitCount;
  }

  const windowSize = Math.max(...windowLayers.map(({ slidingWindow }) => slidingWindow!));
  const cacheGroups: CacheGroups = {
    hasFullAttention: fullLayers.length > 0,
    ...(windowLayers.length > 0 && { slidingWindow: { windowSize, pagesPerBlock } }),
    ...(recurrentLayers.length > 0 && { recurrent: { pagesPerState: Math.ceil(firstUnit / unitsPerPage) } }),
  };
  const getOwner = (mixer: Attention | GatedDeltaNet) =>
    mixer.kind === 'attention' && mixer.kvSourceLayer !== undefined ? mixers[mixer.kvSourceLayer]! : mixer;
  return {
    pageSize: format.pageSize,
    cacheGroups: hasGroups ? cacheGroups : undefined,
    pageBytes,
    pool,
    placements: [...mixers.map((mixer) => placements.get(getOwner(mixer))!), ...(mtp ? [mtp.state] : [])],
    mtp,
  };
}

function appendNgramState(placement: StatePlacement, { ngramEmbedding }: DecoderLayer): StatePlacement {
  if (!ngramEmbedding) return placement;
  const { firstUnit, unitCount, unitBytes } = placement;
  const stateBytes = getTensorBytes('f32', [getNgramStateSize(ngramEmbedding, ngramEmbedding.convolution.shape[0]!)]);
  const ngram = { ...placement, firstUnit: firstUnit + unitCount, unitCount: Math.ceil(stateBytes / unitBytes) };
  return { ...placement, unitCount: unitCount + ngram.unitCount, ngram };
}

function describeArena({ type }: KvFormat, minPageBytes: number): PoolTensors {
  const pageStride = Math.ceil(minPageBytes / PAGE_ALIGNMENT_BYTES) * PAGE_ALIGNMENT_BYTES;
  return { tensorCount: 1, type, pageShape: [pageStride / getTensorBytes(type, [1])], pageStride };
}

function describeDenseTensors(format: KvFormat, shape: KvShape, pageBytes: number): PoolTensors {
  const pageShape = format.getBlockShape(shape);
  const pageStride = getTensorBytes(format.type, pageShape);
  return { tensorCount: pageBytes / pageStride, type: format.type, pageShape, pageStride };
}

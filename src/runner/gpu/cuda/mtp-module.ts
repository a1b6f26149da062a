import type { ModelSpec } from '../../../model/model-spec.ts';
import type { StateUnits } from '../../cache-layout.ts';
import { encodeStateLayout, type StateLayout } from './delta-net-module.ts';
import { type KernelLaunch, type KernelModule, type KernelTarget, WARP_SIZE } from './kernel-module.ts';
import { VECTOR_WIDTH } from './row-module.ts';

const SHIFT_THREAD_COUNT = 256;
/** One warp reduces the results of all warps. */
const SELECTION_THREAD_COUNT = WARP_SIZE * WARP_SIZE;

export interface MtpSpec extends KernelTarget {
  readonly kind: 'mtp';
}

export const DRAFT_SELECTION_LAUNCHES: readonly KernelLaunch[] = [
  { name: 'selectDraftTokens', threadsPerBlock: SELECTION_THREAD_COUNT, threadsPerRow: SELECTION_THREAD_COUNT },
];

/** Why the kernels cannot run the MTP head of `model`, if they cannot. */
export function getUnsupportedMtpReason({ mtpHead, hiddenSize }: ModelSpec): string | undefined {
  return mtpHead && hiddenSize % VECTOR_WIDTH !== 0
    ? `an MTP head's hidden size is ${hiddenSize}, expected a multiple of ${VECTOR_WIDTH}`
    : undefined;
}

/** The launches and scalars of a `HiddenStateShift`. */
export function describeShift(hiddenStateSize: number, layout: StateLayout & StateUnits, writesStates: boolean) {
  const unitSize = layout.unitBytes / Float32Array.BYTES_PER_ELEMENT;
  const [chunkCount, paddedChunkCount] = [hiddenStateSize / VECTOR_WIDTH, (layout.unitCount * unitSize) / VECTOR_WIDTH];
  const load = { name: 'loadHiddenStates', threadsPerBlock: SHIFT_THREAD_COUNT, threadsPerRow: chunkCount };
  const store = { name: 'storeHiddenStates', threadsPerBlock: SHIFT_THREAD_COUNT, threadsPerRow: paddedChunkCount };
  return {
    launches: writesStates ? [load, store] : [load],
    intArgument: chunkCount,
    longArguments: [...encodeStateLayout(layout), unitSize, paddedChunkCount],
  };
}

const ONE_CHUNK_LAYOUT = {
  pageStride: 0,
  pagesPerState: 1,
  unitsPerPage: 1,
  firstUnit: 0,
  unitCount: 1,
  unitBytes: VECTOR_WIDTH * Float32Array.BYTES_PER_ELEMENT,
};

/** The kernels that move an MTP head's hidden states and select its tokens. They do not depend on the model's shape. */
export class MtpModule implements KernelModule {
  readonly spec: MtpSpec;
  readonly title = 'The MTP kernels';
  readonly files = ['recurrent-state', 'mtp'];
  readonly defines = { SELECTION_THREAD_COUNT };
  readonly launches = [...describeShift(VECTOR_WIDTH, ONE_CHUNK_LAYOUT, true).launches, ...DRAFT_SELECTION_LAUNCHES];

  constructor(spec: MtpSpec) {
    this.spec = spec;
  }
}

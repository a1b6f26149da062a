import type { CacheGroups, RecurrentStateTable, WindowPageTable } from '../common/cache-groups.ts';
import type { PageCopy, PageTransfer } from '../common/page-layout.ts';
import type { SamplingOptions, TokenLogprobs } from '../common/sampling-options.ts';

/**
 * The model runner: the boundary between the engine and a device. Its input and output are plain data.
 *
 * A step is `submit`, `sample` and `collect`. The next step may be submitted once a step has been sampled, and may be
 * sampled once that step has been collected. If a call throws, every KV slot and state that the uncollected steps would
 * have written is undefined, and those steps are discarded. Their copies of slot ranges still take effect, because they
 * move cached KV: if one fails, the error is a `DeviceLostError`.
 */
export interface Runner {
  readonly limits: RunnerLimits;
  /** Starts a step's forward pass. It reads `input` only during the call. */
  submit(input: ModelRunnerInput): void;
  /** Whether the last submitted forward pass is still running. */
  isBusy(): boolean;
  /**
   * The tokens that the MTP head drafted for the last submitted step, in the order of its sequences. It waits only for
   * the draft passes. Required if `maxModelDraftLength` is above 0.
   */
  readDraftTokens?(): Int32Array;
  /** Starts sampling from the logits of the last submitted step, whose rows are in the order of its sequences. */
  sample(requests: readonly SamplingRequest[]): void;
  /** Waits for the samples, but not for a later step. */
  collect(): SamplerOutput;
  /** Applies page copies after every submitted step. */
  copyPages(pageCopies: readonly PageCopy[]): void;
  /** A row of the last step's logits, valid until the next call. For validation only: on a GPU it synchronizes. */
  readLogits(row: number): Float32Array;
  /** A measured replacement for `limits.costModel`. It overwrites pages, so it must precede the first step. */
  measureCostModel?(): StepCostModel;
  /** Required for KV offloading. */
  readonly transfer?: PageTransfer;
  close(): void;
}

/** An unrecoverable device failure. The server exits, so that it can be restarted. */
export class DeviceLostError extends Error {}

export interface RunnerLimits {
  readonly vocabularySize: number;
  readonly maxModelLength: number;
  /** Tokens per KV page. */
  readonly pageSize: number;
  /** Pages are numbered from 0. A page's memory is committed on its first write, so callers should reuse pages. */
  readonly pageCount: number;
  /** Undefined if every layer has full attention. */
  readonly cacheGroups?: CacheGroups;
  /**
   * Whether a `PageCopy` may have `slots`, which lets the cache pack pages. Page number `pageCount` is then a scratch
   * page for copies and for `PageTransfer.read`. A forward pass may overwrite it.
   */
  readonly canCopySlots?: boolean;
  /** The limits of one step. */
  readonly maxBatchTokens: number;
  readonly maxBatchSequences: number;
  readonly maxLogitsRows: number;
  /** Whether `submit` and `sample` return before their work is done, so that the engine should overlap steps. */
  readonly isAsynchronous: boolean;
  /** The maximum `ScheduledSequence.modelDraftLength`. 0 if the model has no MTP head. */
  readonly maxModelDraftLength: number;
  readonly costModel: StepCostModel;
}

/** What a decode step costs, in any one unit. It decides how many draft tokens are worth verifying. */
export interface StepCostModel {
  /** At least two points, by ascending `tokenCount`. The cost is linear between them, and after the last. */
  readonly points: readonly { readonly tokenCount: number; readonly cost: number }[];
  /** A less likely token is never drafted. */
  readonly minAcceptanceProbability: number;
  /** The cost of one pass of the MTP head, as a fraction of the step's cost. */
  readonly draftPassFraction?: number;
}

export interface ModelRunnerInput {
  /** Applied in order before the forward pass. */
  readonly pageCopies: readonly PageCopy[];
  readonly sequences: readonly ScheduledSequence[];
}

export interface ScheduledSequence {
  /** The tokens whose KV this step writes. Never empty. */
  readonly tokens: Int32Array;
  /** The first `count` of `tokens` are placeholders for the previous step's samples. An error code becomes token 0. */
  readonly sampledInputs?: { readonly firstSample: number; readonly count: number };
  /** This many trailing `tokens`, which are all but the first, are placeholders that the MTP head fills. */
  readonly modelDraftLength?: number;
  /** The position of `tokens[0]`. Every earlier position already has KV in `pages`. */
  readonly position: number;
  /**
   * The page table of the full-attention layers. It covers at least `position + tokens.length` positions. In a model
   * without such layers, its entries have no memory and only show which blocks sequences share.
   */
  readonly pages: readonly number[];
  /** Present if `cacheGroups.slidingWindow` is. */
  readonly window?: WindowPageTable;
  /** Present if `cacheGroups.recurrent` is. */
  readonly recurrent?: RecurrentStateTable;
  /** The number of trailing `tokens` that need next-token logits. May be 0. */
  readonly logitsRowCount: number;
  /** Greater than 0. A runner may precompute the softmax denominators for it. */
  readonly temperature: number;
}

/** Constant for one choice. A runner may cache state by this object's identity, and must be able to rebuild it. */
export interface SamplingParams extends SamplingOptions {
  readonly choice: number;
  readonly promptLength: number;
  /** `stopTokenIds` are masked until the output has this many tokens. */
  readonly minTokens: number;
  readonly stopTokenIds: readonly number[];
}

/**
 * Sample `i` is the token at `position + i`, from logits row `firstRow + i`. The choices of one prompt read the same
 * row, so a step can have more samples than `maxLogitsRows`.
 */
export interface SamplingRequest {
  readonly firstRow: number;
  readonly rowCount: number;
  /**
   * The sequence. Tokens before `position` are final, and later ones are draft tokens. Once a sample differs from its
   * draft token, the request's remaining samples are unspecified.
   */
  readonly tokens: Int32Array;
  readonly position: number;
  /** If undefined, each sample is `tokens[position + i]`, for its logprobs. */
  readonly params: SamplingParams | undefined;
  /** For each row, bit `t & 31` of word `t >>> 5` allows token `t`. The masks are read only during `Runner.sample`. */
  readonly masks?: readonly Uint32Array[];
  /**
   * Masks with equal ids are equal, in any request or step, so a runner may keep a copy. Another thread sets an id to
   * NaN before it overwrites the mask of a cancelled request, so the id must be checked again after copying.
   */
  readonly maskIds?: Float64Array;
  /** If set, the samples have logprobs, with this many alternatives. */
  readonly topLogprobs?: number;
}

/** The sample of a row that has a NaN or an overflow. */
export const NON_FINITE_LOGITS = -1;
/** The sample of a row in which the mask and the sampling options leave no token. */
export const NO_ALLOWED_TOKEN = -2;

/** A step's samples, in the order of their requests. It is valid until the next call of `Runner.sample`. */
export interface SamplerOutput {
  /** Token ids, `NON_FINITE_LOGITS` or `NO_ALLOWED_TOKEN`. */
  readonly tokens: Int32Array;
  getLogprobs(sampleIndex: number): TokenLogprobs;
}

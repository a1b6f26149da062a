import type { SamplingParams, SamplingRequest } from '../../runner.ts';
import { hasPenalties, masksStopTokens } from '../../sampling/logits-processor.ts';
import {
  BIAS_COUNT,
  getTileCount,
  IS_PROMPT_TOKEN,
  IS_STOP_TOKEN,
  OUTPUT_COUNT_UNIT,
  TILE_SIZE,
} from '../cuda/sampling-module.ts';

/** Applies changes to the slots' device memory. A slot's `offset` and an update's `index` are in words. */
export interface TokenStateWriter {
  /** Increases whenever the jobs so far are launched. A batch's clears and updates precede all its jobs. */
  readonly batchIndex: number;
  startNextBatch(): void;
  clearSlot(offset: number): void;
  /** See `updateTokenStates` in native/cuda/sampling-tile.cuh. */
  addUpdate(index: number, value: number): void;
}

interface Slot {
  readonly offset: number;
  /** The choice that the slot belongs to. */
  params?: SamplingParams;
  /** The slot counts the output tokens before this position. */
  length: number;
  /** The last batch that used the slot, or -1 if none has. */
  batchIndex: number;
}

export const getSlotWordCount = (vocabularySize: number) => BIAS_COUNT + getTileCount(vocabularySize) * TILE_SIZE;

export function needsTokenStates(params: SamplingParams, position: number): boolean {
  return hasPenalties(params) || params.logitBias.size > 0 || masksStopTokens(params, position - params.promptLength);
}

/**
 * Keeps the bias, the stop tokens and the penalty counts of recently sampled choices on the device, so that a decode
 * step uploads one update for each. No choice releases its slot: the least recently used is cleared and reassigned.
 */
export class TokenStateSlots {
  private readonly writer: TokenStateWriter;
  private readonly slots: Slot[];
  private readonly slotsByParams = new Map<SamplingParams, Slot>();
  private readonly promptBitmask: Int32Array;

  constructor(vocabularySize: number, slotCount: number, writer: TokenStateWriter) {
    const wordCount = getSlotWordCount(vocabularySize);
    this.writer = writer;
    this.slots = Array.from({ length: slotCount }, (_, i) => ({ offset: i * wordCount, length: 0, batchIndex: -1 }));
    this.promptBitmask = new Int32Array(Math.ceil(vocabularySize / 32));
  }

  /** Brings a slot up to `request.position` for a job of the current batch, and returns its offset. */
  acquireSlot(params: SamplingParams, { tokens, position }: SamplingRequest): number {
    const { writer } = this;
    const slot = this.slotsByParams.get(params) ?? this.findLeastRecentSlot();
    const isStale = slot.params !== params || slot.length > position;
    if (slot.batchIndex === writer.batchIndex && (isStale || slot.length < position)) writer.startNextBatch();
    if (isStale) this.initializeSlot(slot, params, tokens);
    if (hasPenalties(params)) {
      for (let index = slot.length; index < position; index++) {
        writer.addUpdate(-(slot.offset + BIAS_COUNT + tokens[index]!), OUTPUT_COUNT_UNIT);
      }
    }
    slot.length = position;
    slot.batchIndex = writer.batchIndex;
    return slot.offset;
  }

  /** Makes every choice rebuild its slot, after updates were lost. */
  invalidate(): void {
    this.slotsByParams.clear();
    for (const slot of this.slots) slot.params = undefined;
  }

  private findLeastRecentSlot(): Slot {
    return this.slots.reduce((oldest, slot) => (slot.batchIndex < oldest.batchIndex ? slot : oldest));
  }

  private initializeSlot(slot: Slot, params: SamplingParams, tokens: Int32Array): void {
    const { writer } = this;
    const statesOffset = slot.offset + BIAS_COUNT;
    if (slot.batchIndex >= 0) writer.clearSlot(slot.offset);
    if (slot.params) this.slotsByParams.delete(slot.params);
    this.slotsByParams.set(params, slot);
    Object.assign(slot, { params, length: params.promptLength, batchIndex: writer.batchIndex });
    this.writeBiases(slot.offset, params.logitBias);
    if (params.minTokens > 0)
      for (const token of params.stopTokenIds) writer.addUpdate(statesOffset + token, IS_STOP_TOKEN);
    if (params.repetitionPenalty === 1) return;
    const bitmask = this.promptBitmask.fill(0);
    for (let index = 0; index < params.promptLength; index++) {
      const token = tokens[index]!;
      if ((bitmask[token >>> 5]! & (1 << token)) === 0) writer.addUpdate(statesOffset + token, IS_PROMPT_TOKEN);
      bitmask[token >>> 5]! |= 1 << token;
    }
  }

  /** Each distinct bias is stored once. The first is 0, for the tokens that have none. */
  private writeBiases(offset: number, logitBias: SamplingParams['logitBias']): void {
    const biasIndices = new Map([[0, 0]]);
    for (const [token, bias] of logitBias) {
      const biasIndex = biasIndices.getOrInsert(bias, biasIndices.size);
      if (biasIndex === BIAS_COUNT) {
        throw new RangeError(
          `logitBias must have fewer than ${BIAS_COUNT} distinct values, got ${logitBias.size} entries`,
        );
      }
      this.writer.addUpdate(offset + BIAS_COUNT + token, biasIndex);
    }
    const biasBits = new Int32Array(Float32Array.from(biasIndices.keys()).buffer);
    for (let index = 1; index < biasBits.length; index++) this.writer.addUpdate(offset + index, biasBits[index]!);
  }
}

import { type ChannelMemory, HEADER_BYTES, MAX_MASK_ROWS } from './mask-channel.ts';
import { MaskSignals } from './mask-signals.ts';

const MAX_FREE_BUFFERS = 64;

/**
 * Allocates the memory of `MaskChannel`s. It reuses the masks' buffers, because shared memory is freed only once every
 * thread that saw it has collected garbage, and does not itself trigger a collection.
 */
export class ChannelAllocator {
  readonly signals = new MaskSignals().memory;
  private readonly wordCount: number;
  private readonly freeBuffers: ArrayBufferLike[] = [];

  constructor(vocabularySize: number) {
    this.wordCount = Math.ceil(vocabularySize / 32);
  }

  /** The choices divide `MAX_MASK_ROWS` among them, and each gets at least one row. */
  allocateChannels(choiceCount: number): ChannelMemory[] {
    const rowCount = Math.max(1, Math.floor(MAX_MASK_ROWS / choiceCount));
    const buffer =
      (choiceCount <= MAX_MASK_ROWS && this.freeBuffers.pop()) ||
      new SharedArrayBuffer(4 * this.wordCount * Math.max(MAX_MASK_ROWS, choiceCount));
    const length = rowCount * this.wordCount;
    return Array.from({ length: choiceCount }, (_, choice) => ({
      header: new SharedArrayBuffer(HEADER_BYTES),
      signals: this.signals,
      masks: new Uint32Array(buffer, 4 * choice * length, length),
      rowCount,
    }));
  }

  /** No thread may write the masks of `channels` again, or use what it reads from them. */
  freeChannels(channels: readonly ChannelMemory[]): void {
    const isReusable = channels.length <= MAX_MASK_ROWS && this.freeBuffers.length < MAX_FREE_BUFFERS;
    if (isReusable) this.freeBuffers.push(channels[0]!.masks.buffer);
  }
}

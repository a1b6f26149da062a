import type { Vocabulary } from '../grammar-protocol.ts';
import { advanceFrames, type Frame, type InputBuffer, ParseStep } from './frame.ts';
import { type Scan, ScanCache } from './scan-cache.ts';
import { clearBits, createMask, LEAF_FLAG, setBit, sortByText, TokenTrie } from './token-trie.ts';

/** Computes token masks over one vocabulary, for any grammar. */
export class MaskBuilder {
  readonly stopTokenIds: readonly number[];
  /** One character for each byte of each token. Empty for a token that is never text. */
  readonly tokenTexts: readonly string[];
  private readonly maxTokenBytes: number;
  private readonly trie: TokenTrie;
  private readonly scans: ScanCache;
  /** The accepted tokens of a scan, and the stop tokens. */
  private readonly finalMasks = new WeakMap<Scan, Int32Array>();

  constructor({ size, bytes, offsets, nonTextTokenIds, stopTokenIds }: Vocabulary) {
    const allText = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength).toString('latin1');
    const texts = Array.from({ length: size }, (_, token) =>
      nonTextTokenIds.has(token) || stopTokenIds.includes(token)
        ? ''
        : allText.slice(offsets[token] ?? 0, offsets[token + 1] ?? 0),
    );
    const tokens = [...texts.keys()].filter((token) => texts[token] !== '');
    this.stopTokenIds = stopTokenIds;
    this.tokenTexts = texts;
    this.maxTokenBytes = texts.reduce((max, text) => Math.max(max, text.length), 0);
    this.trie = new TokenTrie(sortByText(tokens, texts), texts);
    this.scans = new ScanCache(this.trie, texts);
  }

  /** The tokens that one of `frames` accepts after the first `position` bytes of `input`. */
  build(frames: readonly Frame[], input: InputBuffer, position: number, tenant: string): Int32Array {
    const scanned = frames.flatMap((frame) =>
      frame.createScanner ? { frame, scanner: frame.createScanner(this.maxTokenBytes) } : [],
    );
    let mask: Int32Array | undefined;
    // Branches of a union often have the same scanner `key`, and then share one scan.
    for (const members of Map.groupBy(scanned, ({ scanner }) => scanner.key).values()) {
      const group = members.map(({ frame }) => frame);
      const scanners = members.map(({ scanner }) => scanner);
      const scan = this.scans.getScan(scanners[0]!, tenant);
      if (frames.length === 1 && isEntireMask(scan, group[0]!)) return this.getScanMask(scan, group[0]!);
      const accepted = this.scans.applyBounds(scan, scanners).slice();
      this.removeRejected(accepted, group, input, position);
      if (mask) for (let word = 0; word < mask.length; word++) mask[word]! |= accepted[word]!;
      mask ??= accepted;
      const contextDependent = group.filter((frame) => !parseSuffixes(scan, frame, input, position, mask!));
      parseTokens(scan.contextDependent, contextDependent, input, position, mask);
    }
    mask ??= createMask(this.tokenTexts.length);
    const unscanned = frames.filter((frame) => !frame.createScanner);
    parseTokens(this.trie, unscanned, input, position, mask);
    return frames.some(({ canEnd }) => canEnd) ? this.allowStopTokens(mask) : mask;
  }

  /** The same object for as long as `scan` is cached. */
  private getScanMask(scan: Scan, { canEnd }: Frame): Int32Array {
    if (!canEnd) return scan.accepted;
    return this.finalMasks.getOrInsertComputed(scan, () => this.allowStopTokens(scan.accepted.slice()));
  }

  private allowStopTokens(mask: Int32Array): Int32Array {
    for (const token of this.stopTokenIds) setBit(mask, token);
    return mask;
  }

  /** Parses each token only for as long as the frames are stricter than their scanner. */
  private removeRejected(mask: Int32Array, frames: readonly Frame[], input: InputBuffer, position: number): void {
    const { trie } = this;
    const isStricter = (frame: Frame) => frame.isStricterThanScanner?.(this.maxTokenBytes);
    if (!frames.every(isStricter)) return;
    const stack = [frames];
    for (let node = 0; node < trie.nodeCount;) {
      const depth = trie.depths[node]!;
      const next = advanceFrames(stack[depth]!, trie.nodeBytes[node]!, input, position + depth);
      if (next.length === 0) clearBits(mask, trie.getSubtreeTokens(node));
      stack[depth + 1] = next;
      node = next.length > 0 && next.every(isStricter) ? node + 1 : trie.subtreeEnds[node]!;
    }
  }
}

function isEntireMask({ contextDependent, tokensByEnd }: Scan, frame: Frame): boolean {
  return contextDependent.nodeCount === 0 && tokensByEnd.length === 0 && !frame.isStricterThanScanner;
}

/** Sets the bit of each token of `trie` that `frames` accept. They have read the bytes up to node `parent`. */
function parseTokens(
  trie: TokenTrie,
  frames: readonly Frame[],
  input: InputBuffer,
  position: number,
  mask: Int32Array,
  parent = -1,
): void {
  if (frames.length === 0) return;
  const { starts, labels, nodes } = trie.edges;
  let step: ParseStep | undefined;
  for (let edge = starts[parent + 1]!, end = starts[parent + 2]!; edge < end; edge++) {
    const label = labels[edge]!;
    step ??= new ParseStep(input, position);
    step.isLastByte = label >= LEAF_FLAG;
    if (!step.advanceFrames(frames, label & 0xff, position)) continue;
    trie.allowTokens(nodes[edge]!, mask);
    if (!step.isLastByte) parseTokens(trie, step.frames, input, position + 1, mask, nodes[edge]);
    step = undefined;
  }
}

/**
 * Like `parseTokens` for the tokens that exit `frame`, but parses each distinct suffix once. Returns false, and changes
 * nothing, if the text before the exit byte matters.
 */
function parseSuffixes({ exits }: Scan, frame: Frame, input: InputBuffer, position: number, mask: Int32Array): boolean {
  const exit = frame.getExit?.();
  if (!exit || !exits) return false;
  const { suffixes, tokens, charCounts } = exits;
  const allowed = createMask(tokens.length);
  const { readCount } = input;
  parseTokens(suffixes, [exit.frame], input, position, allowed);
  if (input.readCount !== readCount) return false;
  for (let word = 0; word < allowed.length; word++) {
    for (let bits = allowed[word]!; bits !== 0; bits &= bits - 1) {
      const index = 32 * word + 31 - Math.clz32(bits & -bits);
      const charCount = charCounts[index]!;
      if (charCount >= exit.minCharCount && charCount <= exit.maxCharCount) setBit(mask, tokens[index]!);
    }
  }
  return true;
}

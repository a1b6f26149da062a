import { LRUCache } from 'lru-cache';
import { CONTINUE, EXIT, type TokenEnd, type TokenScanner } from './frame.ts';
import { PlainTokens } from './plain-tokens.ts';
import { clearBits, createMask, setBit, sortByText, TokenTrie } from './token-trie.ts';

const SCAN_CACHE_BYTES = 32 * 2 ** 20;
const BOUNDED_MASK_CACHE_BYTES = 8 * 2 ** 20;
const TRIE_NODE_BYTES = 28;
const OBJECT_BYTES = 256;

/** The result of running a scanner over the entire vocabulary. */
export interface Scan {
  readonly key: string;
  /** The tokens that stay inside the frame. */
  readonly accepted: Int32Array;
  /** The same tokens by their end, if the scanner has bounds. */
  readonly tokensByEnd: readonly (readonly [TokenEnd, Uint32Array])[];
  /** The tokens that exit the frame. They are context-dependent, so the full parser must check them. */
  readonly contextDependent: TokenTrie;
  /** The same tokens, split before their exit byte, if the scanner has `countChars`. */
  readonly exits?: {
    readonly tokens: Uint32Array;
    readonly charCounts: Uint16Array;
    /** Its entries are indices into `tokens`. */
    readonly suffixes: TokenTrie;
  };
}

/** Runs scanners over one vocabulary, and caches the results for each tenant. */
export class ScanCache {
  private readonly trie: TokenTrie;
  private readonly tokenTexts: readonly string[];
  private plainTokens: PlainTokens | undefined;
  private readonly scans = new LRUCache<string, Scan>({ maxSize: SCAN_CACHE_BYTES, sizeCalculation: estimateBytes });
  private readonly boundedMasks = new LRUCache<string, Int32Array>({
    maxSize: BOUNDED_MASK_CACHE_BYTES,
    sizeCalculation: (mask, key) => OBJECT_BYTES + mask.byteLength + key.length,
  });

  constructor(trie: TokenTrie, tokenTexts: readonly string[]) {
    this.trie = trie;
    this.tokenTexts = tokenTexts;
  }

  getScan(scanner: TokenScanner, tenant: string): Scan {
    const key = `${tenant}\0${scanner.key}`;
    let scan = this.scans.get(key);
    if (!scan) {
      scan = this.runScanner(scanner, key);
      this.scans.set(key, scan);
    }
    return scan;
  }

  /** The accepted tokens that are within the bounds of one of `scanners`. The caller must not change the result. */
  applyBounds(scan: Scan, scanners: readonly TokenScanner[]): Int32Array {
    if (scan.tokensByEnd.length === 0) return scan.accepted;
    const key = `${scan.key}\0${scanners.map(({ bounds }) => bounds!.key)}`;
    let mask = this.boundedMasks.get(key);
    if (!mask) {
      mask = scan.accepted.slice();
      for (const [end, tokens] of scan.tokensByEnd) {
        if (!scanners.some(({ bounds }) => bounds!.allowsEnd(end))) clearBits(mask, tokens);
      }
      this.boundedMasks.set(key, mask);
    }
    return mask;
  }

  /** The tokens that `scanner` must read, and a new mask of those that it accepts without reading them. */
  private selectTokens(scanner: TokenScanner): { trie: TokenTrie; accepted: Int32Array } {
    const plainLength = scanner.getPlainLength?.();
    if (!plainLength) return { trie: this.trie, accepted: createMask(this.tokenTexts.length) };
    this.plainTokens ??= new PlainTokens(this.trie, this.tokenTexts);
    return { trie: this.plainTokens.otherTokens, accepted: this.plainTokens.masks[plainLength]!.slice() };
  }

  private runScanner(scanner: TokenScanner, key: string): Scan {
    const { tokenTexts } = this;
    const { trie, accepted } = this.selectTokens(scanner);
    const { nodeCount, nodeBytes, depths, subtreeEnds, tokens, tokenStarts } = trie;
    const groups = new Map<TokenEnd, number[]>();
    const exitTokens: number[] = [];
    const charCounts: number[] = [];
    const suffixes: string[] = [];
    for (let node = 0; node < nodeCount;) {
      const depth = depths[node]!;
      const result = scanner.scan(depth, nodeBytes[node]!);
      if (result === EXIT) {
        for (const token of trie.getSubtreeTokens(node)) {
          exitTokens.push(token);
          if (!scanner.countChars) continue;
          charCounts.push(scanner.countChars(depth));
          suffixes.push(tokenTexts[token]!.slice(depth));
        }
      }
      if (result !== CONTINUE) {
        node = subtreeEnds[node]!;
        continue;
      }
      for (let index = tokenStarts[node]!; index < tokenStarts[node + 1]! && scanner.canEndAt(depth); index++) {
        setBit(accepted, tokens[index]!);
        if (scanner.bounds) groups.getOrInsert(scanner.bounds.getEnd(depth), []).push(tokens[index]!);
      }
      node++;
    }
    const contextDependent = new TokenTrie(exitTokens, tokenTexts);
    return {
      key,
      accepted,
      tokensByEnd: Array.from(groups, ([end, group]) => [end, new Uint32Array(group)] as const),
      contextDependent,
      exits: scanner.countChars && {
        tokens: contextDependent.tokens,
        charCounts: new Uint16Array(charCounts),
        suffixes: new TokenTrie(sortByText([...suffixes.keys()], suffixes), suffixes),
      },
    };
  }
}

function estimateBytes({ accepted, tokensByEnd, contextDependent, exits }: Scan): number {
  const nodeCount = contextDependent.nodeCount + (exits?.suffixes.nodeCount ?? 0);
  return tokensByEnd.reduce(
    (sum, [, tokens]) => sum + OBJECT_BYTES + tokens.byteLength,
    16 * OBJECT_BYTES + accepted.byteLength + TRIE_NODE_BYTES * nodeCount,
  );
}

import { createHash } from 'node:crypto';
import type { GrammarMatcher } from './compile-grammar.ts';
import type { MaskChannel } from './mask-channel.ts';

type MaskHasher = (mask: Int32Array) => number;

/** An id is 52 bits of a salted hash, so that all workers agree on it. A matcher may return one mask many times. */
export function createMaskHasher(salt: string): MaskHasher {
  const ids = new WeakMap<Int32Array, number>();
  const hashMask = (mask: Int32Array) =>
    Number.parseInt(createHash('sha256').update(salt).update(mask).digest('hex').slice(0, 13), 16);
  return (mask) => ids.getOrInsertComputed(mask, hashMask);
}

/** A request whose rows are being computed. */
interface Lookahead {
  readonly version: number;
  readonly draftTokens: readonly number[];
  /** After the first `row` draft tokens. */
  matcher: GrammarMatcher;
  row: number;
}

/**
 * Serves one choice's channel on a grammar worker. Its matcher accepts only sampled tokens, and draft tokens go to a
 * fork, so a rejected draft needs no rollback.
 */
export class MaskProducer {
  readonly channel: MaskChannel;
  private readonly getMaskId: MaskHasher;
  private readonly createMatcher: () => GrammarMatcher;
  private matcher: GrammarMatcher | undefined;
  private acceptedCount = 0;
  private lookahead: Lookahead | undefined;

  constructor(channel: MaskChannel, getMaskId: MaskHasher, createMatcher: () => GrammarMatcher) {
    this.channel = channel;
    this.getMaskId = getMaskId;
    this.createMatcher = createMatcher;
  }

  /** Has no effect once the engine has requested a later mask. */
  sendFirstMask(mask: Int32Array): void {
    if (allowsAnyToken(mask)) this.channel.sendMask(0, 0, mask, this.getMaskId(mask), true);
    else this.channel.close();
  }

  /** Computes one row of the pending request `version`, and returns whether more rows follow. */
  computeRow(version: number): boolean {
    const lookahead = this.lookahead?.version === version ? this.lookahead : this.startRequest(version);
    this.lookahead = lookahead && this.sendRow(lookahead) ? lookahead : undefined;
    return this.lookahead !== undefined;
  }

  private startRequest(version: number): Lookahead | undefined {
    const { channel } = this;
    const request = channel.readRequest(version, this.acceptedCount);
    if (!request) return undefined;
    const { tokens, draftTokens } = request;
    this.matcher ??= this.createMatcher();
    const { matcher } = this;
    this.acceptedCount += tokens.length;
    if (!tokens.every((token) => advanceMatcher(matcher, token))) channel.close();
    else if (draftTokens) return { version, draftTokens, matcher, row: 0 };
    else channel.requestReplay(version, this.acceptedCount);
    return undefined;
  }

  private sendRow(lookahead: Lookahead): boolean {
    const { channel } = this;
    const { version, draftTokens, row } = lookahead;
    const mask = lookahead.matcher.computeMask();
    if (!allowsAnyToken(mask)) {
      // A dead end after a draft token matters only if that token is sampled.
      if (row === 0) channel.close();
      else channel.sendEnd(version, row);
      return false;
    }
    const draftToken = draftTokens[row];
    if (row === 0 && draftToken !== undefined) lookahead.matcher = lookahead.matcher.fork();
    const hasNextRow = draftToken !== undefined && advanceMatcher(lookahead.matcher, draftToken);
    return channel.sendMask(version, lookahead.row++, mask, this.getMaskId(mask), !hasNextRow) && hasNextRow;
  }
}

/** Returns whether another token may follow `token`. */
function advanceMatcher(matcher: GrammarMatcher, token: number): boolean {
  return matcher.acceptToken(token) && !matcher.isTerminated();
}

function allowsAnyToken(mask: Int32Array): boolean {
  return mask.some((word) => word !== 0);
}

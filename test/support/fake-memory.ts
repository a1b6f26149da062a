import assert from 'node:assert/strict';

export function mixHash(first, second) {
  const bits = Math.imul(first ^ Math.imul(second + 1, 0x9e3779b1), 0x85ebca6b);
  return Math.imul(bits ^ (bits >>> 15), 0xc2b2ae35) ^ (bits >>> 13);
}

/** The hash of a context after `token` is appended to it. */
export const appendToHash = (hash, token) => mixHash(hash, mixHash(hash, token));

/**
 * The paged memory of a fake model. Each slot of a full-attention or window page holds a token and a hash of all tokens
 * up to it, and so does the first slot of each page of a recurrent state. If all groups agree, the context's hash is
 * the same as without cache groups. The model needs a full-attention group, or a window of at least 2 tokens.
 */
export function createFakeMemory({ pageSize, pageCount, cacheGroups, canCopySlots = false }) {
  const { hasFullAttention = true, slidingWindow, recurrent } = cacheGroups ?? {};
  const slotTokens = new Int32Array((pageCount + Number(canCopySlots)) * pageSize).fill(-1);
  const slotHashes = new Int32Array(slotTokens.length);
  const getSlot = (pages, position) => pages[Math.floor(position / pageSize)] * pageSize + (position % pageSize);

  function getWindowSlots({ firstBlockIndex, blocks }, position) {
    const { pages } = blocks[Math.floor(position / pageSize) - firstBlockIndex];
    assert.equal(pages.length, slidingWindow.pagesPerBlock);
    return pages.map((page) => page * pageSize + (position % pageSize));
  }

  function getStateSlots(pages) {
    assert.equal(pages.length, recurrent.pagesPerState);
    return pages.map((page) => page * pageSize);
  }

  /** The salt makes the order of the pages matter. */
  const holdsHash = (slots, hash) => slots.every((slot, salt) => slotHashes[slot] === (hash ^ (salt + 1)));
  function writeHash(slots, token, hash) {
    for (const [salt, slot] of slots.entries()) [slotTokens[slot], slotHashes[slot]] = [token, hash ^ (salt + 1)];
  }

  /** Whether the window and the state hold the context that `hashes` describes, by position. */
  function areGroupsConsistent({ position, window, recurrent: table }, hashes) {
    const windowStart = window ? Math.max(0, position + 1 - slidingWindow.windowSize) : position;
    for (let current = windowStart; current < position; current++) {
      if (!holdsHash(getWindowSlots(window, current), hashes[current])) return false;
    }
    if (!table) return true;
    return table.initialPages ? holdsHash(getStateSlots(table.initialPages), hashes[position - 1]) : position === 0;
  }

  /** Without full attention, the context has only the tokens in the window. */
  function readContext(sequence) {
    const { position, pages, window } = sequence;
    const start = hasFullAttention ? 0 : Math.max(0, position + 1 - slidingWindow.windowSize);
    const [context, hashes] = [new Array(start), new Array(start)];
    let hash = 0;
    for (let current = start; current < position; current++) {
      const slot = hasFullAttention ? getSlot(pages, current) : getWindowSlots(window, current)[0];
      if (hasFullAttention) hash = mixHash(hash, slotHashes[slot]);
      else hash = current === start && start > 0 ? slotHashes[slot] ^ 1 : appendToHash(hash, slotTokens[slot]);
      context.push(slotTokens[slot]);
      hashes.push(hash);
    }
    return { context, hashes, hash: areGroupsConsistent(sequence, hashes) ? hash : ~hash };
  }

  /** Returns the hash of the context with `token`. */
  function writeToken({ pages, window, recurrent: table }, position, token, previousHash) {
    const hash = appendToHash(previousHash, token);
    if (hasFullAttention) {
      slotTokens[getSlot(pages, position)] = token;
      slotHashes[getSlot(pages, position)] = mixHash(previousHash, token);
    }
    if (window) writeHash(getWindowSlots(window, position), token, hash);
    const output = table?.outputs.find((other) => other.position === position + 1);
    if (output) writeHash(getStateSlots(output.pages), token, hash);
    return hash;
  }

  /** Whether `point`, a checkpoint or the like, holds the window and the state after its prefix of `tokens`. */
  function holdsPrefix({ position, windowBlocks, state }, tokens) {
    const hashes = [];
    for (let current = 0; current < position; current++) hashes.push(appendToHash(hashes.at(-1) ?? 0, tokens[current]));
    const firstBlockIndex =
      slidingWindow && Math.floor(Math.max(0, position + 1 - slidingWindow.windowSize) / pageSize);
    const window = slidingWindow && { firstBlockIndex, blocks: windowBlocks };
    return areGroupsConsistent({ position, window, recurrent: recurrent && { initialPages: state?.pages } }, hashes);
  }

  const readToken = hasFullAttention ? (pages, position) => slotTokens[getSlot(pages, position)] : undefined;
  return { slotTokens, slotHashes, readContext, writeToken, holdsPrefix, readToken };
}

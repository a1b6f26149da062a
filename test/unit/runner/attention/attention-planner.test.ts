import * as fc from 'fast-check';
import { expect, test } from 'vitest';
import { packStep } from '../../../../src/runner/attention/attention-backend.ts';
import { KvPartitions } from '../../../../src/runner/attention/kv-partitions.ts';
import { PlanBuilder } from '../../../../src/runner/attention/plan-builder.ts';
import { AttentionModule } from '../../../../src/runner/gpu/cuda/attention-module.ts';
import { StepTensors } from '../../../../src/runner/step-tensors.ts';

const LIMITS = {
  pageSize: 64,
  maxModelLength: 65_536,
  maxBatchTokens: 8192,
  maxBatchSequences: 512,
  maxLogitsRows: 512,
};
const H100 = { capability: 90, multiprocessors: 132, multiprocessorSharedBytes: 228 << 10 };
const createRange = (first, count) => Array.from({ length: count }, (_, index) => first + index);
const getWindowStart = (position, windowSize = Infinity) => Math.max(0, position + 1 - windowSize);

/** With a `windowSize`, the page table has only the live blocks. */
function buildPlan(
  sequences,
  {
    heads = { headCount: 32, kvHeadCount: 8 },
    headSize = 128,
    maxSplitCount,
    windowSize,
    denseLength,
    batchInvariance,
  } = {},
) {
  const format = { type: 'bf16', variant: 'wgmma', pageSize: LIMITS.pageSize, batchInvariance };
  const module = new AttentionModule({ heads: { ...heads, headSize, attentionScale: 1 }, gpu: H100, ...format });
  if (maxSplitCount) module.maxSplitCount = maxSplitCount;
  const usesWindowPages = windowSize !== undefined;
  const limits = {
    ...LIMITS,
    cacheGroups: usesWindowPages ? { slidingWindow: { windowSize, pagesPerBlock: 1 } } : undefined,
  };
  const builder = new PlanBuilder(
    [{ module, windowSize: windowSize ?? LIMITS.maxModelLength, usesWindowPages, denseLength }],
    limits,
  );
  const addWindow = (sequence) => {
    const firstBlockIndex = getWindowStart(sequence.position, windowSize) >> 6;
    const blocks = sequence.pages.slice(firstBlockIndex).map((page) => ({ pages: [page] }));
    return { ...sequence, window: { firstBlockIndex, blocks } };
  };
  const step = packStep(sequences.map(addWindow), new StepTensors(limits), builder);
  const pageTable = usesWindowPages ? step.arrays.windowPages : step.arrays.pageTable;
  const [tokenMetadata, workTiles] = builder.inputs.map(({ array }) => array);
  const tiles = createRange(1, builder.inputs[1].shape[0] - 1).map((row) => {
    const [firstToken, tokenCount, start, end, tableOffset, split, cachedEnd] = workTiles.subarray(8 * row);
    const tileShape = module.tileShapes[row > workTiles[1] ? 1 : 0];
    const getPage = (blockIndex) => pageTable[tableOffset + blockIndex];
    return { tokens: createRange(firstToken, tokenCount), start, end, split, cachedEnd, tileShape, getPage };
  });
  const tokens = step.sequences.flatMap(({ tokens: { length }, position, pages }) =>
    createRange(position, length).map((tokenPosition) => ({ position: tokenPosition, pages })),
  );
  return { module, tiles, tokens, tokenMetadata, pageTable };
}

const countReadPositions = (tiles) => tiles.reduce((sum, { start, end }) => sum + end - start, 0);

/** `path` picks a branch at each level of a tree whose edges are 3 pages long. */
function createSequence({ path, suffixLength, count }, index) {
  const shared = path.flatMap((_, depth) =>
    createRange(3 * Number.parseInt(`1${path.slice(0, depth + 1).join('')}`, 2), 3),
  );
  const pages = [...shared, ...createRange(1000 + 1000 * index, Math.ceil((suffixLength + count) / 64))];
  return {
    tokens: new Int32Array(count),
    position: 64 * shared.length + suffixLength,
    pages,
    logitsRowCount: 1,
    temperature: 1,
  };
}

/** Whether the tile's result is a term of the fixed order of additions. */
function isMergeable({ tokens, start, end, split }, partitions, coverage) {
  const isLast = tokens.every((token) => coverage[token].end === end);
  const isInOneSegment = partitions.getSegmentStart(end - 1) <= start;
  const canEnd =
    isLast || (isInOneSegment ? partitions.getPartitionStart(end) : partitions.getSegmentStart(end)) === end;
  return canEnd && (isInOneSegment || split === 0);
}

test('each token attends to each of its positions once, through its own pages, with its own split slots', async () => {
  const shapes = fc.record({
    path: fc.array(fc.nat(1), { maxLength: 5 }),
    suffixLength: fc.oneof(fc.nat(130), fc.nat(9000)),
    count: fc.constantFrom(1, 1, 1, 2, 9, 33, 70),
  });
  const heads = fc.constantFrom(...[1, 4, 7, 64].map((group) => ({ headCount: 2 * group, kvHeadCount: 2 })));
  const step = fc.array(shapes, { minLength: 1, maxLength: 40, size: 'max' });
  const options = fc.record({
    heads,
    headSize: fc.constantFrom(128, 512),
    maxSplitCount: fc.constantFrom(4, 4096),
    windowSize: fc.constantFrom(undefined, undefined, 1, 97, 700, 3000),
    batchInvariance: fc.boolean(),
  });
  const property = fc.property(step, options, (sequenceShapes, planOptions) => {
    const { windowSize, maxSplitCount, batchInvariance } = planOptions;
    const partitions = batchInvariance ? new KvPartitions(windowSize ?? Infinity) : undefined;
    const { module, tiles, tokens, tokenMetadata, pageTable } = buildPlan(
      sequenceShapes.map(createSequence),
      planOptions,
    );
    const coverage = tokens.map(() => ({ end: 0, splitCount: 0, tileCount: 0, usesOwnPages: true }));
    for (const { tokens: tileTokens, start, end, split, getPage } of tiles.toSorted((a, b) => a.start - b.start)) {
      const blockIndices = createRange(start >> 6, Math.ceil(end / 64) - (start >> 6));
      const splitCount = split + (partitions?.countSplits(start, end, split === 0) ?? 1);
      for (const token of tileTokens) {
        const { position, pages } = tokens[token];
        const previous = coverage[token];
        // Only positions before the window may be skipped.
        const isNext = start >= previous.end && start <= Math.max(previous.end, getWindowStart(position, windowSize));
        if (!isNext || split !== previous.splitCount) continue;
        const usesOwnPages = previous.usesOwnPages && blockIndices.every((index) => getPage(index) === pages[index]);
        coverage[token] = { end, splitCount, tileCount: previous.tileCount + 1, usesOwnPages };
      }
    }
    expect(coverage.reduce((sum, { tileCount }) => sum + tileCount, 0)).toBe(
      tiles.flatMap((workTile) => workTile.tokens).length,
    );
    expect(
      tiles.filter(
        (workTile) =>
          workTile.tokens.length > workTile.tileShape.maxTokens || workTile.tileShape.minBatchTokens > tokens.length,
      ),
    ).toEqual([]);
    expect(
      tokens.filter(({ position }, token) => coverage[token].end <= position || !coverage[token].usesOwnPages),
    ).toEqual([]);
    if (partitions) expect(tiles.filter((tile) => !isMergeable(tile, partitions, coverage))).toEqual([]);
    let totalSplitCount = 0;
    const expectedMetadata = tokens.flatMap(({ position, pages }, token) => {
      const splitCount = coverage[token].splitCount > 1 ? coverage[token].splitCount : 0;
      totalSplitCount += splitCount;
      return [position, pages[position >> 6], module.reservedSplitCount + totalSplitCount - splitCount, splitCount];
    });
    const resolveRow = (word, index) => (index % 4 === 1 ? pageTable[word] : word);
    expect(Array.from(tokenMetadata.subarray(0, expectedMetadata.length), resolveRow)).toEqual(expectedMetadata);
    expect(totalSplitCount).toBeLessThanOrEqual(maxSplitCount);
  });
  await fc.assert(property, { seed: 1, numRuns: 150 });
});

test.each([
  [undefined, 12 * 64],
  [500, 8 * 64],
])('with window size %s, sixteen decodes read %i positions of their shared prefix once', (windowSize, sharedLength) => {
  const sequences = createRange(0, 16).map((index) =>
    createSequence({ path: [0, 0, 0, 0], suffixLength: 9, count: 1 }, index),
  );
  expect(countReadPositions(buildPlan(sequences, { windowSize }).tiles)).toBe(sharedLength + 16 * 10);
});

test("a window layer's prefill work does not depend on the position", () => {
  const [early, late] = [1024, 15_360].map(
    (suffixLength) =>
      buildPlan([createSequence({ path: [], suffixLength, count: 1024 }, 0)], { windowSize: 512 }).tiles,
  );
  expect([late.length, countReadPositions(late)]).toEqual([early.length, countReadPositions(early)]);
  expect(countReadPositions(late)).toBeLessThanOrEqual(late.length * (512 + 64));
});

test.each([true, false])('with batchInvariance %s, one long decode is spread over the GPU', (batchInvariance) => {
  const { tiles, module } = buildPlan([createSequence({ path: [], suffixLength: 16_000, count: 1 }, 0)], {
    batchInvariance,
  });
  const { residentTileCount } = module.tileShapes[0];
  expect(Math.max(...tiles.map(({ start, end }) => end - start))).toBeLessThanOrEqual(
    (1.3 * 16_000) / residentTileCount,
  );
  expect(tiles.length).toBeLessThanOrEqual((batchInvariance ? 1.3 : 1) * residentTileCount);
});

test("a prefill chunk does not lengthen a decode's tiles, which run after its own", () => {
  const decode = createSequence({ path: [], suffixLength: 16_000, count: 1 }, 0);
  const chunk = createSequence({ path: [], suffixLength: 8000, count: 2048 }, 1);
  const [alone, mixed] = [[decode], [decode, chunk]].map((sequences) =>
    buildPlan(sequences).tiles.flatMap(({ tokens, start, end }) => (tokens.length === 1 ? [[start, end]] : [])),
  );
  expect(mixed).toEqual(alone);
});

test("a tile's cachedEnd precedes the positions that the step writes to its pages", () => {
  const sequences = [
    [5, 1],
    [130, 3],
    [200, 100],
  ].map(([suffixLength, count], index) => createSequence({ path: [0, 0], suffixLength, count }, index));
  const { tiles, tokens } = buildPlan(sequences);
  for (const { tokens: tileTokens, cachedEnd } of tiles) {
    const getFirstPosition = (token) => tokens.find(({ pages }) => pages === tokens[token].pages).position;
    expect(cachedEnd).toBe(Math.min(...tileTokens.map(getFirstPosition)));
  }
  expect(new Set(tiles.map(({ cachedEnd }) => cachedEnd))).toEqual(new Set([389, 514, 584]));
});

test('a cold prefill writes no partial results', () => {
  const { tiles } = buildPlan([createSequence({ path: [], suffixLength: 8192, count: 8192 }, 0)]);
  expect(tiles.filter(({ split }) => split > 0)).toEqual([]);
});

test.each([
  [128, 1, 16],
  [32, 9, 9],
  [8, 33, 10],
])(
  '%i sequences of %i tokens read a long prefix in full tiles, with at most %i splits',
  (sequenceCount, count, maxSplits) => {
    const prefixPages = createRange(0, 256);
    const sequences = createRange(0, sequenceCount).map((index) => ({
      tokens: new Int32Array(count),
      position: 16_384 + 10,
      pages: [...prefixPages, 1000 + index],
    }));
    const { tiles, tokens, tokenMetadata } = buildPlan(sequences);
    const prefixTiles = tiles.filter(({ start }) => start < 16_384);
    expect(countReadPositions(prefixTiles)).toBe(16_384 * Math.ceil(tokens.length / 32));
    expect(Math.max(...tokens.map((_, token) => tokenMetadata[4 * token + 3]))).toBeLessThanOrEqual(maxSplits + 1);
  },
);

test('a token from denseLength on has metadata but no work tile, even on a shared prefix', () => {
  const sequences = [
    [0, 1],
    [5, 1],
    [100, 1],
    [20, 70],
  ].map(([suffixLength, count], index) => createSequence({ path: [0, 0], suffixLength, count }, index));
  const denseLength = 6 * 64 + 51;
  const { tiles, tokens, tokenMetadata, pageTable } = buildPlan(sequences, { denseLength });
  const getKvEnd = (token) => Math.max(0, ...tiles.filter((tile) => tile.tokens.includes(token)).map(({ end }) => end));
  for (const [token, { position, pages }] of tokens.entries()) {
    expect([tokenMetadata[4 * token], pageTable[tokenMetadata[4 * token + 1]]]).toEqual([
      position,
      pages[position >> 6],
    ]);
    if (position < denseLength) expect(getKvEnd(token)).toBeGreaterThan(position);
    else expect([getKvEnd(token), tokenMetadata[4 * token + 3]]).toEqual([0, 0]);
  }
});

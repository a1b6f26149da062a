// Paged attention. Consecutive tokens form a query tile, and those whose page tables share a page attend to it in one
// GEMM, so a shared prefix is read once per tile.
//
// Each query has SPLIT_COUNT split-KV partitions: page i belongs to split i % SPLIT_COUNT, and the splits are combined
// in order. Threads can therefore share one long sequence, and the result does not depend on the thread count.
#pragma once

#include <vector>

#include "head-norm-rope.h"
#include "indexer.h"
#include "page.h"
#include "parallel.h"
#include "query-tiles.h"
#include "softmax.h"
#include "sparse-gather.h"

namespace reprise {
namespace {

constexpr int SPLIT_COUNT = 4;
// QK, the softmax and PV each process this many rows before the next stage starts, which hides their latencies.
constexpr int ROWS_PER_PASS = 4 * TILE_ROWS;

// Consecutive tokens that attend to the same page, which is entry `pageIndex` of their page tables.
struct PageQueryRange {
  int pageIndex, pageId, firstToken, endToken;
};

// One head's keys and values in a page.
struct HeadPages {
  const uint8_t *keys, *values;
};

template <class Layout>
class PagedAttention {
  using BType = typename Layout::BType;
  using Query = AType<BType>;

 public:
  PagedAttention(const AttentionParams& params, const ThreadPool& threadPool)
      : params(params), threadPool(threadPool) {}

  void run() {
    thread_local ScratchBuffer queryScratch, stateScratch;
    queries = queryScratch.reserve<Query>(size_t(params.rowCount) * params.headCount * headSize);
    parallelForRows(threadPool, params.rowCount, [&](int token) { normRopeAndCache(token); });
    if (params.indexer.keyCache) runIndexer();
    if (params.isCacheOnly) return;

    const int tileHeadCount = int(tiles.size()) * params.kvHeadCount;
    if (threadPool.threadCount == 1 ||
        params.rowCount * params.headCount >= 4 * threadPool.threadCount * QUERY_TILE_ROWS) {
      // The tiles alone occupy every thread, so one task runs all the splits of a tile in thread-local memory.
      return parallelFor(threadPool, tileHeadCount, [&](int task) {
        const QueryTile& tile = tiles[task % tiles.size()];
        thread_local ScratchBuffer scratch;
        float* states = scratch.reserve<float>(SPLIT_COUNT * getSplitStride(tile));
        for (int split = 0; split < SPLIT_COUNT; split++) attendSplit(tile, task / tiles.size(), split, states);
        writeOutput(tile, task / tiles.size(), states);
      });
    }
    const size_t tokenStride = SPLIT_COUNT * groupSize * stateStride;
    float* allStates = stateScratch.reserve<float>(params.kvHeadCount * params.rowCount * tokenStride);
    std::vector<std::atomic<int>> finishedSplitCounts(tileHeadCount);
    parallelFor(threadPool, tileHeadCount * SPLIT_COUNT, [&](int task) {
      const int tileHeadIndex = task / SPLIT_COUNT, kvHead = tileHeadIndex / tiles.size();
      const QueryTile& tile = tiles[tileHeadIndex % tiles.size()];
      float* states = allStates + (kvHead * params.rowCount + tile.firstToken) * tokenStride;
      attendSplit(tile, kvHead, task % SPLIT_COUNT, states);
      if (++finishedSplitCounts[tileHeadIndex] == SPLIT_COUNT) writeOutput(tile, kvHead, states);
    });
  }

 private:
  const AttentionParams& params;
  const ThreadPool& threadPool;
  const int headSize = params.headSize, groupSize = params.headCount / params.kvHeadCount;
  const size_t stateStride = OnlineSoftmaxState::getStride(headSize),
               headBytes = getPageBytesPerHead(params.format, headSize);
  const std::vector<TokenMetadata> tokens = listQueryTokens(params);
  const std::vector<QueryTile> tiles = buildQueryTiles(params, tokens);
  Query* queries = nullptr;           // [kvHeadCount, rowCount, groupSize, headSize]
  int32_t* selectedGroups = nullptr;  // [rowCount, selectedGroupCount]

  size_t getPageOffset(int pageId, int kvHead) const { return pageId * params.pageStride + kvHead * headBytes; }
  HeadPages getHeadPages(int pageId, int kvHead) const {
    return {params.keyCache + getPageOffset(pageId, kvHead), params.valueCache + getPageOffset(pageId, kvHead)};
  }
  size_t getSplitStride(const QueryTile& tile) const {
    return (tile.endToken - tile.firstToken) * groupSize * stateStride;
  }
  Query* getQueries(int kvHead, int token) const {
    return queries + (size_t(kvHead) * params.rowCount + token) * groupSize * headSize;
  }

  int getPageId(const TokenMetadata& token, int pageIndex) const {
    return params.pageTable.getPage(token.sequence, pageIndex);
  }
  const float* getInputRow(const TokenMetadata& token) const {
    return params.qkv + size_t(token.row) * params.getQkvWidth();
  }

  void applyNormAndRope(const NormParams& norm, const float* head, int position, float* __restrict out) const {
    applyHeadNorm(norm, head, headSize, out);
    applyRope(params, position, out);
  }

  void runIndexer() {
    thread_local ScratchBuffer scratch;
    selectedGroups = scratch.reserve<int32_t>(size_t(params.rowCount) * params.indexer.selectedGroupCount);
    if (IndexerParams::getKeyFormat(params.format) == KvDtype::F32)
      Indexer<float>(params, tokens, selectedGroups).run(threadPool);
    else
      Indexer<Bf16>(params, tokens, selectedGroups).run(threadPool);
  }

  void normRopeAndCache(int index) const {
    const TokenMetadata& token = tokens[index];
    const float* head = getInputRow(token);
    alignas(64) float headBuffer[MAX_HEAD_SIZE];
    for (int i = 0; i < params.headCount; i++, head += headSize) {
      applyNormAndRope(params.queryNorm, head, token.position, headBuffer);
      Query* query = getQueries(i / groupSize, index) + i % groupSize * headSize;
      for (int k = 0; k < headSize; k += LANES) store(query + k, load(headBuffer + k) * (params.scale * LOG2_E));
    }
    if (!params.writesKv) return;
    const int pageId = getPageId(token, token.position / KV_PAGE_SIZE), slot = token.position % KV_PAGE_SIZE;
    const bool endsSequence = index + 1 == params.cuSeqlensQ[token.sequence + 1];
    for (int i = 0; i < params.kvHeadCount; i++, head += headSize) {
      applyNormAndRope(params.keyNorm, head, token.position, headBuffer);
      Layout::writeKey(params.keyCache + getPageOffset(pageId, i), slot, headBuffer, headSize);
      uint8_t* valuePage = params.valueCache + getPageOffset(pageId, i);
      applyHeadNorm(params.valueNorm, head + params.kvHeadCount * headSize, headSize, headBuffer);
      Layout::writeValue(valuePage, slot, headBuffer, headSize);
      if (endsSequence) Layout::clearNonFinitePadding(valuePage, slot, headSize);
    }
  }

  // The range after `previous` in the same split. If there is none, its `pageIndex` is at least `tile.endPageIndex`.
  PageQueryRange findNextRange(const QueryTile& tile, const PageQueryRange& previous) const {
    int pageIndex = previous.pageIndex;
    for (int firstToken = previous.endToken; pageIndex < tile.endPageIndex;
         pageIndex += SPLIT_COUNT, firstToken = tile.firstToken) {
      while (firstToken < tile.endToken && !tokens[firstToken].attendsToPage(pageIndex)) firstToken++;
      if (firstToken == tile.endToken) continue;
      const int pageId = getPageId(tokens[firstToken], pageIndex);
      int endToken = firstToken + 1;
      while (endToken < tile.endToken && tokens[endToken].attendsToPage(pageIndex) &&
             getPageId(tokens[endToken], pageIndex) == pageId)
        endToken++;
      return {pageIndex, pageId, firstToken, endToken};
    }
    return {pageIndex, previous.pageId, 0, 0};
  }

  void attendSplit(const QueryTile& tile, int kvHead, int split, float* tileStates) const {
    if (split >= tile.endPageIndex) return;
    float* states = tileStates + split * getSplitStride(tile);
    for (int row = 0; row < (tile.endToken - tile.firstToken) * groupSize; row++) {
      const OnlineSoftmaxState state{states + row * stateStride, headSize};
      state.clear();
      // Every query has split 0.
      if (params.sinks && split == 0) state.addSink(params.sinks[kvHead * groupSize + row % groupSize] * LOG2_E);
    }
    if (tokens[tile.firstToken].isSparse) return attendSelectedGroups(tile, kvHead, split, states);
    const int firstPageIndex = split + ceilDiv(tile.firstPageIndex - split, SPLIT_COUNT) * SPLIT_COUNT;
    PageQueryRange range = findNextRange(tile, {firstPageIndex, 0, 0, tile.firstToken});
    while (range.pageIndex < tile.endPageIndex) {
      const PageQueryRange next = findNextRange(tile, range);
      attendPage(range, kvHead, getHeadPages(range.pageId, kvHead), getHeadPages(next.pageId, kvHead),
                 states + (range.firstToken - tile.firstToken) * groupSize * stateStride);
      range = next;
    }
  }

  // A sparse token is alone in its tile.
  void attendSelectedGroups(const QueryTile& tile, int kvHead, int split, float* states) const {
    thread_local ScratchBuffer scratch;
    uint8_t* const gathered = scratch.reserve<uint8_t>(2 * headBytes);
    const HeadPages pages{gathered, gathered + headBytes};
    const int32_t* groups = selectedGroups + size_t(tile.firstToken) * params.indexer.selectedGroupCount;
    for (int pageIndex = split; pageIndex < tile.endPageIndex; pageIndex += SPLIT_COUNT) {
      gatherSelectedKv<Layout>(params, tokens[tile.firstToken], groups, kvHead, pageIndex, gathered);
      attendPage({pageIndex, 0, tile.firstToken, tile.endToken}, kvHead, pages, pages, states);
    }
  }

  void attendPage(const PageQueryRange& range, int kvHead, HeadPages pages, HeadPages nextPages, float* states) const {
    const uint8_t *keyPage = pages.keys, *valuePage = pages.values;
    thread_local ScratchBuffer scratch;
    BType* converted = Layout::IS_QUANTIZED ? scratch.reserve<BType>(2 * KV_PAGE_SIZE * headSize) : nullptr;
    const BType* keys = Layout::getMatrix(keyPage, headSize, converted);
    const BType* values =
        Layout::getMatrix(valuePage, headSize, converted ? converted + KV_PAGE_SIZE * headSize : nullptr);
    const float *keyScales = Layout::getScales(keyPage, headSize),
                *valueScales = Layout::getScales(valuePage, headSize);

    const int rowCount = (range.endToken - range.firstToken) * groupSize, pageStart = range.pageIndex * KV_PAGE_SIZE;
    const int keyWordCount = headSize / ELEMENTS_PER_WORD<BType>;
    // A quantized page is converted before its GEMMs start, so the next page's values are prefetched instead of its own.
    const uint8_t* valuesToPrefetch = Layout::IS_QUANTIZED ? nextPages.values : valuePage;
    PrefetchCursor qkPrefetch =
        PrefetchCursor::create(valuesToPrefetch, headBytes, rowCount, KV_PAGE_SIZE / LANES, keyWordCount);
    PrefetchCursor pvPrefetch = PrefetchCursor::create(nextPages.keys, headBytes, rowCount, headSize / LANES,
                                                       KV_PAGE_SIZE / ELEMENTS_PER_WORD<BType>);
    alignas(64) float scores[ROWS_PER_PASS * KV_PAGE_SIZE];
    alignas(64) Query probabilities[ROWS_PER_PASS * KV_PAGE_SIZE];
    const TokenMetadata* token = &tokens[range.firstToken];
    for (int row = 0, headInGroup = 0, passRowCount; row < rowCount; row += passRowCount) {
      passRowCount = getBalancedChunkSize(rowCount - row, ROWS_PER_PASS);
      int firstSlots[ROWS_PER_PASS], endSlots[ROWS_PER_PASS], slotCount = 0;
      for (int r = 0; r < passRowCount; r++) {
        firstSlots[r] = token->windowStart - pageStart;
        endSlots[r] = std::min(KV_PAGE_SIZE, token->kvLength - pageStart);
        slotCount = std::max(slotCount, endSlots[r]);
        if (++headInGroup == groupSize) headInGroup = 0, token++;
      }
      const Query* query = getQueries(kvHead, range.firstToken) + row * headSize;
      gemm<BType>({query, size_t(headSize), keys, KV_PAGE_SIZE, scores, KV_PAGE_SIZE, keyWordCount, false},
                  passRowCount, ceilDiv(slotCount, LANES), qkPrefetch);
      for (int r = 0; r < passRowCount; r++) {
        const OnlineSoftmaxState state{states + (row + r) * stateStride, headSize};
        const int rowOffset = r * KV_PAGE_SIZE;
        if (firstSlots[r] <= 0 && endSlots[r] == KV_PAGE_SIZE) {
          updateOnlineSoftmax<Layout, false>(state, scores + rowOffset, 0, KV_PAGE_SIZE, keyScales, valueScales,
                                             probabilities + rowOffset);
        } else {
          updateOnlineSoftmax<Layout, true>(state, scores + rowOffset, firstSlots[r], endSlots[r], keyScales,
                                            valueScales, probabilities + rowOffset);
        }
      }
      gemm<BType>({probabilities, KV_PAGE_SIZE, values, size_t(headSize), states + row * stateStride, stateStride,
                   ceilDiv(slotCount, ELEMENTS_PER_WORD<BType>), true},
                  passRowCount, headSize / LANES, pvPrefetch);
    }
  }

  void writeOutput(const QueryTile& tile, int kvHead, float* states) const {
    for (int token = tile.firstToken; token < tile.endToken; token++) {
      const int splitCount = std::min(SPLIT_COUNT, tokens[token].getEndPageIndex());
      float* output = params.output + (size_t(tokens[token].row) * params.headCount + kvHead * groupSize) * headSize;
      for (int headInGroup = 0; headInGroup < groupSize; headInGroup++, states += stateStride) {
        combineSplitKv(states, getSplitStride(tile), splitCount, headSize, output + headInGroup * headSize);
      }
      if (!params.hasOutputGate) continue;
      const float* gate =
          getInputRow(tokens[token]) + params.getQkvWidth() - (params.headCount - kvHead * groupSize) * headSize;
      for (int i = 0; i < groupSize * headSize; i += LANES)
        store(output + i, multiplyBySigmoid(load(output + i), load(gate + i)));
    }
  }
};

void runAttention(const AttentionParams& params, const ThreadPool& threadPool) {
  if (params.format == KvDtype::F32)
    PagedAttention<PageLayout<float>>(params, threadPool).run();
  else if (params.format == KvDtype::Bf16)
    PagedAttention<PageLayout<Bf16>>(params, threadPool).run();
  else if (params.format == KvDtype::Fp8)
    PagedAttention<PageLayout<ComputeType, Fp8Codec>>(params, threadPool).run();
  else
    PagedAttention<PageLayout<ComputeType, Int8Codec>>(params, threadPool).run();
}

}  // namespace
}  // namespace reprise

// The indexer of sparse attention: it caches one vector for each token, scores the groups and selects the best.
//
// The slot of a group's last token holds the group's key, and the other slots hold their tokens' raw keys. No slot
// depends on a later token, so a sequence can resume at any position.
#pragma once

#include <functional>

#include "gemm.h"
#include "head-norm-rope.h"
#include "parallel.h"
#include "query-tiles.h"

namespace reprise {
namespace {

// `Key` is the element type in the cache.
template <class Key>
class Indexer {
  using Query = AType<Key>;
  // This many tokens are scored together, which bounds the memory for scores.
  static constexpr int MICROBATCH_TOKENS = 32;
  static constexpr int PANEL_GROUPS = 64, GROUPS_PER_TASK = 4 * PANEL_GROUPS;

  // Consecutive tokens of one sequence, and the first of the GROUPS_PER_TASK groups to score for them.
  struct ScoreTask {
    int firstToken, endToken, firstGroup;
  };

 public:
  // `selectedGroups` is [tokens, selectedGroupCount]. A sparse token's row gets its groups, in ascending order.
  Indexer(const AttentionParams& params, const std::vector<TokenMetadata>& tokens, int32_t* selectedGroups)
      : params(params), tokens(tokens), selectedGroups(selectedGroups) {}

  void run(const ThreadPool& threadPool) {
    thread_local ScratchBuffer queryScratch;
    queries = queryScratch.reserve<Query>(tokens.size() * indexer.headCount * headSize);
    parallelForRows(threadPool, params.rowCount, [&](int token) {
      cacheKey(token);
      if (tokens[token].isSparse) prepareQueries(token);
    });
    if (params.isCacheOnly) return;
    for (int token = 0; token < params.rowCount; token += MICROBATCH_TOKENS)
      runMicrobatch(threadPool, token, std::min(token + MICROBATCH_TOKENS, params.rowCount));
  }

 private:
  const AttentionParams& params;
  const IndexerParams& indexer = params.indexer;
  const int headSize = indexer.headSize;
  const std::vector<TokenMetadata>& tokens;
  int32_t* const selectedGroups;
  Query* queries = nullptr;  // [tokens, headCount, headSize]

  int getGroupCount(int token) const { return (tokens[token].position + 1) / indexer.tokensPerGroup; }
  Query* getQueries(int token) const { return queries + size_t(token) * indexer.headCount * headSize; }

  // Head `headCount` is the key.
  const float* getInputHead(int token, int head) const {
    return params.qkv + size_t(tokens[token].row) * params.getQkvWidth() + params.getIndexerColumn() + head * headSize;
  }

  Key* getSlot(int sequence, int position) const {
    uint8_t* page = indexer.keyCache + params.pageTable.getPage(sequence, position / KV_PAGE_SIZE) * params.pageStride;
    return reinterpret_cast<Key*>(page) + position % KV_PAGE_SIZE * headSize;
  }

  void storeKey(const float* key, Key* destination) const {
    for (int i = 0; i < headSize; i++) storeScalar(destination[i], key[i]);
  }

  void cacheKey(int token) const {
    const int sequence = tokens[token].sequence, position = tokens[token].position;
    Key* const slot = getSlot(sequence, position);
    if ((position + 1) % indexer.tokensPerGroup != 0) return storeKey(getInputHead(token, indexer.headCount), slot);
    const int firstPosition = position + 1 - indexer.tokensPerGroup;
    alignas(64) float mean[MAX_HEAD_SIZE] = {}, groupKey[MAX_HEAD_SIZE];
    for (int member = firstPosition; member <= position; member++) {
      // Another thread may be writing the slot of a token in this step, so its key is rounded again from the input.
      Key rounded[MAX_HEAD_SIZE];
      const bool isInStep = member >= params.pastLengths[sequence];
      if (isInStep) storeKey(getInputHead(token - (position - member), indexer.headCount), rounded);
      const Key* key = isInStep ? rounded : getSlot(sequence, member);
      for (int i = 0; i < headSize; i++) mean[i] += toFloat(key[i]);
    }
    for (int i = 0; i < headSize; i += LANES) store(mean + i, load(mean + i) / float(indexer.tokensPerGroup));
    applyHeadNorm(indexer.keyNorm, mean, headSize, groupKey);
    applyRope(params, firstPosition, groupKey);
    storeKey(groupKey, slot);
  }

  void prepareQueries(int token) const {
    alignas(64) float query[MAX_HEAD_SIZE];
    for (int head = 0; head < indexer.headCount; head++) {
      applyHeadNorm(indexer.queryNorm, getInputHead(token, head), headSize, query);
      applyRope(params, tokens[token].position, query);
      for (int i = 0; i < headSize; i += LANES) store(getQueries(token) + head * headSize + i, load(query + i));
    }
  }

  void runMicrobatch(const ThreadPool& threadPool, int firstToken, int endToken) const {
    std::vector<ScoreTask> tasks;
    int scoreStride = 0;
    for (int token = firstToken, end; token < endToken; token = end) {
      end = token + 1;
      if (!tokens[token].isSparse) continue;
      while (end < endToken && tokens[end].sequence == tokens[token].sequence) end++;
      for (int group = 0; group < getGroupCount(end - 1); group += GROUPS_PER_TASK)
        tasks.push_back({token, end, group});
      scoreStride = std::max(scoreStride, tasks.back().firstGroup + GROUPS_PER_TASK);
    }
    if (tasks.empty()) return;
    thread_local ScratchBuffer scratch;
    float* const scores = scratch.reserve<float>(size_t(endToken - firstToken) * scoreStride);
    const auto getScores = [&](int token) { return scores + size_t(token - firstToken) * scoreStride; };
    parallelFor(threadPool, int(tasks.size()),
                [&](int task) { scoreGroups(tasks[task], getScores(tasks[task].firstToken), scoreStride); });
    parallelFor(threadPool, endToken - firstToken, [&](int index) {
      if (tokens[firstToken + index].isSparse) selectGroups(firstToken + index, getScores(firstToken + index));
    });
  }

  // Transposes the keys of `groupCount` groups into a packed B of PANEL_GROUPS columns, and zeroes the other columns.
  void packKeys(int sequence, int firstGroup, int groupCount, Key* panel) const {
    if (groupCount < PANEL_GROUPS) memset(panel, 0, PANEL_GROUPS * headSize * sizeof(Key));
    constexpr int COLUMNS_PER_PASS = 16;  // A cache line of each row.
    for (int firstColumn = 0; firstColumn < groupCount; firstColumn += COLUMNS_PER_PASS) {
      const int columnCount = std::min(COLUMNS_PER_PASS, groupCount - firstColumn);
      const Key* keys[COLUMNS_PER_PASS];
      for (int i = 0; i < columnCount; i++)
        keys[i] = getSlot(sequence, (firstGroup + firstColumn + i + 1) * indexer.tokensPerGroup - 1);
      for (int k = 0; k < headSize; k += ELEMENTS_PER_WORD<Key>) {
        Key* const row = panel + getPackedIndex<Key>(k, firstColumn, PANEL_GROUPS);
        for (int i = 0; i < columnCount; i++) memcpy(row + i * ELEMENTS_PER_WORD<Key>, keys[i] + k, 4);
      }
    }
  }

  void scoreGroups(const ScoreTask& task, float* scores, size_t scoreStride) const {
    const int tokenCount = task.endToken - task.firstToken, rowCount = tokenCount * indexer.headCount;
    const int endGroup = std::min(task.firstGroup + GROUPS_PER_TASK, getGroupCount(task.endToken - 1));
    thread_local ScratchBuffer panelScratch, productScratch;
    Key* const panel = panelScratch.reserve<Key>(PANEL_GROUPS * headSize);
    float* const products = productScratch.reserve<float>(rowCount * PANEL_GROUPS);
    for (int group = task.firstGroup; group < endGroup; group += PANEL_GROUPS) {
      packKeys(tokens[task.firstToken].sequence, group, std::min(PANEL_GROUPS, endGroup - group), panel);
      PrefetchCursor noPrefetch{uintptr_t(panel), 0};
      gemm<Key>({getQueries(task.firstToken), size_t(headSize), panel, PANEL_GROUPS, products, PANEL_GROUPS,
                 headSize / ELEMENTS_PER_WORD<Key>, false},
                rowCount, PANEL_GROUPS / LANES, noPrefetch);
      for (int token = 0; token < tokenCount; token++) {
        for (int column = 0; column < PANEL_GROUPS; column += LANES) {
          // This ReLU maps NaN to zero, so the scores are totally ordered.
          VecF32 sum{};
          for (int row = token * indexer.headCount; row < (token + 1) * indexer.headCount; row++)
            sum += maxPerLane(load(products + row * PANEL_GROUPS + column), VecF32{});
          store(scores + token * scoreStride + group + column, sum);
        }
      }
    }
  }

  // A tie goes to the lower group.
  void selectGroups(int token, const float* scores) const {
    const int groupCount = getGroupCount(token), selectedCount = indexer.selectedGroupCount;
    thread_local ScratchBuffer scratch;
    float* const ranked = scratch.reserve<float>(groupCount);
    std::copy_n(scores, groupCount, ranked);
    std::nth_element(ranked, ranked + selectedCount - 1, ranked + groupCount, std::greater<float>());
    const float threshold = ranked[selectedCount - 1];
    int remainingTieCount = int(std::count(ranked, ranked + selectedCount, threshold));
    int32_t* selected = selectedGroups + size_t(token) * selectedCount;
    for (int group = 0; group < groupCount; group++) {
      if (scores[group] > threshold || (scores[group] == threshold && remainingTieCount-- > 0)) *selected++ = group;
    }
  }
};

}  // namespace
}  // namespace reprise

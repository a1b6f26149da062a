// The CPU's paged attention operator. It validates its tensors and passes them to the kernel, which validates nothing.
#pragma once

#include "cpu-operator.h"

namespace reprise {

// The pool tensors are bytes, [pages, pageStride], and are updated in place.
struct PagedAttentionOperator : CpuOperator {
  static constexpr const char* NAME = "PagedAttention";
  enum Input {
    QKV,
    KEY_POOL,
    VALUE_POOL,
    CU_SEQLENS_Q,
    PAST_LENGTHS,
    PAGE_TABLE,  // [sequences, blocks], or with ROW_OFFSETS [blocks of all sequences, pagesPerBlock].
    ROW_OFFSETS,
    QUERY_INDICES,
    COSINES,
    SINES,
    QUERY_NORM,
    KEY_NORM,
    VALUE_NORM,
    SINKS,
    INDEXER_NORMS  // [2, headSize]: the indexer's query norm, then its key norm.
  };
  static constexpr InputSpec OPTIONAL_INT32{INT32, true};
  static constexpr InputSpec INPUTS[] = {{FLOAT32},        {UINT8},          {UINT8},          {INT32},
                                         {INT32},          {INT32},          OPTIONAL_INT32,   OPTIONAL_INT32,
                                         OPTIONAL_FLOAT32, OPTIONAL_FLOAT32, OPTIONAL_FLOAT32, OPTIONAL_FLOAT32,
                                         OPTIONAL_FLOAT32, OPTIONAL_FLOAT32, OPTIONAL_FLOAT32};
  static constexpr ElementType OUTPUTS[] = {FLOAT32};
  AttentionParams staticParams{};
  int keyOffset, valueOffset, windowPageIndex, indexerKeyOffset = 0;

  explicit PagedAttentionOperator(Attributes attributes)
      : CpuOperator(attributes),
        keyOffset(attributes.getInt("key_offset")),
        valueOffset(attributes.getInt("value_offset")),
        windowPageIndex(attributes.getInt("window_page_index")) {
    AttentionParams& params = staticParams;
    params.headCount = attributes.getInt("head_count");
    params.kvHeadCount = attributes.getInt("kv_head_count");
    params.headSize = attributes.getInt("head_size");
    params.slidingWindow = attributes.getInt("sliding_window");
    params.scale = attributes.getFloat("scale");
    params.writesKv = attributes.getInt("writes_kv");
    params.isCacheOnly = attributes.getInt("is_cache_only");
    params.hasOutputGate = attributes.getInt("has_output_gate");
    params.rotarySize = attributes.getInt("rotary_size");
    params.format = KvDtype(attributes.getInt("format"));
    params.queryNorm.epsilon = params.keyNorm.epsilon = params.valueNorm.epsilon =
        attributes.getFloat("head_norm_epsilon");
    require(params.kvHeadCount > 0 && params.headCount % params.kvHeadCount == 0, "PagedAttention: head_count (",
            params.headCount, ") must be a multiple of kv_head_count (", params.kvHeadCount, ")");
    require(params.headSize % HEAD_SIZE_ALIGNMENT == 0 && params.headSize <= MAX_HEAD_SIZE,
            "PagedAttention: head_size must be a multiple of ", HEAD_SIZE_ALIGNMENT, " and at most ", MAX_HEAD_SIZE,
            ", got ", params.headSize);
    require(params.rotarySize <= params.headSize, "PagedAttention: rotary_size (", params.rotarySize,
            ") exceeds head_size (", params.headSize, ")");
    if (attributes.getInt("has_indexer")) readIndexerAttributes(attributes);
  }

  void compute(OperatorContext context) const {
    AttentionParams params = staticParams;
    const int pageCount = bindPool(context, params), ropeTableLength = bindConstants(context, params);
    if (params.indexer.headCount > 0) bindIndexer(context, params);
    const int tableRowCount = bindSequences(context, params);
    for (int sequence = 0; sequence < params.sequenceCount; sequence++)
      validateSequence(params, sequence, tableRowCount, pageCount, ropeTableLength);
    bindQueries(context, params);
    params.output = context.getOutput<float>(0, {params.rowCount, params.headCount * params.headSize});
    kernels.attention(params, context.getThreadPool(threadCount));
  }

 private:
  void readIndexerAttributes(Attributes attributes) {
    IndexerParams& indexer = staticParams.indexer;
    const auto getPositiveInt = [&](const char* name) {
      const int value = attributes.getInt(name);
      require(value > 0, "PagedAttention: ", name, " must be positive, got ", value);
      return value;
    };
    indexer.headCount = getPositiveInt("indexer_head_count");
    indexer.headSize = getPositiveInt("indexer_head_size");
    indexer.tokensPerGroup = getPositiveInt("tokens_per_group");
    indexer.selectedGroupCount = getPositiveInt("selected_group_count");
    indexer.queryNorm = indexer.keyNorm = {NormKind::Rms, attributes.getFloat("indexer_epsilon"), nullptr, nullptr};
    indexerKeyOffset = getPositiveInt("indexer_key_offset");
    require(indexer.headSize % HEAD_SIZE_ALIGNMENT == 0 && indexer.headSize >= staticParams.rotarySize &&
                indexer.headSize <= MAX_HEAD_SIZE,
            "PagedAttention: indexer_head_size must be a multiple of ", HEAD_SIZE_ALIGNMENT, " from rotary_size (",
            staticParams.rotarySize, ") to ", MAX_HEAD_SIZE, ", got ", indexer.headSize);
    require(staticParams.writesKv && staticParams.slidingWindow < 0,
            "PagedAttention: has_indexer requires writes_kv 1 and sliding_window -1, got ", int(staticParams.writesKv),
            " and ", staticParams.slidingWindow);
  }

  // The indexer's keys are in the key pool.
  void bindIndexer(OperatorContext context, AttentionParams& params) const {
    IndexerParams& indexer = params.indexer;
    const size_t endOffset =
        indexerKeyOffset + getPageBytesPerHead(IndexerParams::getKeyFormat(params.format), indexer.headSize);
    require(endOffset <= params.pageStride, "PagedAttention: the pool has pages of ", params.pageStride,
            " bytes, but the indexer's keys end at byte ", endOffset);
    indexer.keyCache = context.getInput<uint8_t>(KEY_POOL).data + indexerKeyOffset;
    indexer.queryNorm.weight = context.getOptionalInput(INDEXER_NORMS, 2 * indexer.headSize);
    require(indexer.queryNorm.weight, "PagedAttention: has_indexer is 1, but the indexer's norms (input ",
            int(INDEXER_NORMS), ") are absent");
    indexer.keyNorm.weight = indexer.queryNorm.weight + indexer.headSize;
  }

  // Returns the page count.
  int bindPool(OperatorContext context, AttentionParams& params) const {
    const auto keyPool = context.getInput<uint8_t>(KEY_POOL), valuePool = context.getInput<uint8_t>(VALUE_POOL);
    const size_t endOffset =
        std::max(keyOffset, valueOffset) + params.kvHeadCount * getPageBytesPerHead(params.format, params.headSize);
    params.pageStride = keyPool.columnCount;
    require(endOffset <= params.pageStride, "PagedAttention: the pool has pages of ", params.pageStride,
            " bytes, expected at least ", endOffset);
    require(valuePool.size == keyPool.size, "PagedAttention: the value pool has ", valuePool.size,
            " bytes, but the key pool has ", keyPool.size);
    params.keyCache = keyPool.data + keyOffset;
    params.valueCache = valuePool.data + valueOffset;
    return keyPool.rowCount;
  }

  // Returns the number of positions that RoPE covers.
  static int bindConstants(OperatorContext context, AttentionParams& params) {
    int input = QUERY_NORM;
    for (NormParams* norm : {&params.queryNorm, &params.keyNorm, &params.valueNorm}) {
      norm->weight = context.getOptionalInput(input++, params.headSize);
      norm->kind = norm->weight ? NormKind::Rms : NormKind::None;
    }
    params.sinks = context.getOptionalInput(SINKS, params.headCount);
    const auto cosines = context.getInput<const float>(COSINES);
    if (!cosines.data) return INT32_MAX;
    params.cosCache = cosines.data;
    params.sinCache = context.getOptionalInput(SINES, cosines.size);
    params.ropeTableWidth = cosines.columnCount;
    require(params.sinCache, "PagedAttention: the cosines are present, but the sines (input ", int(SINES),
            ") are absent");
    require(2 * params.ropeTableWidth <= params.rotarySize, "PagedAttention: the RoPE tables have ",
            params.ropeTableWidth, " columns, expected at most ", params.rotarySize / 2);
    return cosines.rowCount;
  }

  // Returns the row count of the page table's tensor.
  int bindSequences(OperatorContext context, AttentionParams& params) const {
    const auto cuSeqlensQ = context.getInput<const int32_t>(CU_SEQLENS_Q),
               pastLengths = context.getInput<const int32_t>(PAST_LENGTHS),
               table = context.getInput<const int32_t>(PAGE_TABLE),
               rowOffsets = context.getInput<const int32_t>(ROW_OFFSETS);
    params.sequenceCount = pastLengths.rowCount;
    params.cuSeqlensQ = cuSeqlensQ.data;
    params.pastLengths = pastLengths.data;
    const int tableSequenceCount = rowOffsets.data ? rowOffsets.rowCount : table.rowCount;
    require(cuSeqlensQ.rowCount == params.sequenceCount + 1 && tableSequenceCount == params.sequenceCount,
            "PagedAttention: cuSeqlensQ has ", cuSeqlensQ.rowCount, " entries and the page table has ",
            tableSequenceCount, " sequences, but the sequence count is ", params.sequenceCount);
    require(params.cuSeqlensQ[0] == 0, "PagedAttention: cuSeqlensQ must start at 0, got ", params.cuSeqlensQ[0]);
    require(windowPageIndex < table.columnCount, "PagedAttention: window_page_index is ", windowPageIndex,
            ", but the page table has ", table.columnCount, " columns");
    params.pageTable = rowOffsets.data ? PageTable{table.data + windowPageIndex, table.columnCount, rowOffsets.data, 0}
                                       : PageTable{table.data, 1, nullptr, table.columnCount};
    return table.rowCount;
  }

  static void validateSequence(const AttentionParams& params, int sequence, int tableRowCount, int pageCount,
                               int ropeTableLength) {
    const PageTable& table = params.pageTable;
    const int pastLength = params.pastLengths[sequence];
    const int64_t queryLength = int64_t(params.cuSeqlensQ[sequence + 1]) - params.cuSeqlensQ[sequence],
                  kvLength = pastLength + queryLength, rowOffset = table.getRowOffset(sequence),
                  capacity = (table.rowOffsets ? tableRowCount - rowOffset : table.width) * KV_PAGE_SIZE;
    require(queryLength > 0, "PagedAttention: sequence ", sequence, " has query length ", queryLength,
            ", expected at least 1");
    require(pastLength >= 0, "PagedAttention: sequence ", sequence, " has past length ", pastLength,
            ", expected at least 0");
    require(kvLength <= ropeTableLength, "PagedAttention: sequence ", sequence, " has KV length ", kvLength,
            ", which exceeds the RoPE table length (", ropeTableLength, ")");
    require(kvLength <= capacity, "PagedAttention: sequence ", sequence, " has KV length ", kvLength,
            ", which exceeds the page table capacity (", capacity, ")");
    const int firstBlockIndex = params.getWindowStart(pastLength) / KV_PAGE_SIZE;
    require(rowOffset + firstBlockIndex >= 0, "PagedAttention: sequence ", sequence, " starts at page table row ",
            rowOffset + firstBlockIndex, ", expected at least 0");
    for (int index = firstBlockIndex; index < ceilDiv(int(kvLength), KV_PAGE_SIZE); index++) {
      const int page = table.getPage(sequence, index);
      require(page >= 0 && page < pageCount, "PagedAttention: sequence ", sequence, " has page ", page, " at index ",
              index, ", outside the pool of ", pageCount, " pages");
    }
  }

  static void bindQueries(OperatorContext context, AttentionParams& params) {
    const auto qkv = context.getInput<const float>(QKV);
    const auto indices = context.getInput<const int32_t>(QUERY_INDICES);
    const int tokenCount = params.cuSeqlensQ[params.sequenceCount];
    const int rowCount = indices.data ? indices.rowCount : tokenCount;
    require(qkv.rowCount == rowCount && qkv.columnCount == params.getQkvWidth(), "PagedAttention: qkv has shape [",
            qkv.rowCount, ", ", qkv.columnCount, "], expected [", rowCount, ", ", params.getQkvWidth(), "]");
    require(!indices.data || !params.writesKv, "PagedAttention: queryIndices is present, but writes_kv is 1");
    for (int row = 0; row < indices.rowCount; row++) {
      require(indices.data[row] >= 0 && indices.data[row] < tokenCount, "PagedAttention: queryIndices[", row, "] is ",
              indices.data[row], ", outside the batch of ", tokenCount, " tokens");
    }
    params.rowCount = rowCount;
    params.qkv = qkv.data;
    params.queryIndices = indices.data;
  }
};

}  // namespace reprise

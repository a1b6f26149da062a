// The interface of a CPU kernel set. The kernels are batch invariant: each output row goes through the same operations
// in the same order, whatever the batch and the thread count, so a cache hit is bit-identical to a miss.
#pragma once

#include <cstddef>
#include <cstdint>

#include "weight-format.h"

namespace reprise {

// The values of these enums must match src/native/addon.ts.
enum class KvDtype { F32, Bf16, Int8, Fp8 };
enum class NormKind { None, Rms, Layer };
enum class Activation { None, Silu, GeluTanh, ClampedSwiglu };

constexpr int KV_PAGE_SIZE = 128;
constexpr int HEAD_SIZE_ALIGNMENT = 16, MAX_HEAD_SIZE = 512;
constexpr int TOP_K = 64;

// The size of one KV head's keys, or values, in one page. A quantized page ends with a float scale for each token.
constexpr size_t getPageBytesPerHead(KvDtype format, int headSize) {
  return size_t(KV_PAGE_SIZE) * (format == KvDtype::F32    ? headSize * 4
                                 : format == KvDtype::Bf16 ? headSize * 2
                                                           : headSize + 4);
}

// `launch` calls `body(argument, i)` for each i below `threadCount`, in parallel, and waits for all the calls.
struct ThreadPool {
  int threadCount;
  const void* context;
  void (*launch)(const ThreadPool& threadPool, void (*body)(void*, size_t), void* argument);
};

struct NormParams {
  NormKind kind;
  float epsilon;
  const float* weight;
  const float* bias;
};

// min(gate, limit) * sigmoid(alpha * min(gate, limit)) * (clamp(up, -limit, limit) + 1), instead of activation(gate) *
// up.
struct ClampedSwigluParams {
  float alpha, limit;
};

// output = softCap(activation(norm(input) * weights + bias) * multiplier * scale) + residual. An absent operand is
// null.
struct LinearParams {
  int rowCount, inputSize, outputSize;
  const float* input;
  NormParams norm;
  WeightFormat format;
  const uint8_t* weights;
  const float* bias;  // Ordered and padded like the packed columns.
  Activation activation;
  bool isGated;  // Each panel holds gate columns, then as many up columns: activation(gate) * up.
  const float* multiplier;
  float scale, softCap;  // A `softCap` of 0 is no cap.
  const float* residual;
  float* output;
  size_t outputStride;  // The elements from one row to the next, in `multiplier`, `residual` and `output`.
  ClampedSwigluParams clampedSwiglu;
};

// One projection of every expert.
struct ExpertProjections {
  LinearParams layer;  // Without rows. The weights and biases are expert 0's, and the other experts' follow.
  // [experts, inputSize]: column i of an expert's weights multiplies input inputOrders[expert, i]. Null for the
  // identity.
  const int32_t* inputOrders;
};

// output = sum(weight[e] * down[e](gateUp[e](norm(input)))) * scale + residual, over each row's selected experts.
struct ExpertsParams {
  int rowCount, expertCount, expertsPerToken;
  const float *input, *routerLogits;
  bool normalizesSelected;  // Whether the softmax is over the selected experts, instead of all.
  const float* expertScales;
  NormParams norm;
  ExpertProjections gateUp, down;
  float scale;
  const float* residual;
  float* output;
};

// output[row] = matrix[indices[row]], for an f32 or bf16 matrix that is packed as a linear layer's weights.
struct PackedGatherParams {
  int rowCount, rowSize;
  bool isBf16;
  const uint8_t* weights;
  size_t columnBytes;
  const int32_t* indices;
  float* output;
};

// The page that holds block `b` of sequence `s` is `pages[(rowOffset(s) + b) * rowStride]`.
struct PageTable {
  const int32_t* pages;
  int rowStride;
  const int32_t* rowOffsets;  // If null, every sequence has `width` rows.
  int width;

  ptrdiff_t getRowOffset(int sequence) const { return rowOffsets ? rowOffsets[sequence] : ptrdiff_t(sequence) * width; }
  int getPage(int sequence, int blockIndex) const { return pages[(getRowOffset(sequence) + blockIndex) * rowStride]; }
};

// See `Indexer` in src/model/model-spec.ts.
struct IndexerParams {
  int headCount, headSize, tokensPerGroup, selectedGroupCount;
  NormParams queryNorm, keyNorm;
  // This layer's part of page 0, as [KV_PAGE_SIZE, headSize]. Null if the attention is dense.
  uint8_t* keyCache;

  // The keys are never quantized, since a rounding error can select another group.
  static constexpr KvDtype getKeyFormat(KvDtype kvFormat) {
    return kvFormat == KvDtype::F32 ? kvFormat : KvDtype::Bf16;
  }
  int getInputWidth() const { return (headCount + 1) * headSize; }
};

struct AttentionParams {
  int rowCount, sequenceCount, headCount, kvHeadCount, headSize;
  int slidingWindow;  // Negative for full attention.
  float scale;
  // Each row has the queries, the keys and the values if `writesKv`, the indexer's input, and the gate if
  // `hasOutputGate`.
  const float* qkv;
  bool writesKv, hasOutputGate;
  bool isCacheOnly;             // Writes the caches, and not the output.
  const int32_t* queryIndices;  // Each row's token in the batch. If null, row i is token i.
  KvDtype format;
  uint8_t *keyCache, *valueCache;  // This layer's part of page 0.
  size_t pageStride;
  const int32_t *cuSeqlensQ, *pastLengths;
  PageTable pageTable;
  // RoPE tables, [position, ropeTableWidth]. Null without RoPE. Element i rotates with element i + rotarySize / 2.
  const float *cosCache, *sinCache;
  int ropeTableWidth, rotarySize;
  NormParams queryNorm, keyNorm, valueNorm;
  const float* sinks;  // If not null, each head's extra softmax logit, whose value vector is zero.
  IndexerParams indexer;
  float* output;

  int getIndexerColumn() const { return (headCount + 2 * kvHeadCount * writesKv) * headSize; }
  int getQkvWidth() const {
    return getIndexerColumn() + indexer.getInputWidth() + hasOutputGate * headCount * headSize;
  }
  int getWindowStart(int position) const {
    return slidingWindow < 0 || position < slidingWindow ? 0 : position + 1 - slidingWindow;
  }
};

// One layer's part of the recurrent states that a step reads and writes.
struct RecurrentStates {
  int sequenceCount;
  // `stateSources` [sequences] and `stateTargets` [tokens] are rows of `stateTable`, or -1 for none.
  const int32_t *cuSeqlensQ, *stateSources, *stateTargets, *stateTable;
  int pagesPerState, unitsPerPage, firstUnit;
  uint8_t* pool;
  size_t pageStride, unitBytes;

  // `unit` counts from `firstUnit`.
  uint8_t* findUnit(int stateRow, int unit) const {
    const size_t page = stateTable[size_t(stateRow) * pagesPerState + (firstUnit + unit) / unitsPerPage];
    return pool + page * pageStride + (firstUnit + unit) % unitsPerPage * unitBytes;
  }
};

// A head's state matrix is stored, and updated, in strips of this many columns.
constexpr int DELTA_NET_STRIP_COLUMNS = 32;
constexpr int padToStrips(int size) { return ceilDiv(size, DELTA_NET_STRIP_COLUMNS) * DELTA_NET_STRIP_COLUMNS; }

// A unit of recurrent state belongs to one value head of one layer. Sizes count floats.
struct DeltaNetHeadShape {
  int keyHeadSize, valueHeadSize, convKernelSize;

  constexpr size_t getRowSize() const { return 2 * padToStrips(keyHeadSize) + padToStrips(valueHeadSize); }
  constexpr size_t getHistorySize() const { return (convKernelSize - 1) * getRowSize(); }
  constexpr size_t getMatrixSize() const { return size_t(keyHeadSize) * padToStrips(valueHeadSize); }
  constexpr size_t getUnitBytes() const { return (getHistorySize() + getMatrixSize()) * sizeof(float); }
};

struct GatedDeltaNetParams {
  int keyHeadCount, valueHeadCount;
  DeltaNetHeadShape shape;
  const float* input;        // [tokens, query | key | value | z | b | a]
  const float* convWeights;  // [convKernelSize, query | key | value]
  const float *aLog, *dtBias;
  NormParams norm;
  bool hasSigmoidGate;  // Otherwise the norm's gate is SiLU.
  RecurrentStates states;
  float* output;

  constexpr int getChannelCount() const {
    return 2 * keyHeadCount * shape.keyHeadSize + valueHeadCount * shape.valueHeadSize;
  }
  constexpr int getInputSize() const { return getChannelCount() + valueHeadCount * (shape.valueHeadSize + 2); }
};

// Residual streams are [rows, streamCount, hiddenSize].
//     streams[s] = input[s] + branch * 2 * sigmoid(branchLogits[s])
//     normalized[s] = rmsNorm(streams[s]) * normWeight[s]
//     injectionLogits[s] = dot(injection[s], normalized)
struct UpdateStreamsParams {
  int rowCount, streamCount, hiddenSize;
  bool isBroadcast;  // Whether `input` has one stream, from which all start.
  float epsilon;
  const float *input, *normWeight;
  const float *injection, *branch, *branchLogits;  // May be null.
  float *streams, *normalized, *injectionLogits;
};

// output = the sum over the streams of normalized * sigmoid(gateLogits)
struct MixStreamsParams {
  int rowCount, streamCount, hiddenSize;
  const float *normalized, *gateLogits;
  float* output;
};

// An n-gram embedding's state is 32-bit words: the preceding tokens, then each stream's convolution history.
struct NgramShape {
  int streamCount, hiddenSize, ngramSize, convKernelSize;

  constexpr int getTokenWordCount() const { return ngramSize / 2 * 2; }
  constexpr int getHistoryLength() const { return (convKernelSize - 1) * ngramSize; }
  constexpr int getStateSize() const { return getTokenWordCount() + getHistoryLength() * streamCount * hiddenSize; }
};

// The values must match TABLE_TYPE_BITS in src/model/ngram-spec.ts.
enum class TableType { F32, Bf16, F16, Fp8, Nvfp4 };
constexpr int NGRAM_SCALE_GROUP_SIZE = 16;

struct NgramLookupParams : NgramShape {
  RecurrentStates states;
  int rowCount, headsPerNgram, headSize, eosTokenId;
  const int32_t* tokens;
  const int64_t *multipliers, *headRowCounts, *firstRows;
  TableType tableType;
  const uint8_t *values, *groupScales;
  float scale;
  float* output;

  constexpr int getHeadCount() const { return (ngramSize - 1) * headsPerNgram; }
};

// See NgramInjectionInputs in src/runner/graph/ngram-embedding.ts.
struct NgramInjectionParams : NgramShape {
  RecurrentStates states;
  float epsilon;
  const float *keysAndValues, *streams, *queries, *keyNormWeight, *convWeights;
  float* output;
};

struct TopKParams {
  int rowCount, vocabularySize;
  const float *logits, *temperatures;
  int32_t* topIds;
  float *topLogits, *sumExp, *temperatureScaledSumExp;
};

// Consecutive rows of an unquantized matrix, as a checkpoint stores them.
struct FloatRows {
  int rowCount, inputSize;
  ScaleType type;  // F32, Bf16 or F16.
  const uint8_t* values;
};

// See `QuantizedRows` in src/model/weights/quantized-weight.ts. An absent array is null.
struct QuantizedRows {
  int rowCount, inputSize;
  const uint8_t *values, *scales, *zeroPoints;
  const float* rowScales;
};

// `format` is fp8, whose `scales` are f32 row scales, or a symmetric integer format with bf16 group scales.
struct QuantizeParams {
  WeightFormat format;
  int rowCount, inputSize;
  ScaleType sourceType;  // F32, Bf16 or F16.
  const uint8_t* source;
  uint8_t *values, *scales;
};

struct KernelSet {
  const char* name;
  int panelColumns;
  // These two pack `rows` into the columns of a zeroed `panel` from `firstColumn`.
  void (*packFloatRows)(ValueType type, const FloatRows& rows, int firstColumn, uint8_t* panel);
  void (*packQuantizedRows)(const WeightFormat&, const QuantizedRows& rows, int firstColumn, uint8_t* panel);
  void (*quantizeRows)(const QuantizeParams&);
  void (*linear)(const LinearParams&, const ThreadPool&);
  void (*experts)(const ExpertsParams&, const ThreadPool&);
  void (*packedGather)(const PackedGatherParams&, const ThreadPool&);
  void (*attention)(const AttentionParams&, const ThreadPool&);
  void (*gatedDeltaNet)(const GatedDeltaNetParams&, const ThreadPool&);
  void (*topK)(const TopKParams&, const ThreadPool&);
  void (*updateStreams)(const UpdateStreamsParams&, const ThreadPool&);
  void (*mixStreams)(const MixStreamsParams&, const ThreadPool&);
  void (*lookUpNgrams)(const NgramLookupParams&, const ThreadPool&);
  void (*injectNgrams)(const NgramInjectionParams&, const ThreadPool&);
};

// The kernel sets that this CPU supports, fastest first. The list is null-terminated.
const KernelSet* const* getSupportedKernelSets();

}  // namespace reprise

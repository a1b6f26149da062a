// The CPU's operators for an MTP head. See `MtpOperators` in src/runner/graph/mtp-graph.ts.
#pragma once

#include <algorithm>

#include "packed-gather-operator.h"
#include "recurrent-states.h"

namespace reprise {

struct ShiftHiddenStatesOperator : CpuOperator {
  static constexpr const char* NAME = "ShiftHiddenStates";
  // previousRows, the states, the hidden states.
  static constexpr InputSpec INPUTS[] = {{INT32}, {UINT8}, {INT32}, {INT32}, {INT32}, {INT32}, {FLOAT32}};
  static constexpr ElementType OUTPUTS[] = {FLOAT32};
  int rowSize, unitSize;
  StateReader stateReader;

  explicit ShiftHiddenStatesOperator(Attributes attributes)
      : CpuOperator(attributes),
        rowSize(attributes.getIntAtLeast("hidden_state_size", 1)),
        unitSize(attributes.getIntAtLeast("unit_size", 1)),
        stateReader(NAME, attributes, unitSize * sizeof(float), ceilDiv(rowSize, unitSize)) {}

  void compute(OperatorContext context) const {
    const auto previousRows = context.getInput<const int32_t>(0);
    const auto input = context.getInput<const float>(6);
    const int rowCount = previousRows.rowCount;
    require(input.rowCount >= rowCount && input.columnCount == rowSize, NAME, ": the hidden states have shape [",
            input.rowCount, ", ", input.columnCount, "], expected at least ", rowCount, " rows of ", rowSize);
    const RecurrentStates states = stateReader.read(context, 1, rowCount);
    float* const output = context.getOutput<float>(0, {rowCount, rowSize});
    for (int sequence = 0; sequence < states.sequenceCount; sequence++) {
      for (int row = states.cuSeqlensQ[sequence]; row < states.cuSeqlensQ[sequence + 1]; row++) {
        const int previousRow = previousRows.data[row];
        require(previousRow >= -1 && previousRow < input.rowCount, NAME, ": previousRows[", row, "] is ", previousRow,
                ", outside the ", input.rowCount, " hidden states");
        float* const outputRow = output + size_t(row) * rowSize;
        if (previousRow >= 0)
          std::copy_n(input.data + size_t(previousRow) * rowSize, rowSize, outputRow);
        else
          loadState(states, states.stateSources[sequence], outputRow);
      }
    }
    // A target may be a source, so the stores follow all the loads.
    for (int row = 0; row < rowCount; row++) {
      const int target = states.stateTargets[row];
      if (target >= 0) storeState(states, target, input.data + size_t(row) * rowSize);
    }
  }

 private:
  float* findUnit(const RecurrentStates& states, int stateRow, int column) const {
    return reinterpret_cast<float*>(states.findUnit(stateRow, column / unitSize));
  }

  void loadState(const RecurrentStates& states, int stateRow, float* row) const {
    if (stateRow < 0) return std::fill(row, row + rowSize, 0.f);
    for (int column = 0; column < rowSize; column += unitSize)
      std::copy_n(findUnit(states, stateRow, column), std::min(unitSize, rowSize - column), row + column);
  }

  // The rest of the last unit is zeroed, because a tier stores it and it may have held another tenant's data.
  void storeState(const RecurrentStates& states, int stateRow, const float* row) const {
    for (int column = 0; column < rowSize; column += unitSize) {
      float* const unit = findUnit(states, stateRow, column);
      std::fill(std::copy_n(row + column, std::min(unitSize, rowSize - column), unit), unit + unitSize, 0.f);
    }
  }
};

struct SelectDraftTokensOperator : CpuOperator {
  static constexpr const char* NAME = "SelectDraftTokens";
  // Logits, tokenIndices, the step's tokens, which are updated in place, and for rescoring the LM head's input and its
  // packed weights. The output has each row's top-k tokens.
  static constexpr InputSpec INPUTS[] = {{FLOAT32}, {INT32}, {INT32}, OPTIONAL_FLOAT32, {UINT8, true}};
  static constexpr ElementType OUTPUTS[] = {INT32};
  static constexpr int RESCORED_COUNT = 16;
  bool isBf16;

  explicit SelectDraftTokensOperator(Attributes attributes)
      : CpuOperator(attributes), isBf16(attributes.getInt("is_bf16")) {}

  void compute(OperatorContext context) const {
    const auto logits = context.getInput<const float>(0), lmHeadInput = context.getInput<const float>(3);
    const int rowCount = logits.rowCount;
    const int32_t* const tokenIndices = context.getOptionalInput<int32_t>(1, rowCount);
    const auto tokens = context.getInput<int32_t>(2);
    const auto lmHead = context.getInput<const uint8_t>(4);
    if (lmHeadInput.data) {
      require(lmHeadInput.rowCount == rowCount, NAME, ": the LM head's input has ", lmHeadInput.rowCount,
              " rows, expected ", rowCount);
      validatePackedTable(NAME, kernels, lmHead, logits.columnCount, lmHeadInput.columnCount, isBf16);
    }
    int32_t* const topIds = context.getOutput<int32_t>(0, {rowCount, TOP_K});
    const ThreadPool threadPool = context.getThreadPool(threadCount);
    std::vector<float> temperatures(rowCount, 1), topLogits(rowCount * TOP_K), sums(2 * rowCount);
    kernels.topK({rowCount, logits.columnCount, logits.data, temperatures.data(), topIds, topLogits.data(), sums.data(),
                  sums.data() + rowCount},
                 threadPool);
    for (int row = 0; row < rowCount; row++) {
      const int index = tokenIndices[row], inputSize = lmHeadInput.columnCount;
      require(index >= -1 && index < tokens.rowCount - 1, NAME, ": tokenIndices[", row, "] is ", index,
              ", but the step has ", tokens.rowCount, " tokens");
      if (index < 0) continue;
      const int32_t* const ids = topIds + row * TOP_K;
      tokens.data[index + 1] =
          lmHeadInput.data ? rescore(ids, lmHeadInput.data + size_t(row) * inputSize, inputSize, lmHead, threadPool)
                           : ids[0];
    }
  }

 private:
  // Returns the one of `ids` with the highest logit.
  int32_t rescore(const int32_t* ids, const float* input, int inputSize, InputTensor<const uint8_t> lmHead,
                  const ThreadPool& threadPool) const {
    std::vector<float> weights(RESCORED_COUNT * inputSize);
    kernels.packedGather(
        {RESCORED_COUNT, inputSize, isBf16, lmHead.data, size_t(lmHead.columnCount), ids, weights.data()}, threadPool);
    float logits[RESCORED_COUNT];
    for (int i = 0; i < RESCORED_COUNT; i++)
      logits[i] = std::inner_product(input, input + inputSize, weights.begin() + i * inputSize, 0.f);
    return ids[std::max_element(logits, logits + RESCORED_COUNT) - logits];
  }
};

}  // namespace reprise

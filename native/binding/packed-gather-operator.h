// Gathers rows of an unquantized matrix that is packed for the linear kernel.
#pragma once

#include "cpu-operator.h"

namespace reprise {

inline void validatePackedTable(const char* operatorName, const KernelSet& kernels, InputTensor<const uint8_t> weights,
                                int rowCount, int rowSize, bool isBf16) {
  const size_t columnBytes = weights.columnCount, minColumnBytes = ceilDiv(rowSize << !isBf16, 2) * sizeof(uint32_t);
  require(weights.rowCount >= rowCount && weights.rowCount % kernels.panelColumns == 0 && columnBytes >= minColumnBytes,
          operatorName, ": the packed weights have ", weights.rowCount, " columns of ", columnBytes,
          " bytes, expected whole panels of at least ", rowCount, " columns of ", minColumnBytes, " bytes");
}

struct PackedGatherOperator : CpuOperator {
  static constexpr const char* NAME = "PackedGather";
  // Packed weights, indices.
  static constexpr InputSpec INPUTS[] = {{UINT8}, {INT32}};
  static constexpr ElementType OUTPUTS[] = {FLOAT32};
  int tableRowCount, rowSize;
  bool isBf16;

  explicit PackedGatherOperator(Attributes attributes)
      : CpuOperator(attributes),
        tableRowCount(attributes.getInt("row_count")),
        rowSize(attributes.getInt("row_size")),
        isBf16(attributes.getInt("is_bf16")) {}

  void compute(OperatorContext context) const {
    const auto weights = context.getInput<const uint8_t>(0);
    const auto indices = context.getInput<const int32_t>(1);
    validatePackedTable(NAME, kernels, weights, tableRowCount, rowSize, isBf16);
    const int rowCount = int(indices.size);
    for (int row = 0; row < rowCount; row++) {
      require(indices.data[row] >= 0 && indices.data[row] < tableRowCount, "PackedGather: indices[", row, "] is ",
              indices.data[row], ", out of data bounds [0, ", tableRowCount, ")");
    }
    float* output = context.getOutput<float>(0, {rowCount, rowSize});
    kernels.packedGather({rowCount, rowSize, isBf16, weights.data, size_t(weights.columnCount), indices.data, output},
                         context.getThreadPool(threadCount));
  }
};

}  // namespace reprise

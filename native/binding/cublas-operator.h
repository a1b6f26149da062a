// The custom operator for 16-bit GEMMs. The provider's Gemm selects a kernel by row count, which changes a row's bits.
#pragma once

#include <algorithm>

#include "cublas-gemm.h"
#include "cuda-launch.h"
#include "custom-operator.h"

namespace reprise {

template <ElementType TYPE>
class CublasGemmOperator {
 public:
  static constexpr const char* NAME = TYPE == BFLOAT16 ? "CublasGemmBf16" : "CublasGemmF16";
  static constexpr const char* PROVIDER = "CUDAExecutionProvider";
  // Inputs: the rows, the weights, the bias. Outputs: the result, and a workspace from the provider's arena.
  static constexpr InputSpec INPUTS[] = {{TYPE}, {TYPE}, {TYPE, true}};
  static constexpr ElementType OUTPUTS[] = {TYPE, UINT8};

  explicit CublasGemmOperator(Attributes attributes)
      : gemm(attributes.getInts("shape")),
        maxRowCounts(attributes.getInts("max_row_counts")),
        algorithmWords(attributes.getInts("algorithms")),
        skinnyLauncher(attributes.getInts("skinny_launches")) {
    require(algorithmWords.size() == maxRowCounts.size() * WORD_COUNT, NAME, ": algorithms has ", algorithmWords.size(),
            " words, expected ", maxRowCounts.size() * WORD_COUNT);
  }

  void compute(OperatorContext context) const {
    const auto input = context.getInput<const void>(0);
    const size_t range = std::lower_bound(maxRowCounts.begin(), maxRowCounts.end(), input.rowCount) - maxRowCounts.begin();
    require(range < maxRowCounts.size(), NAME, ": no algorithm was selected for ", input.rowCount, " rows");
    require(input.columnCount == gemm.shape.inputSize, NAME, ": the input has ", input.columnCount,
            " columns, expected ", gemm.shape.inputSize);
    CublasGemm::Algorithm algorithm;
    std::copy_n(&algorithmWords[range * WORD_COUNT], WORD_COUNT, algorithm.words);
    const CublasGemm::Tensors tensors{input.data, context.getInput<const void>(1).data,
                                      context.getInput<const void>(2).data,
                                      context.getOutput<void>(0, {input.rowCount, gemm.shape.outputSize}),
                                      context.getOutput<void>(1, {gemm.shape.workspaceBytes})};
    void* stream;
    ort::check(ort::KernelContext_GetGPUComputeStream(context.handle, &stream));
    SkinnyGemmParams params{tensors.input, tensors.weights, tensors.bias, tensors.output,
                            {input.rowCount, input.columnCount, int(gemm.shape.outputSize), 0}};
    if (!skinnyLauncher.launch(input.rowCount, &params, stream)) gemm.multiply(algorithm, input.rowCount, tensors, stream);
  }

 private:
  // Must match native/cuda/skinny-gemm.cuh.
  struct SkinnyGemmParams {
    const void *input, *weights, *bias, *output;
    KernelScalars scalars;
  };

  static constexpr size_t WORD_COUNT = sizeof(CublasGemm::Algorithm) / sizeof(uint32_t);

  CublasGemm gemm;
  // Ascending, with one algorithm for each.
  std::vector<int64_t> maxRowCounts, algorithmWords;
  KernelLauncher skinnyLauncher;
};

}  // namespace reprise

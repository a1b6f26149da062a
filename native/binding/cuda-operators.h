// Custom operators that launch the kernels in native/cuda on the execution provider's stream. They are generic: a
// node's attributes give the kernels and their launch configurations, and each kernel receives the node's tensors. See
// src/runner/graph/fused-operators.ts.
#pragma once

#include <cstring>

#include "cuda-launch.h"
#include "custom-operator.h"

namespace reprise {

class FusedOperator {
  static constexpr InputSpec OPTIONAL_TENSOR{ANY, true};

 public:
  static constexpr const char* PROVIDER = "CUDAExecutionProvider";
  static constexpr InputSpec INPUTS[] = {
      {ANY},           OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR,
      OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR,
      OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR, OPTIONAL_TENSOR};

  explicit FusedOperator(Attributes attributes)
      : inputCount(attributes.getInt("input_count")),
        outputColumnCounts(attributes.getInts("output_column_counts")),
        intArguments(attributes.getInts("int_arguments")),
        floatArgument(attributes.getFloat("float_argument")),
        launcher(attributes.getInts("launches")) {
    const size_t wordCount = inputCount + outputColumnCounts.size() + SCALAR_WORD_COUNT + intArguments.size() - 1;
    require(wordCount <= MAX_WORD_COUNT, "the parameter struct has ", wordCount, " words, and the maximum is ",
            MAX_WORD_COUNT);
  }

  void compute(OperatorContext context) const {
    const auto firstInput = context.getInput<void>(0);
    void* params[MAX_WORD_COUNT];
    void** next = params;
    for (int i = 0; i < inputCount; i++) *next++ = context.getInput<void>(i).data;
    for (size_t i = 0; i < outputColumnCounts.size(); i++)
      *next++ = context.getOutput<void>(i, {firstInput.rowCount, outputColumnCounts[i]});
    const KernelScalars scalars{firstInput.rowCount, firstInput.columnCount, int(intArguments[0]), floatArgument};
    std::memcpy(next, &scalars, sizeof scalars);
    std::memcpy(next + SCALAR_WORD_COUNT, intArguments.data() + 1, (intArguments.size() - 1) * sizeof(int64_t));
    void* stream;
    ort::check(ort::KernelContext_GetGPUComputeStream(context.handle, &stream));
    launcher.launch(firstInput.rowCount, params, stream);
  }

 private:
  static constexpr size_t MAX_WORD_COUNT = 64, SCALAR_WORD_COUNT = sizeof(KernelScalars) / sizeof(void*);

  int inputCount;
  std::vector<int64_t> outputColumnCounts;
  // `KernelScalars.intArgument`, then the 64-bit fields that follow `KernelScalars`.
  std::vector<int64_t> intArguments;
  float floatArgument;
  KernelLauncher launcher;
};

template <ElementType TYPE>
struct FusedActivationOperator : FusedOperator {
  static constexpr const char* NAME = TYPE == BFLOAT16 ? "FusedBf16" : TYPE == FLOAT16 ? "FusedF16" : "FusedF32";
  static constexpr ElementType OUTPUTS[] = {TYPE};
  using FusedOperator::FusedOperator;
};

template <ElementType TYPE>
struct FusedPairOperator : FusedOperator {
  static constexpr const char* NAME = TYPE == BFLOAT16 ? "FusedPairBf16" : "FusedPairF16";
  static constexpr ElementType OUTPUTS[] = {TYPE, TYPE};
  using FusedOperator::FusedOperator;
};

template <ElementType TYPE>
struct FusedStreamsOperator : FusedOperator {
  static constexpr const char* NAME = TYPE == BFLOAT16 ? "FusedStreamsBf16" : "FusedStreamsF16";
  static constexpr ElementType OUTPUTS[] = {TYPE, TYPE, FLOAT32};
  using FusedOperator::FusedOperator;
};

}  // namespace reprise

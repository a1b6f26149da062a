// Each operator validates its tensors and passes them to a kernel, which validates nothing.
#include "operators.h"

#include "attention-operator.h"
#include "cpu-operator.h"
#include "cublas-operator.h"
#include "cuda-operators.h"
#include "experts-operator.h"
#include "gated-delta-net-operator.h"
#include "hyper-connection-operators.h"
#include "mtp-operators.h"
#include "ngram-operators.h"
#include "packed-gather-operator.h"

namespace reprise {
namespace {

struct LinearOperator : CpuOperator {
  static constexpr const char* NAME = "Linear";
  // Input, packed weights, bias, norm weight, norm bias, residual, multiplier.
  static constexpr InputSpec INPUTS[] = {{FLOAT32},        {UINT8},          OPTIONAL_FLOAT32, OPTIONAL_FLOAT32,
                                         OPTIONAL_FLOAT32, OPTIONAL_FLOAT32, OPTIONAL_FLOAT32};
  static constexpr ElementType OUTPUTS[] = {FLOAT32};
  LinearParams staticParams{};

  explicit LinearOperator(Attributes attributes) : CpuOperator(attributes) {
    staticParams.outputStride = staticParams.outputSize = attributes.getInt("output_size");
    staticParams.format = parseWeightFormat(attributes.getInts("format"));
    staticParams.norm = {NormKind(attributes.getInt("norm")), attributes.getFloat("epsilon"), nullptr, nullptr};
    staticParams.activation = Activation(attributes.getInt("activation"));
    staticParams.isGated = attributes.getInt("gated");
    staticParams.scale = attributes.getFloat("scale");
    staticParams.softCap = attributes.getFloat("soft_cap");
  }

  void compute(OperatorContext context) const {
    const auto input = context.getInput<const float>(0);
    const auto weights = context.getInput<const uint8_t>(1);
    LinearParams params = staticParams;
    const size_t packedColumnCount = getPackedColumnCount(params);
    const size_t weightBytes = packedColumnCount * getCheckedColumnBytes(params.format, input.columnCount);
    require(weights.size == weightBytes, "Linear: the packed weights have ", weights.size, " bytes, expected ",
            weightBytes, " for input size ", input.columnCount, " and output size ", params.outputSize);
    params.rowCount = input.rowCount;
    params.inputSize = input.columnCount;
    params.input = input.data;
    params.weights = weights.data;
    params.bias = context.getOptionalInput(2, packedColumnCount);
    params.norm.weight = context.getOptionalInput(3, params.inputSize);
    params.norm.bias = context.getOptionalInput(4, params.inputSize);
    require(params.norm.kind == NormKind::None || params.norm.weight, "Linear: norm is ", int(params.norm.kind),
            ", but the norm weight (input 3) is absent");
    params.residual = context.getOptionalInput(5, size_t(params.rowCount) * params.outputSize);
    params.multiplier = context.getOptionalInput(6, size_t(params.rowCount) * params.outputSize);
    params.output = context.getOutput<float>(0, {params.rowCount, params.outputSize});
    kernels.linear(params, context.getThreadPool(threadCount));
  }
};

struct TopKOperator : CpuOperator {
  static constexpr const char* NAME = "TopK";
  // Inputs: logits, temperatures. Outputs: topIds, topLogits, sumExp, temperatureScaledSumExp.
  static constexpr InputSpec INPUTS[] = {{FLOAT32}, {FLOAT32}};
  static constexpr ElementType OUTPUTS[] = {INT32, FLOAT32, FLOAT32, FLOAT32};
  using CpuOperator::CpuOperator;

  void compute(OperatorContext context) const {
    const auto logits = context.getInput<const float>(0);
    const int rowCount = logits.rowCount;
    kernels.topK({rowCount, logits.columnCount, logits.data, context.getOptionalInput(1, rowCount),
                  context.getOutput<int32_t>(0, {rowCount, TOP_K}), context.getOutput<float>(1, {rowCount, TOP_K}),
                  context.getOutput<float>(2, {rowCount, 1}), context.getOutput<float>(3, {rowCount, 1})},
                 context.getThreadPool(threadCount));
  }
};

}  // namespace

OrtCustomOpDomain* getOperatorDomain() {
  static OrtCustomOpDomain* const domain = [] {
    OrtCustomOpDomain* newDomain;
    ort::check(ort::CreateCustomOpDomain("ai.reprise", &newDomain));
    for (const OrtCustomOp* op :
         {defineCustomOperator<LinearOperator>(), defineCustomOperator<ExpertsOperator>(),
          defineCustomOperator<PackedGatherOperator>(), defineCustomOperator<PagedAttentionOperator>(),
          defineCustomOperator<GatedDeltaNetOperator>(), defineCustomOperator<TopKOperator>(),
          defineCustomOperator<UpdateStreamsOperator>(), defineCustomOperator<MixStreamsOperator>(),
          defineCustomOperator<ShiftHiddenStatesOperator>(), defineCustomOperator<SelectDraftTokensOperator>(),
          defineCustomOperator<LookUpNgramsOperator>(), defineCustomOperator<InjectNgramsOperator>(),
          defineCustomOperator<CublasGemmOperator<BFLOAT16>>(), defineCustomOperator<CublasGemmOperator<FLOAT16>>(),
          defineCustomOperator<FusedPairOperator<BFLOAT16>>(), defineCustomOperator<FusedPairOperator<FLOAT16>>(),
          defineCustomOperator<FusedStreamsOperator<BFLOAT16>>(), defineCustomOperator<FusedStreamsOperator<FLOAT16>>(),
          defineCustomOperator<FusedActivationOperator<BFLOAT16>>(),
          defineCustomOperator<FusedActivationOperator<FLOAT16>>(),
          defineCustomOperator<FusedActivationOperator<FLOAT32>>()}) {
      ort::check(ort::CustomOpDomain_Add(newDomain, op));
    }
    return newDomain;
  }();
  return domain;
}

}  // namespace reprise

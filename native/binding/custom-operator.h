// Wraps a class with NAME, PROVIDER, INPUTS, OUTPUTS and a `compute` method as an ONNX Runtime custom operator.
#pragma once

#include <iterator>

#include "operator-context.h"

namespace reprise {

// The values are those of ONNXTensorElementDataType.
enum ElementType { ANY = 0, FLOAT32 = 1, UINT8 = 2, INT32 = 6, FLOAT16 = 10, BFLOAT16 = 16 };

struct InputSpec {
  ElementType type;
  bool isOptional = false;
};

template <class Body>
OrtStatus* catchAsStatus(Body body) {
  constexpr int ORT_FAIL = 1;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return ort::CreateStatus(ORT_FAIL, error.what());
  }
}

template <class Operator>
const OrtCustomOp* defineCustomOperator() {
  using Self = const ort::CustomOp*;
  static ort::CustomOp op;
  op.name = [](Self) { return Operator::NAME; };
  op.provider = [](Self) { return Operator::PROVIDER; };
  op.inputType = [](Self, size_t index) { return int(Operator::INPUTS[index].type); };
  op.inputCount = [](Self) { return std::size(Operator::INPUTS); };
  op.outputType = [](Self, size_t index) { return int(Operator::OUTPUTS[index]); };
  op.outputCount = [](Self) { return std::size(Operator::OUTPUTS); };
  op.isInputOptional = [](Self, size_t index) { return int(Operator::INPUTS[index].isOptional); };
  op.isOutputOptional = op.inputMemoryType = [](Self, size_t) { return 0; };
  op.createKernel = [](Self, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
    return catchAsStatus([=] { *kernel = new Operator(Attributes{info}); });
  };
  op.compute = [](void* kernel, OrtKernelContext* context) {
    return catchAsStatus([=] { static_cast<Operator*>(kernel)->compute({context}); });
  };
  op.destroyKernel = [](void* kernel) { delete static_cast<Operator*>(kernel); };
  return reinterpret_cast<const OrtCustomOp*>(&op);
}

}  // namespace reprise

// 16-bit GEMMs through cuBLASLt, with algorithms that the caller selects. See src/runner/gpu/cuda/cublas-gemm.ts.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "cuda-calls.h"

namespace reprise {

// `output = input * weights + bias`, row-major. cuBLAS is column-major, so the weights are its first operand.
class CublasGemm {
 public:
  // cublasLtMatmulAlgo_t, which cuBLAS allows to be copied as plain data.
  struct alignas(8) Algorithm {
    uint32_t words[16];
  };

  struct Tensors {
    const void *input, *weights, *bias;
    void *output, *workspace;
  };

  // In the order of `encodeCublasShape`.
  struct Shape {
    int64_t isBfloat16, inputSize, outputSize, isTransposed, hasBias, workspaceBytes;
  } shape;

  // A process uses one library and one handle, which is thread-safe. Later calls do nothing.
  static void openLibrary(const std::string& path) {
    if (handle) return;
    library = ort::openLibrary(path);
    callCublas("cublasLtCreate", &handle);
  }

  explicit CublasGemm(const std::vector<int64_t>& fields) {
    require(handle, "openCublas must be called before a GEMM is created");
    require(fields.size() * sizeof(int64_t) == sizeof shape, "a GEMM's shape has ", fields.size(), " fields, expected ",
            sizeof shape / sizeof(int64_t));
    std::memcpy(&shape, fields.data(), sizeof shape);
  }

  // The algorithms without a split-K reduction that cuBLAS's heuristics propose for `rowCount`, fastest first.
  std::vector<Algorithm> listAlgorithms(int64_t rowCount) const {
    constexpr int MAX_WORKSPACE_BYTES = 1, REDUCTION_SCHEME_MASK = 3, MAX_ALGORITHM_COUNT = 8, NOT_SUPPORTED = 15;
    const auto preference = createDescriptor("cublasLtMatmulPreferenceCreate", "cublasLtMatmulPreferenceDestroy");
    setAttribute("cublasLtMatmulPreferenceSetAttribute", preference, MAX_WORKSPACE_BYTES, shape.workspaceBytes);
    setAttribute("cublasLtMatmulPreferenceSetAttribute", preference, REDUCTION_SCHEME_MASK, uint32_t(0));
    // The heuristics read only the alignment of the bias's address.
    const auto [operation, weights, input, output] = describeOperation(rowCount, reinterpret_cast<void*>(256));
    struct {
      Algorithm algorithm;
      size_t workspaceBytes;
      int status;
      float waveCount;
      int reserved[4];
    } results[MAX_ALGORITHM_COUNT] = {};
    int resultCount = 0;
    const char* const name = "cublasLtMatmulAlgoGetHeuristic";
    const int status = callSymbol(library, name, handle, operation.get(), weights.get(), input.get(), output.get(),
                                  output.get(), preference.get(), MAX_ALGORITHM_COUNT, results, &resultCount);
    // cuBLAS can report an empty list as an error. Another row count's algorithm may still run.
    if (status == NOT_SUPPORTED) return {};
    checkStatus(name, status);
    std::vector<Algorithm> algorithms;
    for (int i = 0; i < resultCount; i++) {
      if (results[i].status == 0) algorithms.push_back(results[i].algorithm);
    }
    return algorithms;
  }

  // Every tensor is aligned to 256 bytes.
  void multiply(const Algorithm& algorithm, int64_t rowCount, const Tensors& tensors, void* stream) const {
    const auto [operation, weights, input, output] = describeOperation(rowCount, tensors.bias);
    const float alpha = 1, beta = 0;
    callCublas("cublasLtMatmul", handle, operation.get(), &alpha, tensors.weights, weights.get(), tensors.input,
               input.get(), &beta, tensors.output, output.get(), tensors.output, output.get(), &algorithm,
               tensors.workspace, size_t(shape.workspaceBytes), stream);
  }

 private:
  struct Deleter {
    const char* functionName;
    void operator()(void* descriptor) const { callSymbol(library, functionName, descriptor); }
  };
  using Descriptor = std::unique_ptr<void, Deleter>;

  static inline void *library, *handle;

  static void checkStatus(const char* name, int status) {
    require(status == 0, name, " failed with cublasStatus_t ", status);
  }

  template <class... Arguments>
  static void callCublas(const char* name, Arguments... arguments) {
    checkStatus(name, callSymbol(library, name, arguments...));
  }

  template <class... Arguments>
  static Descriptor createDescriptor(const char* createName, const char* destroyName, Arguments... arguments) {
    void* descriptor = nullptr;
    callCublas(createName, &descriptor, arguments...);
    return {descriptor, {destroyName}};
  }

  template <class Value>
  static void setAttribute(const char* name, const Descriptor& descriptor, int attribute, Value value) {
    callCublas(name, descriptor.get(), attribute, &value, sizeof value);
  }

  // A row-major matrix, which cuBLAS sees as its transpose.
  Descriptor describeMatrix(int64_t rowCount, int64_t columnCount) const {
    constexpr int CUDA_R_16F = 2, CUDA_R_16BF = 14;
    return createDescriptor("cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy",
                            shape.isBfloat16 ? CUDA_R_16BF : CUDA_R_16F, columnCount, rowCount, columnCount);
  }

  // The descriptors of the operation, the weights, the input and the output.
  std::array<Descriptor, 4> describeOperation(int64_t rowCount, const void* bias) const {
    constexpr int COMPUTE_32F = 68, CUDA_R_32F = 0, TRANSA = 3, EPILOGUE = 7, BIAS_POINTER = 8, EPILOGUE_BIAS = 4;
    auto operation = createDescriptor("cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy", COMPUTE_32F, CUDA_R_32F);
    setAttribute("cublasLtMatmulDescSetAttribute", operation, TRANSA, int32_t(!shape.isTransposed));
    if (shape.hasBias) {
      setAttribute("cublasLtMatmulDescSetAttribute", operation, EPILOGUE, EPILOGUE_BIAS);
      setAttribute("cublasLtMatmulDescSetAttribute", operation, BIAS_POINTER, bias);
    }
    return {std::move(operation),
            shape.isTransposed ? describeMatrix(shape.inputSize, shape.outputSize)
                               : describeMatrix(shape.outputSize, shape.inputSize),
            describeMatrix(rowCount, shape.inputSize), describeMatrix(rowCount, shape.outputSize)};
  }
};

}  // namespace reprise

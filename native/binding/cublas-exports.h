// The functions with which the self-test selects cuBLASLt's algorithms.
#pragma once

#include <napi.h>

#include <algorithm>

#include "cublas-gemm.h"
#include "memory-argument.h"

namespace reprise {

inline std::vector<int64_t> toIntegers(Napi::Value value) {
  const auto array = value.As<Napi::Array>();
  std::vector<int64_t> integers(array.Length());
  for (uint32_t i = 0; i < integers.size(); i++) integers[i] = toSize(array.Get(i));
  return integers;
}

// (shape, rowCount)
inline Napi::Value listCublasAlgorithms(const Napi::CallbackInfo& info) {
  auto algorithms = Napi::Array::New(info.Env());
  for (const auto& algorithm : CublasGemm(toIntegers(info[0])).listAlgorithms(getSizeArgument(info, 1))) {
    auto words = Napi::Array::New(info.Env());
    for (const uint32_t word : algorithm.words) words[words.Length()] = word;
    algorithms[algorithms.Length()] = words;
  }
  return algorithms;
}

// (shape, algorithm, rowCount, streamAddress, input, weights, bias, output, workspace)
inline void runCublasGemm(const Napi::CallbackInfo& info) {
  const std::vector<int64_t> words = toIntegers(info[1]);
  CublasGemm::Algorithm algorithm;
  require(words.size() == std::size(algorithm.words), "runCublasGemm: the algorithm has ", words.size(),
          " words, expected ", std::size(algorithm.words));
  std::copy(words.begin(), words.end(), algorithm.words);
  const auto getData = [&](size_t index) { return getMemoryArgument(info, index).data; };
  CublasGemm(toIntegers(info[0]))
      .multiply(algorithm, getSizeArgument(info, 2), {getData(4), getData(5), getData(6), getData(7), getData(8)},
                reinterpret_cast<void*>(getSizeArgument(info, 3)));
}

inline void exportCublas(Napi::Env env, Napi::Object exports) {
  exports["openCublas"] = Napi::Function::New(
      env, [](const Napi::CallbackInfo& info) { CublasGemm::openLibrary(info[0].As<Napi::String>()); });
  exports["listCublasAlgorithms"] = Napi::Function::New(env, listCublasAlgorithms);
  exports["runCublasGemm"] = Napi::Function::New(env, runCublasGemm);
}

}  // namespace reprise

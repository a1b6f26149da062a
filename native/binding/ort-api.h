// The subset of ONNX Runtime's C API that the addon uses. The npm package ships no headers, but the API is an
// append-only function table, so a slot index and a signature are enough. `npm run test:native` checks both against the
// header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtApi;
struct OrtCUDAProviderOptionsV2;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtEnv;
struct OrtIoBinding;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtMemoryInfo;
struct OrtRunOptions;
struct OrtSession;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtValue;

// X(slot, name, result, parameters...). Enums are passed as int.
#define ORT_FUNCTIONS(X)                                                                                               \
  X(0, CreateStatus, OrtStatus*, int, const char*)                                                                     \
  X(2, GetErrorMessage, const char*, const OrtStatus*)                                                                 \
  X(3, CreateEnv, OrtStatus*, int, const char*, OrtEnv**)                                                              \
  X(6, DisableTelemetryEvents, OrtStatus*, const OrtEnv*)                                                              \
  X(8, CreateSessionFromArray, OrtStatus*, const OrtEnv*, const void*, size_t, const OrtSessionOptions*, OrtSession**) \
  X(10, CreateSessionOptions, OrtStatus*, OrtSessionOptions**)                                                         \
  X(17, DisableMemPattern, OrtStatus*, OrtSessionOptions*)                                                             \
  X(23, SetSessionGraphOptimizationLevel, OrtStatus*, OrtSessionOptions*, int)                                         \
  X(24, SetIntraOpNumThreads, OrtStatus*, OrtSessionOptions*, int)                                                     \
  X(26, CreateCustomOpDomain, OrtStatus*, const char*, OrtCustomOpDomain**)                                            \
  X(27, CustomOpDomain_Add, OrtStatus*, OrtCustomOpDomain*, const OrtCustomOp*)                                        \
  X(28, AddCustomOpDomain, OrtStatus*, OrtSessionOptions*, OrtCustomOpDomain*)                                         \
  X(39, CreateRunOptions, OrtStatus*, OrtRunOptions**)                                                                 \
  X(49, CreateTensorWithDataAsOrtValue, OrtStatus*, const OrtMemoryInfo*, void*, size_t, const int64_t*, size_t, int,  \
    OrtValue**)                                                                                                        \
  X(51, GetTensorMutableData, OrtStatus*, OrtValue*, void**)                                                           \
  X(68, CreateMemoryInfo, OrtStatus*, const char*, int, int, int, OrtMemoryInfo**)                                     \
  X(69, CreateCpuMemoryInfo, OrtStatus*, int, int, OrtMemoryInfo**)                                                    \
  X(75, AllocatorAlloc, OrtStatus*, OrtAllocator*, size_t, void**)                                                     \
  X(76, AllocatorFree, OrtStatus*, OrtAllocator*, void*)                                                               \
  X(85, KernelInfoGetAttribute_float, OrtStatus*, const OrtKernelInfo*, const char*, float*)                           \
  X(86, KernelInfoGetAttribute_int64, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*)                         \
  X(90, KernelContext_GetInput, OrtStatus*, const OrtKernelContext*, size_t, const OrtValue**)                         \
  X(91, KernelContext_GetOutput, OrtStatus*, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)            \
  X(93, ReleaseStatus, void, OrtStatus*)                                                                               \
  X(94, ReleaseMemoryInfo, void, OrtMemoryInfo*)                                                                       \
  X(95, ReleaseSession, void, OrtSession*)                                                                             \
  X(96, ReleaseValue, void, OrtValue*)                                                                                 \
  X(97, ReleaseRunOptions, void, OrtRunOptions*)                                                                       \
  X(100, ReleaseSessionOptions, void, OrtSessionOptions*)                                                              \
  X(130, AddSessionConfigEntry, OrtStatus*, OrtSessionOptions*, const char*, const char*)                              \
  X(131, CreateAllocator, OrtStatus*, const OrtSession*, const OrtMemoryInfo*, OrtAllocator**)                         \
  X(132, ReleaseAllocator, void, OrtAllocator*)                                                                        \
  X(133, RunWithBinding, OrtStatus*, OrtSession*, const OrtRunOptions*, const OrtIoBinding*)                           \
  X(134, CreateIoBinding, OrtStatus*, OrtSession*, OrtIoBinding**)                                                     \
  X(135, ReleaseIoBinding, void, OrtIoBinding*)                                                                        \
  X(136, BindInput, OrtStatus*, OrtIoBinding*, const char*, const OrtValue*)                                           \
  X(137, BindOutput, OrtStatus*, OrtIoBinding*, const char*, const OrtValue*)                                          \
  X(163, KernelInfoGetAttributeArray_int64, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*, size_t*)          \
  X(165, AddRunConfigEntry, OrtStatus*, OrtRunOptions*, const char*, const char*)                                      \
  X(193, KernelContext_GetGPUComputeStream, OrtStatus*, const OrtKernelContext*, void**)                               \
  X(204, SessionOptionsAppendExecutionProvider_CUDA_V2, OrtStatus*, OrtSessionOptions*,                                \
    const OrtCUDAProviderOptionsV2*)                                                                                   \
  X(205, CreateCUDAProviderOptions, OrtStatus*, OrtCUDAProviderOptionsV2**)                                            \
  X(206, UpdateCUDAProviderOptions, OrtStatus*, OrtCUDAProviderOptionsV2*, const char* const*, const char* const*,     \
    size_t)                                                                                                            \
  X(208, ReleaseCUDAProviderOptions, void, OrtCUDAProviderOptionsV2*)                                                  \
  X(216, SessionOptionsAppendExecutionProvider, OrtStatus*, OrtSessionOptions*, const char*, const char* const*,       \
    const char* const*, size_t)                                                                                        \
  X(274, KernelContext_ParallelFor, OrtStatus*, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t,      \
    void*)                                                                                                             \
  X(414, GetTensorElementTypeAndShapeDataReference, OrtStatus*, const OrtValue*, int*, const int64_t**, size_t*)

namespace reprise::ort {

constexpr uint32_t API_VERSION = 24;

// The leading members of OrtCustomOp, as of this API version.
struct CustomOp {
  static constexpr uint32_t VERSION = 16;

  uint32_t version = VERSION;
  void* createKernelWithoutStatus = nullptr;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  int (*inputType)(const CustomOp*, size_t);
  size_t (*inputCount)(const CustomOp*);
  int (*outputType)(const CustomOp*, size_t);
  size_t (*outputCount)(const CustomOp*);
  void* computeWithoutStatus = nullptr;
  void (*destroyKernel)(void*);
  int (*isInputOptional)(const CustomOp*, size_t);
  int (*isOutputOptional)(const CustomOp*, size_t);
  int (*inputMemoryType)(const CustomOp*, size_t);
  void* variadicQueries[4] = {};
  OrtStatus* (*createKernel)(const CustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*compute)(void*, OrtKernelContext*);
  void* laterVersions[7] = {};
};

}  // namespace reprise::ort

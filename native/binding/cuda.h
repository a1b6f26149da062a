// The CUDA calls that ONNX Runtime does not make itself.
#pragma once

#include <napi.h>

namespace reprise {

// The properties of device 0.
Napi::Value getCudaDeviceProperties(const Napi::CallbackInfo& info);

// (nvrtcLibrary, source, architecture). Returns a cubin.
Napi::Value compileCuda(const Napi::CallbackInfo& info);

// (cubin). Returns a CUlibrary, which is never unloaded.
Napi::Value loadCubin(const Napi::CallbackInfo& info);

// (library, name, dynamicSharedMemoryBytes). Returns a CUkernel.
Napi::Value getCudaKernel(const Napi::CallbackInfo& info);

// The JavaScript class that wraps a CUDA stream and owns its events and its device and pinned memory.
Napi::Function defineCudaStreamClass(Napi::Env env);

}  // namespace reprise

#pragma once

#include <napi.h>

namespace reprise {

// (cuptiLibrary, action). Returns the kernels, copies and fills that completed on the GPU during `action`.
Napi::Value traceCuda(const Napi::CallbackInfo& info);

}  // namespace reprise

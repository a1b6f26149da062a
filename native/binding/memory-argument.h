// A memory argument from JavaScript: a typed array on the host, or { address, byteLength } on a device.
#pragma once

#include <napi.h>

namespace reprise {

struct MemorySpan {
  char* data;
  size_t bytes;
};

inline size_t toSize(Napi::Value value) { return value.As<Napi::Number>().Int64Value(); }
inline size_t getSizeArgument(const Napi::CallbackInfo& info, size_t index) { return toSize(info[index]); }

inline MemorySpan getMemoryArgument(const Napi::CallbackInfo& info, size_t index) {
  if (info[index].IsTypedArray()) {
    // Queries the typed array, because Node-API cannot return the data of a SharedArrayBuffer.
    void* data = nullptr;
    napi_get_typedarray_info(info.Env(), info[index], nullptr, nullptr, &data, nullptr, nullptr);
    return {static_cast<char*>(data), info[index].As<Napi::TypedArray>().ByteLength()};
  }
  const auto buffer = info[index].As<Napi::Object>();
  return {reinterpret_cast<char*>(toSize(buffer.Get("address"))), toSize(buffer.Get("byteLength"))};
}

// Addresses have at most 48 bits, which a JavaScript number holds exactly.
inline Napi::Object createDeviceBufferObject(Napi::Env env, void* data, size_t bytes) {
  auto buffer = Napi::Object::New(env);
  buffer["address"] = double(uintptr_t(data));
  buffer["byteLength"] = double(bytes);
  return buffer;
}

}  // namespace reprise

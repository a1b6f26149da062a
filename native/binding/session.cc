#include "session.h"

#include <unordered_map>
#include <vector>

#include "memory-argument.h"
#include "operators.h"
#include "require.h"
#include "runtime.h"

namespace reprise {
namespace {

// Appends the execution provider { name, options }.
void appendProvider(OrtSessionOptions* session, Napi::Object provider) {
  std::vector<std::string> keysAndValues;
  for (const auto& [key, value] : provider.Get("options").As<Napi::Object>()) {
    keysAndValues.insert(keysAndValues.end(), {key.ToString(), Napi::Value(value).ToString()});
  }
  std::vector<const char*> keys, values;
  for (size_t i = 0; i < keysAndValues.size(); i++) (i % 2 ? values : keys).push_back(keysAndValues[i].c_str());
  const std::string name = provider.Get("name").ToString();
  if (name == "CUDA") {
    const auto options = ort::createOwned(ort::ReleaseCUDAProviderOptions, ort::CreateCUDAProviderOptions);
    ort::check(ort::UpdateCUDAProviderOptions(options.get(), keys.data(), values.data(), keys.size()));
    ort::check(ort::SessionOptionsAppendExecutionProvider_CUDA_V2(session, options.get()));
  } else {
    ort::check(
        ort::SessionOptionsAppendExecutionProvider(session, name.c_str(), keys.data(), values.data(), keys.size()));
  }
  // The graph builder has already selected and fused the operators.
  constexpr int DISABLE_ALL_OPTIMIZATIONS = 0;
  ort::check(ort::SetSessionGraphOptimizationLevel(session, DISABLE_ALL_OPTIMIZATIONS));
}

class Session : public Napi::ObjectWrap<Session> {
 public:
  // (model, { threads, config, provider })
  explicit Session(const Napi::CallbackInfo& info) : ObjectWrap(info) {
    require(ort::environment, "Session: openRuntime must be called first");
    const auto model = info[0].As<Napi::Uint8Array>();
    const auto settings = info[1].As<Napi::Object>();
    const auto options = ort::createOwned(ort::ReleaseSessionOptions, ort::CreateSessionOptions);
    ort::check(ort::SetIntraOpNumThreads(options.get(), settings.Get("threads").As<Napi::Number>()));
    // Memory patterns are kept per input shape, without bound, and nearly every step has a new shape.
    ort::check(ort::DisableMemPattern(options.get()));
    ort::check(ort::AddCustomOpDomain(options.get(), getOperatorDomain()));
    for (const auto& [key, value] : settings.Get("config").As<Napi::Object>()) {
      const std::string name = key.ToString(), configValue = Napi::Value(value).ToString();
      ort::check(ort::AddSessionConfigEntry(options.get(), name.c_str(), configValue.c_str()));
    }
    if (const auto provider = settings.Get("provider").As<Napi::Object>(); provider.IsObject()) {
      appendProvider(options.get(), provider);
      const std::string memoryName = provider.Get("memoryName").ToString();
      constexpr int DEVICE_ALLOCATOR = 0, DEVICE_INDEX = 0, MEM_TYPE_DEFAULT = 0;
      deviceMemoryInfo = ort::createOwned(ort::ReleaseMemoryInfo, ort::CreateMemoryInfo, memoryName.c_str(),
                                          DEVICE_ALLOCATOR, DEVICE_INDEX, MEM_TYPE_DEFAULT);
    }
    session = ort::createOwned(ort::ReleaseSession, ort::CreateSessionFromArray, ort::environment, model.Data(),
                               model.ByteLength(), options.get());
    binding = ort::createOwned(ort::ReleaseIoBinding, ort::CreateIoBinding, session.get());
    runOptions = ort::createOwned(ort::ReleaseRunOptions, ort::CreateRunOptions);
  }

  void bindInput(const Napi::CallbackInfo& info) { bind(info, ort::BindInput); }
  void bindOutput(const Napi::CallbackInfo& info) { bind(info, ort::BindOutput); }

  void run(const Napi::CallbackInfo&) {
    require(bool(session), "Session.run: the session is closed");
    ort::check(ort::RunWithBinding(session.get(), runOptions.get(), binding.get()));
  }

  void setRunConfigEntry(const Napi::CallbackInfo& info) {
    const std::string key = info[0].ToString(), value = info[1].ToString();
    ort::check(ort::AddRunConfigEntry(runOptions.get(), key.c_str(), value.c_str()));
  }

  Napi::Value allocate(const Napi::CallbackInfo& info) {
    const size_t bytes = getSizeArgument(info, 0);
    require(bool(session), "Session.allocate: the session is closed");
    require(bool(deviceMemoryInfo), "Session.allocate: the session has no device provider");
    if (!allocator)
      allocator = ort::createOwned(ort::ReleaseAllocator, ort::CreateAllocator, session.get(), deviceMemoryInfo.get());
    void* data = nullptr;
    ort::check(ort::AllocatorAlloc(allocator.get(), bytes, &data));
    require(data, "out of memory: cannot allocate ", bytes, " bytes on the device");
    allocations.emplace_back(
        data, [this](void* allocation) { ort::ReleaseStatus(ort::AllocatorFree(allocator.get(), allocation)); });
    return createDeviceBufferObject(info.Env(), data, bytes);
  }

  void close(const Napi::CallbackInfo&) {
    binding.reset();
    allocations.clear();
    allocator.reset();
    session.reset();
    boundMemory.clear();
  }

 private:
  // ONNX Runtime does not own bound memory, so these references keep it from being garbage collected.
  std::unordered_map<std::string, Napi::ObjectReference> boundMemory;
  ort::Owned<OrtSession> session{nullptr, nullptr};
  ort::Owned<OrtMemoryInfo> deviceMemoryInfo{nullptr, nullptr};
  ort::Owned<OrtAllocator> allocator{nullptr, nullptr};
  std::vector<std::shared_ptr<void>> allocations;
  ort::Owned<OrtIoBinding> binding{nullptr, nullptr};
  ort::Owned<OrtRunOptions> runOptions{nullptr, nullptr};

  // (name, data, elementType, shape). The tensor may be smaller than `data`.
  void bind(const Napi::CallbackInfo& info, decltype(ort::BindInput) bindValue) {
    const std::string name = info[0].As<Napi::String>();
    require(bool(session), "cannot bind tensor ", name.c_str(), ": the session is closed");
    const MemorySpan memory = getMemoryArgument(info, 1);
    const OrtMemoryInfo* memoryInfo = info[1].IsTypedArray() ? ort::hostMemoryInfo : deviceMemoryInfo.get();
    require(memoryInfo, "cannot bind tensor ", name.c_str(), " to device memory: the session has no device provider");
    const auto dimensions = info[3].As<Napi::Array>();
    std::vector<int64_t> shape(dimensions.Length());
    for (uint32_t i = 0; i < shape.size(); i++) shape[i] = dimensions.Get(i).As<Napi::Number>();
    const auto tensor =
        ort::createOwned(ort::ReleaseValue, ort::CreateTensorWithDataAsOrtValue, memoryInfo, memory.data, memory.bytes,
                         shape.data(), shape.size(), info[2].As<Napi::Number>().Int32Value());
    ort::check(bindValue(binding.get(), name.c_str(), tensor.get()));
    boundMemory[name] = Napi::Persistent(info[1].As<Napi::Object>());
  }
};

}  // namespace

Napi::Function defineSessionClass(Napi::Env env) {
  return Session::DefineClass(
      env, "Session",
      {Session::InstanceMethod<&Session::bindInput>("bindInput"),
       Session::InstanceMethod<&Session::bindOutput>("bindOutput"),
       Session::InstanceMethod<&Session::setRunConfigEntry>("setRunConfigEntry"),
       Session::InstanceMethod<&Session::allocate>("allocate"), Session::InstanceMethod<&Session::run>("run"),
       Session::InstanceMethod<&Session::close>("close")});
}

}  // namespace reprise

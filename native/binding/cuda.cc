#include "cuda.h"

#include <set>

#include "cuda-launch.h"
#include "memory-argument.h"
#include "require.h"

namespace reprise {
namespace {

class CudaStream : public Napi::ObjectWrap<CudaStream> {
 public:
  // (cudaRuntimeLibrary)
  explicit CudaStream(const Napi::CallbackInfo& info)
      : ObjectWrap(info), runtime(ort::openLibrary(info[0].As<Napi::String>())) {
    constexpr unsigned NON_BLOCKING = 1;
    callRuntime("cudaStreamCreateWithFlags", &stream, NON_BLOCKING);
    info.This().As<Napi::Object>()["address"] = double(uintptr_t(stream));
  }

  Napi::Value getMemoryInfo(const Napi::CallbackInfo& info) {
    size_t freeBytes = 0, totalBytes = 0;
    callRuntime("cudaMemGetInfo", &freeBytes, &totalBytes);
    auto result = Napi::Object::New(info.Env());
    result["freeBytes"] = double(freeBytes);
    result["totalBytes"] = double(totalBytes);
    return result;
  }

  Napi::Value allocate(const Napi::CallbackInfo& info) {
    const size_t bytes = getSizeArgument(info, 0);
    void* data = nullptr;
    callRuntime("cudaMalloc", &data, bytes);
    allocations.insert(data);
    callRuntime("cudaMemsetAsync", data, 0, bytes, stream);
    return createDeviceBufferObject(info.Env(), data, bytes);
  }

  // (typedArray). Copies to and from pinned memory do not block the calling thread.
  void pinHostMemory(const Napi::CallbackInfo& info) {
    const MemorySpan memory = getMemoryArgument(info, 0);
    callRuntime("cudaHostRegister", memory.data, memory.bytes, 0u);
    pinnedBuffers.emplace_back(memory.data, Napi::Persistent(info[0].As<Napi::Object>()));
  }

  // (typedArray). Pins the array, and returns it as a device buffer that kernels access over the bus.
  Napi::Value mapHostMemory(const Napi::CallbackInfo& info) {
    pinHostMemory(info);
    const MemorySpan memory = getMemoryArgument(info, 0);
    void* data = nullptr;
    callRuntime("cudaHostGetDevicePointer", &data, memory.data, 0u);
    return createDeviceBufferObject(info.Env(), data, memory.bytes);
  }

  // (destination, source)
  void copy(const Napi::CallbackInfo& info) {
    const MemorySpan destination = getMemoryArgument(info, 0), source = getMemoryArgument(info, 1);
    require(source.bytes <= destination.bytes, "copy: the source's ", source.bytes, " bytes exceed the destination's ",
            destination.bytes);
    callRuntime("cudaMemcpyAsync", destination.data, source.data, source.bytes, getMemcpyKind(info), stream);
  }

  // (destination, source, rowBytes, rowCount, destinationPitch, sourcePitch)
  void copyRows(const Napi::CallbackInfo& info) {
    const MemorySpan destination = getMemoryArgument(info, 0), source = getMemoryArgument(info, 1);
    const size_t rowBytes = getSizeArgument(info, 2), rowCount = getSizeArgument(info, 3),
                 destinationPitch = getSizeArgument(info, 4), sourcePitch = getSizeArgument(info, 5);
    require(rowCount > 0, "copyRows: rowCount must be greater than 0, got ", rowCount);
    const auto checkExtent = [&](const char* name, size_t pitch, size_t availableBytes) {
      require((rowCount - 1) * pitch + rowBytes <= availableBytes, "copyRows: ", rowCount, " rows of ", rowBytes,
              " bytes with pitch ", pitch, " exceed the ", name, "'s ", availableBytes, " bytes");
    };
    checkExtent("destination", destinationPitch, destination.bytes);
    checkExtent("source", sourcePitch, source.bytes);
    callRuntime("cudaMemcpy2DAsync", destination.data, destinationPitch, source.data, sourcePitch, rowBytes, rowCount,
                getMemcpyKind(info), stream);
  }

  // (encodedLaunchConfigs, rowCount, kernelParams)
  void launch(const Napi::CallbackInfo& info) {
    const auto encoded = info[0].As<Napi::Array>();
    std::vector<int64_t> fields(encoded.Length());
    for (uint32_t i = 0; i < fields.size(); i++) fields[i] = toSize(encoded.Get(i));
    KernelLauncher(fields).launch(getSizeArgument(info, 1), getMemoryArgument(info, 2).data, stream);
  }

  void synchronize(const Napi::CallbackInfo&) { callRuntime("cudaStreamSynchronize", stream); }

  // (isTimed). An event without timing is cheaper to record and to wait for.
  Napi::Value createEvent(const Napi::CallbackInfo& info) {
    constexpr unsigned DEFAULT = 0, DISABLE_TIMING = 2;
    void* event = nullptr;
    callRuntime("cudaEventCreateWithFlags", &event, info[0].ToBoolean() ? DEFAULT : DISABLE_TIMING);
    events.push_back(event);
    return Napi::Number::New(info.Env(), uintptr_t(event));
  }

  void recordEvent(const Napi::CallbackInfo& info) { callRuntime("cudaEventRecord", getEvent(info, 0), stream); }

  void waitForEvent(const Napi::CallbackInfo& info) {
    callRuntime("cudaStreamWaitEvent", stream, getEvent(info, 0), 0u);
  }

  Napi::Value isEventComplete(const Napi::CallbackInfo& info) {
    constexpr int NOT_READY = 600;
    const int status = callSymbol(runtime, "cudaEventQuery", getEvent(info, 0));
    if (status == NOT_READY) clearLastError();
    else checkStatus("cudaEventQuery", status);
    return Napi::Boolean::New(info.Env(), status == 0);
  }

  void synchronizeEvent(const Napi::CallbackInfo& info) { callRuntime("cudaEventSynchronize", getEvent(info, 0)); }

  // (startEvent, endEvent)
  Napi::Value getElapsedMs(const Napi::CallbackInfo& info) {
    float elapsedMs = 0;
    callRuntime("cudaEventElapsedTime", &elapsedMs, getEvent(info, 0), getEvent(info, 1));
    return Napi::Number::New(info.Env(), elapsedMs);
  }

  void free(const Napi::CallbackInfo& info) {
    void* data = getMemoryArgument(info, 0).data;
    if (allocations.erase(data)) callRuntime("cudaFree", data);
  }

  // Errors are ignored: after a sticky error, every call returns it.
  void close(const Napi::CallbackInfo&) {
    // A queued copy may still access pinned memory.
    if (stream) callSymbol(runtime, "cudaStreamSynchronize", stream);
    for (void* data : allocations) callSymbol(runtime, "cudaFree", data);
    for (const auto& entry : pinnedBuffers) callSymbol(runtime, "cudaHostUnregister", entry.first);
    for (void* event : events) callSymbol(runtime, "cudaEventDestroy", event);
    if (stream) callSymbol(runtime, "cudaStreamDestroy", stream);
    events.clear();
    allocations.clear();
    pinnedBuffers.clear();
    stream = nullptr;
  }

 private:
  void* runtime;
  void* stream = nullptr;
  std::set<void*> allocations;
  std::vector<void*> events;
  std::vector<std::pair<void*, Napi::ObjectReference>> pinnedBuffers;

  static int getMemcpyKind(const Napi::CallbackInfo& info) {
    constexpr int HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3;
    return info[0].IsTypedArray() ? DEVICE_TO_HOST : info[1].IsTypedArray() ? HOST_TO_DEVICE : DEVICE_TO_DEVICE;
  }

  static void* getEvent(const Napi::CallbackInfo& info, size_t index) {
    return reinterpret_cast<void*>(getSizeArgument(info, index));
  }

  // The next kernel launch would otherwise report the last error as its own.
  void clearLastError() { callSymbol(runtime, "cudaGetLastError"); }

  template <class... Arguments>
  void callRuntime(const char* name, Arguments... arguments) {
    checkStatus(name, callSymbol(runtime, name, arguments...));
  }

  void checkStatus(const char* name, int status) {
    if (status == 0) return;
    clearLastError();
    throwError(name, ": ", callSymbol<const char*>(runtime, "cudaGetErrorString", status));
  }
};

}  // namespace

Napi::Value getCudaDeviceProperties(const Napi::CallbackInfo& info) {
  constexpr int MULTIPROCESSOR_COUNT = 16, INTEGRATED = 18, COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76,
                MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81;
  int device = 0, version = 0;
  char name[256] = {};
  size_t totalBytes = 0;
  callDriver("cuInit", 0u);
  callDriver("cuDriverGetVersion", &version);
  callDriver("cuDeviceGet", &device, 0);
  callDriver("cuDeviceGetName", name, int(sizeof name) - 1, device);
  callDriver("cuDeviceTotalMem_v2", &totalBytes, device);
  const auto getAttribute = [device](int attribute) {
    int value = 0;
    callDriver("cuDeviceGetAttribute", &value, attribute, device);
    return value;
  };
  auto result = Napi::Object::New(info.Env());
  result["name"] = std::string(name);
  result["capability"] = 10 * getAttribute(COMPUTE_CAPABILITY_MAJOR) + getAttribute(COMPUTE_CAPABILITY_MINOR);
  result["multiprocessors"] = getAttribute(MULTIPROCESSOR_COUNT);
  result["multiprocessorSharedBytes"] = getAttribute(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  result["totalBytes"] = double(totalBytes);
  result["isIntegrated"] = getAttribute(INTEGRATED) != 0;
  result["driverCudaVersion"] = version;
  return result;
}

Napi::Value compileCuda(const Napi::CallbackInfo& info) {
  void* nvrtc = ort::openLibrary(info[0].As<Napi::String>());
  const std::string cudaSource = info[1].ToString(), architectureFlag = "-arch=" + std::string(info[2].ToString());
  // Without --no-cache, NVRTC would initialize the driver and store a second copy of the cubin.
  const char* options[] = {"-std=c++17", "--no-cache", architectureFlag.c_str()};
  void* program = nullptr;
  const int status =
      callSymbol(nvrtc, "nvrtcCreateProgram", &program, cudaSource.c_str(), "kernels.cu", 0, nullptr, nullptr);
  require(status == 0, "nvrtcCreateProgram failed with nvrtcResult ", status);
  const bool isCompiled = callSymbol(nvrtc, "nvrtcCompileProgram", program, int(std::size(options)), options) == 0;
  size_t bytes = 0;
  callSymbol(nvrtc, isCompiled ? "nvrtcGetCUBINSize" : "nvrtcGetProgramLogSize", program, &bytes);
  std::string result(bytes, 0);
  callSymbol(nvrtc, isCompiled ? "nvrtcGetCUBIN" : "nvrtcGetProgramLog", program, result.data());
  callSymbol(nvrtc, "nvrtcDestroyProgram", &program);
  require(isCompiled, result.c_str());
  return Napi::Buffer<char>::Copy(info.Env(), result.data(), result.size());
}

Napi::Value loadCubin(const Napi::CallbackInfo& info) {
  void* library = nullptr;
  callDriver("cuLibraryLoadData", &library, getMemoryArgument(info, 0).data, nullptr, nullptr, 0u, nullptr, nullptr,
             0u);
  return Napi::Number::New(info.Env(), uintptr_t(library));
}

Napi::Value getCudaKernel(const Napi::CallbackInfo& info) {
  constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, DEVICE_INDEX = 0;
  const std::string name = info[1].ToString();
  void* kernel = nullptr;
  callDriver("cuLibraryGetKernel", &kernel, reinterpret_cast<void*>(getSizeArgument(info, 0)), name.c_str());
  callDriver("cuKernelSetAttribute", MAX_DYNAMIC_SHARED_SIZE_BYTES, int(getSizeArgument(info, 2)), kernel,
             DEVICE_INDEX);
  return Napi::Number::New(info.Env(), uintptr_t(kernel));
}

Napi::Function defineCudaStreamClass(Napi::Env env) {
  return CudaStream::DefineClass(
      env, "CudaStream",
      {CudaStream::InstanceMethod<&CudaStream::getMemoryInfo>("getMemoryInfo"),
       CudaStream::InstanceMethod<&CudaStream::allocate>("allocate"),
       CudaStream::InstanceMethod<&CudaStream::pinHostMemory>("pinHostMemory"),
       CudaStream::InstanceMethod<&CudaStream::mapHostMemory>("mapHostMemory"),
       CudaStream::InstanceMethod<&CudaStream::copy>("copy"),
       CudaStream::InstanceMethod<&CudaStream::copyRows>("copyRows"),
       CudaStream::InstanceMethod<&CudaStream::launch>("launch"),
       CudaStream::InstanceMethod<&CudaStream::synchronize>("synchronize"),
       CudaStream::InstanceMethod<&CudaStream::createEvent>("createEvent"),
       CudaStream::InstanceMethod<&CudaStream::recordEvent>("recordEvent"),
       CudaStream::InstanceMethod<&CudaStream::waitForEvent>("waitForEvent"),
       CudaStream::InstanceMethod<&CudaStream::isEventComplete>("isEventComplete"),
       CudaStream::InstanceMethod<&CudaStream::synchronizeEvent>("synchronizeEvent"),
       CudaStream::InstanceMethod<&CudaStream::getElapsedMs>("getElapsedMs"),
       CudaStream::InstanceMethod<&CudaStream::free>("free"), CudaStream::InstanceMethod<&CudaStream::close>("close")});
}

}  // namespace reprise

#include "runtime.h"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>
#include <stdexcept>

#include "require.h"

namespace reprise::ort {

#define DEFINE(slot, name, Result, ...) Result (*name)(__VA_ARGS__);
ORT_FUNCTIONS(DEFINE)

OrtEnv* environment;
OrtMemoryInfo* hostMemoryInfo;

void check(OrtStatus* status) {
  if (!status) return;
  const Owned<OrtStatus> owned{status, ReleaseStatus};
  throw std::runtime_error(GetErrorMessage(status));
}

void* openLibrary(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(dlerror());
  return library;
}

std::string openRuntime(const std::string& libraryPath) {
  static std::mutex mutex;
  static std::string openPath;
  const std::lock_guard lock(mutex);
  if (hostMemoryInfo) return openPath;
  // The library reads this as it loads, and a worker thread's process.env is only a copy.
  setenv("ORT_DISABLE_TELEMETRY", "1", true);
  void* library = openLibrary(libraryPath);

  struct ApiBase {
    void* const* (*getApi)(uint32_t version);
    const char* (*getVersionString)();
  };
  const auto getApiBase = reinterpret_cast<const ApiBase* (*)()>(dlsym(library, "OrtGetApiBase"));
  require(getApiBase, libraryPath, " is not ONNX Runtime: it does not export OrtGetApiBase");
  void* const* apiTable = getApiBase()->getApi(API_VERSION);
  require(apiTable, "ONNX Runtime ", getApiBase()->getVersionString(), " is too old: it lacks API version ",
          API_VERSION);
#define RESOLVE(slot, name, ...) name = reinterpret_cast<decltype(name)>(apiTable[slot]);
  ORT_FUNCTIONS(RESOLVE)

  // Errors are returned as statuses, so logging them would report each one twice.
  constexpr int LOGGING_LEVEL_FATAL = 4, DEVICE_ALLOCATOR = 0, MEM_TYPE_DEFAULT = 0;
  check(CreateEnv(LOGGING_LEVEL_FATAL, "reprise", &environment));
  check(DisableTelemetryEvents(environment));
  check(CreateCpuMemoryInfo(DEVICE_ALLOCATOR, MEM_TYPE_DEFAULT, &hostMemoryInfo));
  return openPath = libraryPath;
}

}  // namespace reprise::ort

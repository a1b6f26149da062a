// Records the GPU's activity with CUPTI, for benchmarks. CUPTI calls back on its own thread, so this cannot be JavaScript.
#include <cxxabi.h>

#include <cstdlib>
#include <mutex>
#include <utility>

#include "cuda-calls.h"
#include "cuda-trace.h"

namespace reprise {
namespace {

constexpr int MEMCPY = 1, MEMSET = 2, CONCURRENT_KERNEL = 10, ACTIVITY_KINDS[] = {MEMCPY, MEMSET, CONCURRENT_KERNEL};

// The start of CUpti_ActivityKernel10. The records of copies and fills have the same `kind`, `start` and `end`.
struct ActivityRecord {
  int32_t kind;
  uint8_t unusedAfterKind[12];
  uint64_t start, end;
  uint8_t unusedAfterEnd[20];
  int32_t grid[3];
  uint8_t unusedAfterGrid[40];
  const char* name;
};
static_assert(offsetof(ActivityRecord, grid) == 52 && offsetof(ActivityRecord, name) == 104);

struct Activity {
  std::string name, grid;
  uint64_t nanoseconds;
};

void* cupti = nullptr;
std::mutex activitiesMutex;
std::vector<Activity> activities;

std::string demangleName(const char* name) {
  char* demangled = name[0] == '_' ? abi::__cxa_demangle(name, nullptr, nullptr, nullptr) : nullptr;
  const std::string result = demangled ? demangled : name;
  std::free(demangled);
  return result;
}

void allocateBuffer(uint8_t** buffer, size_t* bytes, size_t* maxRecordCount) {
  *bytes = 8 << 20;
  *buffer = static_cast<uint8_t*>(std::calloc(*bytes, 1));
  *maxRecordCount = 0;
}

void consumeBuffer(void*, uint32_t, uint8_t* buffer, size_t, size_t validBytes) {
  const std::lock_guard lock(activitiesMutex);
  const ActivityRecord* record = nullptr;
  while (callSymbol(cupti, "cuptiActivityGetNextRecord", buffer, validBytes, &record) == 0) {
    if (record->kind == MEMCPY || record->kind == MEMSET) {
      activities.push_back({record->kind == MEMCPY ? "memcpy" : "memset", "", record->end - record->start});
    } else if (record->kind == CONCURRENT_KERNEL && record->name) {
      std::string grid;
      for (const int size : record->grid) grid += (grid.empty() ? "" : ", ") + std::to_string(size);
      activities.push_back({demangleName(record->name), grid, record->end - record->start});
    }
  }
  std::free(buffer);
}

template <class... Arguments>
void callCupti(const char* name, Arguments... arguments) {
  const int status = callSymbol(cupti, name, arguments...);
  require(status == 0, name, " failed with CUptiResult ", status);
}

std::vector<Activity> stopTracing() {
  constexpr uint32_t FLUSH_FORCED = 1;
  for (const int kind : ACTIVITY_KINDS) callCupti("cuptiActivityDisable", kind);
  callCupti("cuptiActivityFlushAll", FLUSH_FORCED);
  const std::lock_guard lock(activitiesMutex);
  return std::exchange(activities, {});
}

}  // namespace

Napi::Value traceCuda(const Napi::CallbackInfo& info) {
  if (!cupti) cupti = ort::openLibrary(info[0].As<Napi::String>());
  callCupti("cuptiActivityRegisterCallbacks", allocateBuffer, consumeBuffer);
  for (const int kind : ACTIVITY_KINDS) callCupti("cuptiActivityEnable", kind);
  try {
    info[1].As<Napi::Function>().Call({});
  } catch (...) {
    stopTracing();
    throw;
  }
  auto result = Napi::Array::New(info.Env());
  for (const Activity& activity : stopTracing()) {
    auto entry = Napi::Object::New(info.Env());
    entry["name"] = activity.name;
    entry["grid"] = activity.grid;
    entry["nanoseconds"] = double(activity.nanoseconds);
    result[result.Length()] = entry;
  }
  return result;
}

}  // namespace reprise

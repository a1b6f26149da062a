// The addon's exports. src/native/addon.ts declares their types.
#include <napi.h>
#include <sys/file.h>
#include <sys/mman.h>

#include <cerrno>

#include "affinity.h"
#include "copy-slots.h"
#include "cuda-trace.h"
#include "cublas-exports.h"
#include "cuda.h"
#include "host-arena.h"
#include "operator-context.h"
#include "require.h"
#include "session.h"
#include "weight-packing.h"

namespace reprise {
namespace {

int getIntArgument(const Napi::CallbackInfo& info, size_t index) { return info[index].As<Napi::Number>(); }

// (byteCount). Returns zeroed memory that is committed on first write, in transparent huge pages where available.
Napi::Value allocate(const Napi::CallbackInfo& info) {
  constexpr size_t HUGE_PAGE_BYTES = 2 << 20;
  const size_t bytes = info[0].As<Napi::Number>().Int64Value();
  const size_t alignment = bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : 1, mappedBytes = bytes + alignment;
  void* mapped = mmap(nullptr, mappedBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED, "out of memory: cannot map ", bytes, " bytes");
#ifdef MADV_HUGEPAGE
  madvise(mapped, mappedBytes, MADV_HUGEPAGE);
#endif
  void* aligned = static_cast<char*>(mapped) + (-uintptr_t(mapped) & (alignment - 1));
  return Napi::ArrayBuffer::New(info.Env(), aligned, bytes, [=](Napi::Env, void*) { munmap(mapped, mappedBytes); });
}

Napi::Array listKernelSets(Napi::Env env) {
  auto sets = Napi::Array::New(env);
  for (const KernelSet* const* set = getSupportedKernelSets(); *set; set++) {
    auto entry = Napi::Object::New(env);
    entry["name"] = (*set)->name;
    entry["index"] = sets.Length();
    entry["panelColumns"] = (*set)->panelColumns;
    sets[sets.Length()] = entry;
  }
  return sets;
}

Napi::Object initializeModule(Napi::Env env, Napi::Object exports) {
  using CallInfo = const Napi::CallbackInfo&;
  exports["pageSize"] = KV_PAGE_SIZE;
  exports["candidateCount"] = TOP_K;
  exports["headSizeAlignment"] = HEAD_SIZE_ALIGNMENT;
  exports["maxHeadSize"] = MAX_HEAD_SIZE;
  exports["kernelSets"] = listKernelSets(env);
  exports["allocate"] = Napi::Function::New(env, allocate);
  exports["copySlots"] = Napi::Function::New(env, copySlots);
  exportWeightPacking(env, exports);
  exports["getPageBytesPerHead"] = Napi::Function::New(env, [](CallInfo info) {
    return Napi::Number::New(info.Env(), getPageBytesPerHead(KvDtype(getIntArgument(info, 0)), getIntArgument(info, 1)));
  });
  exports["getDeltaNetUnitBytes"] = Napi::Function::New(env, [](CallInfo info) {
    const DeltaNetHeadShape shape{getIntArgument(info, 0), getIntArgument(info, 1), getIntArgument(info, 2)};
    return Napi::Number::New(info.Env(), shape.getUnitBytes());
  });
  exports["getThreadAffinity"] = Napi::Function::New(env, [](CallInfo info) {
    auto list = Napi::Array::New(info.Env());
    for (const int cpuId : getThreadAffinity()) list[list.Length()] = cpuId;
    return list;
  });
  exports["setThreadAffinity"] = Napi::Function::New(env, [](CallInfo info) {
    const auto cpuIds = info[0].As<Napi::Int32Array>();
    setThreadAffinity(cpuIds.Data(), cpuIds.ElementLength());
  });
  exports["tryLock"] = Napi::Function::New(env, [](CallInfo info) {
    const int descriptor = getIntArgument(info, 0);
    const bool isLocked = flock(descriptor, LOCK_EX | LOCK_NB) == 0;
    require(isLocked || errno == EWOULDBLOCK, "the file system has no locks: flock failed on descriptor ", descriptor,
            " with errno ", errno);
    return Napi::Boolean::New(info.Env(), isLocked);
  });
  exports["openRuntime"] = Napi::Function::New(
      env, [](CallInfo info) { return Napi::String::New(info.Env(), ort::openRuntime(info[0].As<Napi::String>())); });
  exports["openLibrary"] =
      Napi::Function::New(env, [](CallInfo info) { ort::openLibrary(info[0].As<Napi::String>()); });
  exports["getCudaDeviceProperties"] = Napi::Function::New(env, getCudaDeviceProperties);
  exports["compileCuda"] = Napi::Function::New(env, compileCuda);
  exports["loadCubin"] = Napi::Function::New(env, loadCubin);
  exports["getCudaKernel"] = Napi::Function::New(env, getCudaKernel);
  exports["traceCuda"] = Napi::Function::New(env, traceCuda);
  exportCublas(env, exports);
  exports["CudaStream"] = defineCudaStreamClass(env);
  exports["HostArena"] = defineHostArenaClass(env);
  exports["Session"] = defineSessionClass(env);
  return exports;
}

}  // namespace

NODE_API_MODULE(reprise, initializeModule)

}  // namespace reprise

#include "host-arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "affinity.h"
#include "cuda-calls.h"
#include "memory-argument.h"
#include "require.h"

namespace reprise {
namespace {

// Without huge pages, one thread faults in memory more slowly than a GPU's prefill fills it.
constexpr size_t THREAD_COUNT = 4;

class HostArena : public Napi::ObjectWrap<HostArena> {
 public:
  // (slotCount, slotBytes, cudaRuntimeLibrary). With a library, committed slots are pinned.
  explicit HostArena(const Napi::CallbackInfo& info)
      : ObjectWrap(info),
        isCommitted(getSizeArgument(info, 0)),
        systemPageBytes(sysconf(_SC_PAGESIZE)),
        strideBytes((getSizeArgument(info, 1) + systemPageBytes - 1) / systemPageBytes * systemPageBytes),
        runtime(info[2].IsString() ? ort::openLibrary(info[2].As<Napi::String>()) : nullptr) {
    const size_t bytes = isCommitted.size() * strideBytes;
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(mapped != MAP_FAILED, "out of memory: cannot map ", bytes, " bytes");
    memory.reset(static_cast<char*>(mapped), [bytes](char* data) { munmap(data, bytes); });
#ifdef __linux__
    // A child process would otherwise start with a copy of every pinned page.
    for (const int advice : {MADV_HUGEPAGE, MADV_DONTFORK, MADV_DONTDUMP}) madvise(mapped, bytes, advice);
#endif
    auto self = info.This().As<Napi::Object>();
    self["buffer"] = Napi::ArrayBuffer::New(info.Env(), mapped, bytes, [owner = memory](Napi::Env, void*) {});
    self["strideBytes"] = double(strideBytes);
  }

  ~HostArena() { stop(); }

  // (slot, shouldCommit)
  void submit(const Napi::CallbackInfo& info) {
    const size_t slot = getSizeArgument(info, 0);
    require(slot < isCommitted.size(), "HostArena: slot ", slot, " is outside the ", isCommitted.size(), " slots");
    const std::lock_guard lock(mutex);
    jobs.push_back({slot, info[1].ToBoolean()});
    if (threads.size() < THREAD_COUNT) threads.emplace_back([this] { runJobs(); });
    hasJobs.notify_one();
  }

  Napi::Value takeResults(const Napi::CallbackInfo& info) {
    auto list = Napi::Array::New(info.Env());
    const std::lock_guard lock(mutex);
    for (const size_t slot : finishedSlots) {
      auto result = Napi::Object::New(info.Env());
      result["slot"] = double(slot);
      result["isCommitted"] = bool(isCommitted[slot]);
      list[list.Length()] = result;
    }
    finishedSlots.clear();
    return list;
  }

  void close(const Napi::CallbackInfo&) { stop(); }

 private:
  struct Job {
    size_t slot;
    bool shouldCommit;
  };

  std::vector<char> isCommitted;
  const size_t systemPageBytes, strideBytes;
  void* const runtime;
  // The CPU runner narrows the engine thread's affinity during a step, and new threads inherit it.
  const std::vector<int> cpuIds = getThreadAffinity();
  std::shared_ptr<char> memory;
  std::mutex mutex;
  std::condition_variable hasJobs;
  std::deque<Job> jobs;
  std::vector<size_t> finishedSlots;
  std::vector<std::thread> threads;
  bool isStopping = false;

  void runJobs() {
    setThreadAffinity(cpuIds.data(), cpuIds.size());
    // In the default mode, pinning would invalidate a CUDA graph that another thread is capturing.
    int relaxedCaptureMode = 2;
    if (runtime) callSymbol(runtime, "cudaThreadExchangeStreamCaptureMode", &relaxedCaptureMode);
    std::unique_lock lock(mutex);
    for (;;) {
      hasJobs.wait(lock, [this] { return isStopping || !jobs.empty(); });
      if (isStopping) return;
      const Job job = jobs.front();
      jobs.pop_front();
      lock.unlock();
      if (job.shouldCommit) commitSlot(job.slot);
      else releaseSlot(job.slot);
      lock.lock();
      finishedSlots.push_back(job.slot);
    }
  }

  // Faults the slot in before pinning it, so that the driver's lock is held only briefly.
  void commitSlot(size_t slot) {
    char* const data = memory.get() + slot * strideBytes;
    for (size_t offset = 0; offset < strideBytes; offset += systemPageBytes) static_cast<volatile char*>(data)[offset] = 0;
    isCommitted[slot] = !runtime || callSymbol(runtime, "cudaHostRegister", static_cast<void*>(data), strideBytes, 0u) == 0;
    if (!isCommitted[slot]) releaseSlot(slot);
  }

  void releaseSlot(size_t slot) {
    void* const data = memory.get() + slot * strideBytes;
    if (runtime && isCommitted[slot]) callSymbol(runtime, "cudaHostUnregister", data);
    madvise(data, strideBytes, MADV_DONTNEED);
    isCommitted[slot] = false;
  }

  void stop() {
    {
      const std::lock_guard lock(mutex);
      isStopping = true;
    }
    hasJobs.notify_all();
    for (std::thread& thread : threads) thread.join();
    threads.clear();
    for (size_t slot = 0; slot < isCommitted.size(); slot++) {
      if (isCommitted[slot]) releaseSlot(slot);
    }
  }
};

}  // namespace

Napi::Function defineHostArenaClass(Napi::Env env) {
  return HostArena::DefineClass(env, "HostArena",
                                {HostArena::InstanceMethod<&HostArena::submit>("submit"),
                                 HostArena::InstanceMethod<&HostArena::takeResults>("takeResults"),
                                 HostArena::InstanceMethod<&HostArena::close>("close")});
}

}  // namespace reprise

// The CUDA functions that need an implementation for the provider to run: device queries, allocation and call logging.
// With the provider loaded, no kernel runs, so every result on the "device" is zero. A process without the provider, such as
// the self-test's, gets working memory and emulated kernels. build-stubs.ts adds the functions that only succeed.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_READY = 600, FAULT = 700, TO_DEVICE = 1, TO_HOST = 2 };
enum { TABLE_SLOTS = 1 << 17 };
typedef struct { unsigned x, y, z; } Dim3;

static long getSetting(const char* name, long fallback) { return getenv(name) ? atol(getenv(name)) : fallback; }
static int getCapability(void) { return getSetting("CUDA_STUB_CAPABILITY", 90); }
static size_t getTotalBytes(void) { return getSetting("CUDA_STUB_MEMORY_MIB", 80 << 10) << 20; }

// It is cleared when the provider's last cuBLAS handle is destroyed, so that the next load's self-test has memory.
int providerLoaded;

// Appends a line to the file that CUDA_STUB_LOG names.
void stubLog(const char* format, ...) {
  if (!providerLoaded) return;
  static int file = -2;
  if (file == -2) file = getenv("CUDA_STUB_LOG") ? open(getenv("CUDA_STUB_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0600) : -1;
  if (file < 0) return;
  va_list arguments;
  va_start(arguments, format);
  vdprintf(file, format, arguments);
  va_end(arguments);
}

// A kernel's name, or an allocation's size, by address.
static uintptr_t* getEntry(const void* key) {
  static struct { const void* key; uintptr_t value; } table[TABLE_SLOTS];
  size_t slot = (uintptr_t)key * 0x9e3779b97f4a7c15u >> 47;
  while (table[slot].key && table[slot].key != key) slot = (slot + 1) % TABLE_SLOTS;
  table[slot].key = key;
  return &table[slot].value;
}

static int createHandle(void** handle) { return !(*handle = calloc(1, 64)); }
#define DEFINE_CREATE_HANDLE(name) int name(void** handle) { stubLog(#name "\n"); return createHandle(handle); }
DEFINE_CREATE_HANDLE(cudaStreamCreate)
DEFINE_CREATE_HANDLE(cudaStreamCreateWithFlags)
DEFINE_CREATE_HANDLE(cudaEventCreate)
DEFINE_CREATE_HANDLE(cudaEventCreateWithFlags)
DEFINE_CREATE_HANDLE(cudaGraphInstantiate)

static int cublasHandleCount;
int cublasCreate_v2(void** handle) { providerLoaded = 1, cublasHandleCount++; return createHandle(handle); }
int cublasDestroy_v2(void* handle) { providerLoaded = --cublasHandleCount > 0; return 0; }

// The device.

static int getAttribute(int attribute) {
  switch (attribute) {
    case 1: return 1024;                // threads in a block
    case 5: return INT32_MAX;           // blocks in a grid's first dimension
    case 8: return 48 << 10;            // shared memory for a block
    case 10: return 32;                 // threads in a warp
    case 16: return 132;                // multiprocessors
    case 18: return getSetting("CUDA_STUB_INTEGRATED", 0);
    case 39: return 2048;               // threads on a multiprocessor
    case 75: return getCapability() / 10;
    case 76: return getCapability() % 10;
    case 81: return 228 << 10;          // shared memory on a multiprocessor
    case 95: return 1;                  // cooperative launches
    case 97: return 227 << 10;          // shared memory for a block, with opt-in
    default: return 0;
  }
}

int cuInit(unsigned flags) { return getSetting("CUDA_STUB_DEVICES", 1) ? 0 : NO_DEVICE; }
int cuGetErrorString(int status, const char** text) { *text = "no CUDA-capable device is detected"; return 0; }
int cuDriverGetVersion(int* version) { *version = getSetting("CUDA_STUB_DRIVER_VERSION", 13000); return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int length, int device) { snprintf(name, length, "Stub GPU"); return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { *value = getAttribute(attribute); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = getTotalBytes(); return 0; }
int cudaDeviceGetAttribute(int* value, int attribute, int device) { *value = getAttribute(attribute); return 0; }
int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaRuntimeGetVersion(int* version) { *version = 13000; return 0; }
int cudaGetDevice(int* device) { *device = 0; return 0; }
int cudaSetDevice(int device) { return 0; }
int cudaGetDeviceCount(int* count) { *count = 1; return 0; }
int cudaGetLastError(void) { return 0; }
int cudaPeekAtLastError(void) { return 0; }
const char* cudaGetErrorString(int status) { return status == OUT_OF_MEMORY ? "out of memory" : "the call failed"; }
const char* cudaGetErrorName(int status) { return cudaGetErrorString(status); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { *blocks = 2; return 0; }

// By the offsets of CUDA 13's cudaDeviceProp.
int cudaGetDeviceProperties(char* properties, int device) {
  memset(properties, 0, 1008);
  cuDeviceGetName(properties, 256, device);
  const size_t sizes[][2] = {{288, getTotalBytes()}, {296, getAttribute(8)}, {624, getAttribute(81)}, {672, getAttribute(97)}};
  const int integers[][2] = {{304, 65536}, {308, 32}, {320, 1024}, {324, 1024}, {328, 1024}, {332, 64}, {336, INT32_MAX},
                             {340, 65535}, {344, 65535}, {360, getAttribute(75)}, {364, getAttribute(76)},
                             {384, getAttribute(16)}, {596, 50 << 20}, {604, getAttribute(39)}, {668, getAttribute(95)}};
  for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) *(size_t*)(properties + sizes[i][0]) = sizes[i][1];
  for (size_t i = 0; i < sizeof integers / sizeof *integers; i++) *(int*)(properties + integers[i][0]) = integers[i][1];
  return 0;
}

// Memory. The provider's is reserved and never touched, so it uses no RAM, and a host access to it crashes.

static size_t usedBytes;

int cudaHostGetDevicePointer(void** deviceData, void* hostData) {
  stubLog("cudaHostGetDevicePointer\n");
  *deviceData = hostData;
  return 0;
}

int cudaMalloc(void** data, size_t bytes) {
  stubLog("cudaMalloc %zu\n", bytes);
  if (usedBytes + bytes > getTotalBytes()) return OUT_OF_MEMORY;
  *data = mmap(NULL, bytes + 1, providerLoaded ? PROT_NONE : PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*data == MAP_FAILED) return OUT_OF_MEMORY;
  usedBytes += *getEntry(*data) = bytes;
  return 0;
}

int cudaFree(void* data) {
  stubLog("cudaFree\n");
  if (!data) return 0;
  usedBytes -= *getEntry(data);
  return munmap(data, *getEntry(data) + 1);
}

int cudaMallocHost(void** data, size_t bytes) { stubLog("cudaMallocHost %zu\n", bytes); return !(*data = malloc(bytes)); }
int cudaHostAlloc(void** data, size_t bytes) { return cudaMallocHost(data, bytes); }
int cudaFreeHost(void* data) { stubLog("cudaFreeHost\n"); free(data); return 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { *total = getTotalBytes(); *free = *total - usedBytes; return 0; }

enum { MAX_PINNED_RANGES = 1024 };
static struct { char* data; size_t bytes; } pinnedRanges[MAX_PINNED_RANGES];
static size_t pinnedRangeCount;

int cudaHostRegister(void* data, size_t bytes) {
  stubLog("cudaHostRegister %zu\n", bytes);
  // The host tier pins from several threads.
  const size_t index = __atomic_fetch_add(&pinnedRangeCount, 1, __ATOMIC_SEQ_CST);
  if (index >= MAX_PINNED_RANGES) return OUT_OF_MEMORY;
  pinnedRanges[index].data = data, pinnedRanges[index].bytes = bytes;
  return 0;
}

static const char* describeHostMemory(char* data, size_t bytes) {
  for (size_t i = 0; i < pinnedRangeCount && i < MAX_PINNED_RANGES; i++) {
    if (data >= pinnedRanges[i].data && data + bytes <= pinnedRanges[i].data + pinnedRanges[i].bytes) return "pinned ";
  }
  return "pageable ";
}

static int logCopy(const char* name, void* to, void* from, size_t bytes, int direction, void* stream) {
  const char* directionName = direction == TO_DEVICE ? "toDevice" : direction == TO_HOST ? "toHost" : "onDevice";
  void* hostData = direction == TO_DEVICE ? from : direction == TO_HOST ? to : NULL;
  stubLog("%s %s %zu %s%p\n", name, directionName, bytes, hostData ? describeHostMemory(hostData, bytes) : "", stream);
  if (direction == TO_HOST) memset(to, 0, bytes);
  return 0;
}

int cudaMemcpy(void* to, void* from, size_t bytes, int direction) { return logCopy("cudaMemcpy", to, from, bytes, direction, NULL); }

int cudaMemcpyAsync(void* to, void* from, size_t bytes, int direction, void* stream) {
  if (!providerLoaded) return !memcpy(to, from, bytes);
  return logCopy("cudaMemcpyAsync", to, from, bytes, direction, stream);
}

int cudaMemcpy2DAsync(void* to, size_t toPitch, void* from, size_t fromPitch, size_t width, size_t rows, int direction, void* stream) {
  if (toPitch > INT32_MAX || fromPitch > INT32_MAX || width > toPitch || width > fromPitch) return INVALID_VALUE;
  for (size_t row = 0; !providerLoaded && row < rows; row++) memcpy(to + row * toPitch, from + row * fromPitch, width);
  return !providerLoaded ? 0 : logCopy("cudaMemcpy2DAsync", to, from, width * rows, direction, stream);
}

// Kernels and graphs.

static __thread struct { Dim3 grid, block; size_t sharedBytes; void* stream; } pending;
static int capturing;

void** __cudaRegisterFatBinary(void* binary) { providerLoaded = 1; return calloc(1, 64); }
void __cudaRegisterFatBinaryEnd(void) {}
void __cudaUnregisterFatBinary(void) {}
void __cudaRegisterVar(void) {}
void __cudaRegisterFunction(void** binary, const void* function, const char* name) { *getEntry(function) = (uintptr_t)name; }
int __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return 0; }

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t sharedBytes, void* stream) {
  pending.grid = grid, pending.block = block, pending.sharedBytes = sharedBytes, pending.stream = stream;
  return 0;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* sharedBytes, void** stream) {
  *grid = pending.grid, *block = pending.block, *sharedBytes = pending.sharedBytes, *stream = pending.stream;
  return 0;
}

int cudaLaunchKernel(const void* function, Dim3 grid, Dim3 block, void** arguments, size_t sharedBytes, void* stream) {
  const char* name = (const char*)*getEntry(function);
  const int valid = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535 && block.x * block.y * block.z - 1 < 1024;
  stubLog("%s %.90s %u,%u,%u %p\n", valid ? "kernel" : "invalidLaunch", name ? name : "unnamed", grid.x, grid.y, grid.z, stream);
  return 0;
}

int __cudaLaunchKernel(const void*, Dim3, Dim3, void**, size_t, void*) __attribute__((alias("cudaLaunchKernel")));
int cudaLaunchCooperativeKernel(const void*, Dim3, Dim3, void**, size_t, void*) __attribute__((alias("cudaLaunchKernel")));

// The fused kernels go through the driver.

typedef struct { char* spec; void* emulator; } Library;
typedef struct { Library* library; char* entryName; } Kernel;

int cuLibraryLoadData(Library** library, const Elf64_Ehdr* cubin) {
  const char* label = memmem(cubin, cubin->e_shoff, "KernelSpec {", strlen("KernelSpec {"));
  if (!label || memcmp(cubin, ELFMAG, SELFMAG)) return INVALID_VALUE;
  *library = calloc(1, sizeof(Library));
  (*library)->spec = strdup(strchr(label, '{'));
  return 0;
}

// CUDA_STUB_EMULATOR is a command that prints the path of the emulator for a spec.
static int runEmulated(const Kernel* kernel, void* parameter, unsigned blocks, unsigned threads) {
  Library* library = kernel->library;
  if (!library->emulator) {
    char path[4096] = {};
    setenv("CUDA_STUB_KERNEL_SPEC", library->spec, 1);
    FILE* output = popen(getenv("CUDA_STUB_EMULATOR"), "r");
    if (!fgets(path, sizeof path, output) || pclose(output) || !(library->emulator = dlopen(path, RTLD_NOW))) abort();
  }
  ((void (*)(void*, unsigned, unsigned))dlsym(library->emulator, kernel->entryName))(parameter, blocks, threads);
  return 0;
}

// The log names a kernel with its variant, as in pagedAttention@wgmma.
int cuLibraryGetKernel(Kernel** kernel, Library* library, const char* name) {
  *kernel = calloc(1, sizeof(Kernel));
  (*kernel)->library = library;
  if (asprintf(&(*kernel)->entryName, "%sGrid", name) < 0) abort();
  if (asprintf((char**)getEntry(*kernel), "%s@%s", name, strstr(library->spec, "\"wgmma\"") ? "wgmma" : "mma") < 0) abort();
  return 0;
}

int cuLaunchKernelEx(const typeof(pending)* config, const void* kernel, void** arguments) {
  if (!providerLoaded) return runEmulated(kernel, *arguments, config->grid.x, config->block.x);
  return cudaLaunchKernel(kernel, config->grid, config->block, arguments, 0, config->stream);
}

int cudaLaunchHostFunc(void* stream, void (*function)(void*), void* data) { stubLog("cudaLaunchHostFunc\n"); function(data); return 0; }

// Simulates a sticky fault once the file that CUDA_STUB_FAULT names exists.
static int getFault(void) { return getenv("CUDA_STUB_FAULT") && access(getenv("CUDA_STUB_FAULT"), F_OK) == 0 ? FAULT : 0; }

int cudaStreamSynchronize(void* stream) { stubLog("cudaStreamSynchronize\n"); return getFault(); }

// Events. After each recording, the first CUDA_STUB_PENDING_QUERIES queries find the event incomplete.

typedef struct { long pendingQueryCount; } Event;

int cudaEventRecord(Event* event, void* stream) {
  stubLog("cudaEventRecord %p %p\n", event, stream);
  event->pendingQueryCount = getSetting("CUDA_STUB_PENDING_QUERIES", 0);
  return 0;
}

int cudaEventQuery(Event* event) {
  const int isPending = event->pendingQueryCount > 0;
  event->pendingQueryCount -= isPending;
  stubLog("cudaEventQuery %p %s\n", event, isPending ? "pending" : "complete");
  return getFault() ?: isPending ? NOT_READY : 0;
}

int cudaEventSynchronize(Event* event) {
  stubLog("cudaEventSynchronize %p\n", event);
  event->pendingQueryCount = 0;
  // A fixed duration for a step, which the engine's cost model then finds independent of the token count.
  usleep(1000 * getSetting("CUDA_STUB_STEP_MS", 0));
  return getFault();
}

int cudaStreamWaitEvent(void* stream, Event* event) { stubLog("cudaStreamWaitEvent %p %p\n", event, stream); return 0; }
int cudaEventElapsedTime(float* elapsedMs) { *elapsedMs = 1; return 0; }

int cudaStreamBeginCapture(void* stream) { stubLog("cudaStreamBeginCapture\n"); capturing = 1; return 0; }
int cudaStreamEndCapture(void* stream, void** graph) { stubLog("cudaStreamEndCapture\n"); capturing = 0; return createHandle(graph); }
int cudaStreamIsCapturing(void* stream, int* status) { *status = capturing; return 0; }
int cudaGraphLaunch(void* graph, void* stream) { stubLog("cudaGraphLaunch %p %p\n", graph, stream); return 0; }

// The emulator's scheduler and matrix instructions, where it spends most of its time. It follows the emulated-*.h
// headers, and is compiled once for each 16-bit type, so that the kernels can be compiled with little optimization.

constexpr unsigned MAX_THREAD_COUNT = 1024;
Index threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) char dynamicSharedMemory[228 << 10];

// Pushes the callee-saved registers, and continues on the stack in `*next`. swapcontext would make a system call.
extern "C" void switchStack(void** current, void* const* next);
asm(R"(
  .pushsection .text
  .hidden switchStack
  .globl switchStack
switchStack:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

// A fiber is blocked while `*word` equals `value`.
static struct { void* stackPointer; const unsigned* word; unsigned value; } fibers[MAX_THREAD_COUNT];
// The padding spreads the tops of the stacks over the cache's sets.
alignas(16) static void* stacks[MAX_THREAD_COUNT][(1 << 13) + 40];
static const unsigned ZERO = 0;
static struct { void (*body)(const void*); const void* params; void* stackPointer; unsigned runningCount; } block;

// Programmatic dependent launch. See launch-overlap.ts, which has the same layout.
struct Overlap {
  size_t hasWaited, hasTriggeredEarly, tensorCount;
  struct { char *address, *stale, *saved; size_t byteCount; } tensors[];
};
static Overlap NO_OVERLAP, *overlap = &NO_OVERLAP;
static unsigned isMemoryStale;
// Swapping the memory takes long, so only the last block and this many first blocks start early.
constexpr unsigned EARLY_BLOCK_COUNT = 4;

// Applies to the next launch.
extern "C" __attribute__((visibility("default"))) void setOverlap(Overlap* next) { overlap = next; }

// Two tensors may be the same memory, so all are saved before any is overwritten.
static void showStaleMemory() {
  const auto end = overlap->tensors + overlap->tensorCount;
  for (auto tensor = overlap->tensors; tensor < end; tensor++) memcpy(tensor->saved, tensor->address, tensor->byteCount);
  for (auto tensor = overlap->tensors; tensor < end; tensor++) memcpy(tensor->address, tensor->stale, tensor->byteCount);
  isMemoryStale = 1;
}

// What the block has written so far is lost.
static void restoreMemory() {
  const auto end = overlap->tensors + overlap->tensorCount;
  for (auto tensor = overlap->tensors; tensor < end; tensor++) memcpy(tensor->address, tensor->saved, tensor->byteCount);
  isMemoryStale = 0;
}

void waitForGridDependencies() { overlap->hasWaited = 1, waitWhileEqual(isMemoryStale, 1); }
void launchDependentsEarly() { overlap->hasTriggeredEarly = 1; }

// A missing barrier shows only if the reader runs before the writer, so blocks alternate the order of their threads.
static bool isDescending() { return blockIdx.x % 2; }

void waitWhileEqual(const unsigned& word, unsigned value) {
  if (word != value) return;
  auto& current = fibers[threadIdx.x];
  current.word = &word, current.value = value;
  unsigned next = threadIdx.x;
  do {
    if (isDescending()) next = (next == 0 ? blockDim.x : next) - 1;
    else next = next + 1 == blockDim.x ? 0 : next + 1;
    // The preceding kernels end as late as possible: when no thread can run.
    if (next == threadIdx.x && isMemoryStale) restoreMemory();
  } while (*fibers[next].word == fibers[next].value);
  threadIdx.x = next;
  switchStack(&current.stackPointer, &fibers[next].stackPointer);
}

static void runFiber() {
  block.body(block.params);
  if (--block.runningCount > 0) waitWhileEqual(ZERO, 0);
  switchStack(&fibers[threadIdx.x].stackPointer, &block.stackPointer);
}

void launch(void (*body)(const void*), const void* params, unsigned blockCount, unsigned threadCount) {
  gridDim.x = blockCount, blockDim.x = threadCount;
  for (blockIdx.x = 0; blockIdx.x < blockCount; blockIdx.x++) {
    block = {body, params, nullptr, threadCount};
    for (unsigned thread = 0; thread < threadCount; thread++) {
      // The frame that switchStack pops: six registers and a return address, which is aligned as a call would be.
      void** const frame = stacks[thread] + sizeof *stacks / sizeof(void*) - 8;
      frame[6] = reinterpret_cast<void*>(runFiber);
      fibers[thread] = {frame, &ZERO, 1};
    }
    threadIdx.x = isDescending() ? threadCount - 1 : 0;
    if (overlap->tensorCount > 0 && (blockIdx.x < EARLY_BLOCK_COUNT || blockIdx.x + 1 == blockCount)) showStaleMemory();
    switchStack(&block.stackPointer, &fibers[threadIdx.x].stackPointer);
    if (isMemoryStale) restoreMemory();
  }
  overlap = &NO_OVERLAP;
}

// A thread's asynchronous operations, oldest first.
template <class Operation>
struct OperationQueue {
  static constexpr int CAPACITY = 1000;
  int length, commitIndex;
  struct { Operation operation; int commitIndex; } entries[CAPACITY];

  void push(const Operation& operation) {
    if (length == CAPACITY) abort();
    entries[length++] = {operation, commitIndex};
  }

  template <class Run>
  void complete(int commitCount, Run run) {
    int count = 0;
    while (count < length && commitIndex - entries[count].commitIndex >= commitCount) run(entries[count++].operation);
    memmove(entries, entries + count, (length -= count) * sizeof *entries);
  }
};

// The source is read at once, which exposes a copy that is issued before `waitForGridDependencies`.
struct Copy { char *destination, bytes[16]; };
static OperationQueue<Copy> pendingCopies[MAX_THREAD_COUNT];
static OperationQueue<Wgmma> pendingWgmmas[MAX_THREAD_COUNT];

void copyAsync(char* destination, const void* source, bool isInBounds) {
  Copy copy = {destination};
  if (isInBounds) memcpy(copy.bytes, source, 16);
  memset(destination, 0xff, 16);
  pendingCopies[threadIdx.x].push(copy);
}

void commitAsyncCopies() { pendingCopies[threadIdx.x].commitIndex++; }

void completeAsyncCopies(int commitCount) {
  pendingCopies[threadIdx.x].complete(commitCount, [](Copy copy) { memcpy(copy.destination, copy.bytes, 16); });
}

struct MatrixRow { unsigned short values[8]; };

template <bool IS_TRANSPOSED>
void loadMatrices(Half2 (&destination)[4], const char* row) {
  const MatrixRow* rows = allGather(*reinterpret_cast<const MatrixRow*>(row));
  const int group = threadIdx.x % 32 / 4, first = threadIdx.x % 4 * 2;
  for (int matrix = 0; matrix < 4; matrix++, rows += 8) {
    const auto getElement = [&](int i) { return IS_TRANSPOSED ? rows[i].values[group] : rows[group].values[i]; };
    destination[matrix] = getElement(first) | Half2(getElement(first + 1)) << 16;
  }
}
template void loadMatrices<false>(Half2 (&)[4], const char*);
template void loadMatrices<true>(Half2 (&)[4], const char*);

void issueMma(float (&accumulators)[4], const Half2 (&a)[4], Half2 b0, Half2 b1) {
  struct Operands { float a[4][2], b[2][2]; } operands;
  for (int half = 0; half < 2; half++) {
    for (int i = 0; i < 4; i++) operands.a[i][half] = unpackHalf(a[i], half);
    operands.b[0][half] = unpackHalf(b0, half), operands.b[1][half] = unpackHalf(b1, half);
  }
  const Operands* lanes = allGather(operands);
  const int row = threadIdx.x % 32 / 4, firstColumn = threadIdx.x % 4 * 2;
  // The same order of additions as the emulated WGMMA, because the GEMM's self-test compares their bits.
  float sums[4] = {};
  for (int k = 0; k < 16; k++) {
    for (int i = 0; i < 4; i++) {
      sums[i] += lanes[4 * row + k % 8 / 2].a[k / 8 * 2 + i / 2][k % 2] *
                 lanes[4 * (firstColumn + i % 2) + k % 8 / 2].b[k / 8][k % 2];
    }
  }
  for (int i = 0; i < 4; i++) accumulators[i] += sums[i];
}

// Element (k, n) of the matrix that `descriptor` names. Only the 128-byte swizzle is emulated.
template <bool IS_TRANSPOSED, bool IS_FP8>
float readMatrixElement(unsigned long long descriptor, unsigned k, unsigned n) {
  const auto readField = [=](int shift) { return unsigned(descriptor >> shift & 0x3fff) * 16; };
  const unsigned start = readField(0), leadingBytes = readField(16), strideBytes = readField(32);
  unsigned address = start + (IS_TRANSPOSED ? n / 64 * leadingBytes + n % 64 * 2 + k / 8 * strideBytes + k % 8 * 128
                                         : n / 8 * strideBytes + n % 8 * 128 + k * (IS_FP8 ? 1 : 2));
  address ^= (address >> 7 & 7) << 4;
  const char* const element = dynamicSharedMemory + address - SHARED_BASE;
  return IS_FP8 ? decodeE4m3(*element) : unpackHalf(*reinterpret_cast<const unsigned short*>(element), 0);
}

// One lane computes for its warp, so that B is decoded once.
template <bool IS_TRANSPOSED, bool IS_FP8>
void multiplyForWarp(const Wgmma* lanes) {
  constexpr int PER_WORD = IS_FP8 ? 4 : 2, DEPTH = 8 * PER_WORD;
  float a[16][DEPTH], b[DEPTH][8];
  for (int row = 0; row < 16; row++) {
    for (int k = 0; k < DEPTH; k++) {
      const unsigned word = lanes[row % 8 * 4 + k / PER_WORD % 4].a[k / (DEPTH / 2) * 2 + row / 8];
      a[row][k] = IS_FP8 ? decodeE4m3(word >> k % 4 * 8) : unpackHalf(word, k % 2);
    }
  }
  for (int tile = 0; tile < lanes->columnCount / 8; tile++) {
    for (int k = 0; k < DEPTH; k++) {
      for (int n = 0; n < 8; n++) b[k][n] = readMatrixElement<IS_TRANSPOSED, IS_FP8>(lanes->descriptorB, k, 8 * tile + n);
    }
    for (int row = 0; row < 16; row++) {
      typedef float Row __attribute__((vector_size(32), aligned(4)));
      Row sums = {};
      for (int k = 0; k < DEPTH; k++) sums += a[row][k] * *reinterpret_cast<const Row*>(b[k]);
      for (int n = 0; n < 8; n++) lanes[row % 8 * 4 + n / 2].accumulators[tile][row / 8 * 2 + n % 2] += sums[n];
    }
  }
}

static void runWgmma(const Wgmma& wgmma) {
  const Wgmma* lanes = allGather(wgmma);
  if (threadIdx.x % 32 == 0) {
    if (wgmma.isFp8) multiplyForWarp<false, true>(lanes);
    else if (wgmma.isTransposed) multiplyForWarp<true, false>(lanes);
    else multiplyForWarp<false, false>(lanes);
  }
  allGather(true);
}

void enqueueWgmma(const Wgmma& wgmma) {
  // The instruction transposes only 16-bit types.
  if (wgmma.descriptorB >> 62 != 1 || (wgmma.isTransposed && wgmma.isFp8)) abort();
  pendingWgmmas[threadIdx.x].push(wgmma);
}

void commitWgmma() { pendingWgmmas[threadIdx.x].commitIndex++; }
void completeWgmmas(int commitCount) { pendingWgmmas[threadIdx.x].complete(commitCount, runWgmma); }

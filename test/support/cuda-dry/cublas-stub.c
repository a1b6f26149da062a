// A cuBLASLt for 16-bit matrices in host memory. As in the real library, algorithms differ in the order of their
// additions, and the heuristics depend on the row count. CUDA_STUB_CUBLAS_FAULT names a fault that every algorithm has.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// stub-bodies.c overrides these. The emulator links this file alone.
__attribute__((weak)) int providerLoaded;
__attribute__((weak)) void stubLog(const char* format, ...) {}

enum { INVALID_VALUE = 7, NOT_SUPPORTED = 15, BFLOAT16 = 14 };
// The self-test's rows and weights repeat with these periods, which saves time here.
enum { ROW_PERIOD = 7, OUTPUT_PERIOD = 61 };
enum { TRANSA = 3, EPILOGUE = 7, BIAS_POINTER = 8, REDUCTION_SCHEME_MASK = 3, EPILOGUE_BIAS = 4 };

typedef struct { uint64_t values[16]; } Attributes;
typedef struct { int type; uint64_t rows, columns; int64_t stride; } Layout;
// Product `k` is added to partial sum `k % sliceCount`. A single slice adds 16 at a time, as tensor cores do.
typedef struct { uint32_t sliceCount, minRowCount, unused[14]; } Algorithm;
typedef struct { Algorithm algorithm; char details[32]; } HeuristicResult;

static int createAttributes(Attributes** attributes) { return !(*attributes = calloc(1, sizeof(Attributes))); }
static int setAttribute(Attributes* attributes, int index, const void* value, size_t bytes) {
  attributes->values[index] = 0;
  return !memcpy(&attributes->values[index], value, bytes);
}
static int destroy(void* descriptor) { free(descriptor); return 0; }

int cublasLtCreate(Attributes**) __attribute__((alias("createAttributes")));
int cublasLtMatmulDescCreate(Attributes**) __attribute__((alias("createAttributes")));
int cublasLtMatmulDescSetAttribute(Attributes*, int, const void*, size_t) __attribute__((alias("setAttribute")));
int cublasLtMatmulPreferenceSetAttribute(Attributes*, int, const void*, size_t) __attribute__((alias("setAttribute")));
int cublasLtMatmulDescDestroy(void*) __attribute__((alias("destroy")));
int cublasLtMatmulPreferenceDestroy(void*) __attribute__((alias("destroy")));
int cublasLtMatrixLayoutDestroy(void*) __attribute__((alias("destroy")));

int cublasLtMatmulPreferenceCreate(Attributes** preference) {
  createAttributes(preference);
  (*preference)->values[REDUCTION_SCHEME_MASK] = 7;
  return 0;
}

int cublasLtMatrixLayoutCreate(Layout** layout, int type, uint64_t rows, uint64_t columns, int64_t stride) {
  *(*layout = malloc(sizeof(Layout))) = (Layout){type, rows, columns, stride};
  return stride < rows ? INVALID_VALUE : 0;
}

int cublasLtMatmulAlgoGetHeuristic(void* handle, Attributes* operation, Layout* a, Layout* b, Layout* c, Layout* d,
                                   Attributes* preference, int capacity, HeuristicResult* results, int* count) {
  const uint64_t rowCount = d->columns;
  *count = 0;
  // The real library can report an empty list as an error.
  if (rowCount == 1) return NOT_SUPPORTED;
  // Split-K, a GEMV, a kernel whose warps split the inputs, and one that supports only this row count and higher ones.
  if (preference->values[REDUCTION_SCHEME_MASK]) results[(*count)++].algorithm = (Algorithm){3};
  if (rowCount <= 2) results[(*count)++].algorithm = (Algorithm){4};
  if (rowCount <= 64) results[(*count)++].algorithm = (Algorithm){2};
  if (rowCount == 32) results[(*count)++].algorithm = (Algorithm){1, rowCount};
  if (rowCount > 2) results[(*count)++].algorithm = (Algorithm){1};
  return 0;
}

static float decode(int type, uint16_t bits) {
  if (type != BFLOAT16) return ((union { uint16_t bits; _Float16 value; }){bits}).value;
  return ((union { uint32_t bits; float value; }){(uint32_t)bits << 16}).value;
}

static uint16_t encode(int type, float value) {
  if (type != BFLOAT16) return ((union { _Float16 value; uint16_t bits; }){value}).bits;
  const uint32_t bits = ((union { float value; uint32_t bits; }){value}).bits;
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static float computeDotProduct(int type, const uint16_t* x, const uint16_t* w, size_t stride, size_t size, unsigned sliceCount) {
  const size_t step = sliceCount == 1 ? 16 : 1;
  float total = 0;
  for (unsigned slice = 0; slice < sliceCount; slice++) {
    float sum = 0;
    for (size_t start = slice; start < size; start += step * sliceCount) {
      float stepSum = 0;
      for (size_t k = start; k < start + step && k < size; k++) stepSum += decode(type, x[k]) * decode(type, w[k * stride]);
      sum += stepSum;
    }
    total += sum;
  }
  return total;
}

static int hasFault(const char* name) {
  return getenv("CUDA_STUB_CUBLAS_FAULT") && !strcmp(getenv("CUDA_STUB_CUBLAS_FAULT"), name);
}

int cublasLtMatmul(void* handle, Attributes* operation, const float* alpha, const uint16_t* weights, Layout* a,
                   const uint16_t* input, Layout* b, const float* beta, void* addend, Layout* c, uint16_t* output,
                   Layout* d, const Algorithm* algorithm, void* workspace, size_t workspaceBytes, void* stream) {
  const int isTransposed = operation->values[TRANSA], type = d->type;
  const size_t inputSize = b->rows, outputSize = d->rows, rowCount = d->columns;
  stubLog("cublasLtMatmul sliceCount=%u %zu,%zu,%zu %p\n", algorithm->sliceCount, rowCount, outputSize, inputSize, stream);
  if ((isTransposed ? a->rows : a->columns) != inputSize || (isTransposed ? a->columns : a->rows) != outputSize ||
      b->columns != rowCount || *alpha != 1 || *beta != 0 || !workspace || !algorithm->sliceCount)
    return INVALID_VALUE;
  if (rowCount < algorithm->minRowCount) return NOT_SUPPORTED;
  if (providerLoaded) return 0;
  const int hasBias = operation->values[EPILOGUE] == EPILOGUE_BIAS && !hasFault("no-bias");
  const uint16_t* bias = (const uint16_t*)operation->values[BIAS_POINTER];
  const int areWeightsPeriodic = isTransposed && outputSize > OUTPUT_PERIOD &&
      !memcmp(weights, weights + OUTPUT_PERIOD * a->stride, 2 * (outputSize - OUTPUT_PERIOD) * a->stride);
  // The rows from this one on are added in another order.
  size_t firstSplitRow = rowCount;
  if (hasFault("one-row") && rowCount == 1) firstSplitRow = 0;
  if (hasFault("partial-tile") && rowCount > 128) firstSplitRow -= rowCount % 16;
  for (size_t row = 0; row < rowCount; row++) {
    const uint16_t* x = input + row * b->stride;
    uint16_t* y = output + row * d->stride;
    if (row >= ROW_PERIOD && row < firstSplitRow && !memcmp(x, x - ROW_PERIOD * b->stride, 2 * inputSize)) {
      memcpy(y, y - ROW_PERIOD * d->stride, 2 * outputSize);
      continue;
    }
    const unsigned sliceCount = row < firstSplitRow ? algorithm->sliceCount : 2;
    float totals[OUTPUT_PERIOD];
    for (size_t column = 0; column < outputSize; column++) {
      float* const total = &totals[column % OUTPUT_PERIOD];
      if (column < OUTPUT_PERIOD || !areWeightsPeriodic) {
        const uint16_t* w = weights + column * (isTransposed ? a->stride : 1);
        *total = computeDotProduct(type, x, w, isTransposed ? 1 : a->stride, inputSize, sliceCount);
      }
      y[column] = encode(type, *total + (hasBias ? decode(type, bias[column]) : 0));
    }
  }
  return 0;
}

// A CUPTI whose every flush delivers the same records, at the offsets of CUDA 13's cupti_activity.h.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { RECORD_BYTES = 208, MEMCPY = 1, RUNTIME_CALL = 5, KERNEL = 10, MAX_LIMIT_REACHED = 12 };

static const struct {
  int32_t kind, grid[3];
  uint64_t startAndEnd[2];
  const char* name;
} RECORDS[] = {
    {MEMCPY, {0}, {0, 2000}},
    {KERNEL, {4, 2, 1}, {2000, 6000}, "_ZN4demo4gemmILi128EEEvPf"},
    {KERNEL, {8, 2, 1}, {6000, 10000}, "_ZN4demo4gemmILi128EEEvPf"},
    {RUNTIME_CALL, {0}, {0, 9000}},
    {KERNEL, {8, 2, 1}, {10000, 16000}, "_ZN4demo4gemmILi128EEEvPf"},
    // Unmangled, but also the mangling of the type float.
    {KERNEL, {1, 1, 1}, {16000, 17000}, "f"},
};

static void (*requestBuffer)(uint8_t**, size_t*, size_t*);
static void (*completeBuffer)(void*, uint32_t, uint8_t*, size_t, size_t);

int cuptiActivityRegisterCallbacks(void* request, void* complete) {
  requestBuffer = request;
  completeBuffer = complete;
  return 0;
}

int cuptiActivityEnable(int kind) { return 0; }
int cuptiActivityDisable(int kind) { return 0; }

int cuptiActivityFlushAll(uint32_t flags) {
  uint8_t* buffer;
  size_t bytes, maxRecordCount, recordCount = sizeof RECORDS / sizeof *RECORDS;
  requestBuffer(&buffer, &bytes, &maxRecordCount);
  for (size_t i = 0; i < recordCount; i++) {
    uint8_t* record = buffer + i * RECORD_BYTES;
    memcpy(record, &RECORDS[i].kind, 4);
    memcpy(record + 16, RECORDS[i].startAndEnd, 16);
    memcpy(record + 52, RECORDS[i].grid, 12);
    memcpy(record + 104, &RECORDS[i].name, 8);
  }
  completeBuffer(NULL, 0, buffer, bytes, recordCount * RECORD_BYTES);
  return 0;
}

int cuptiActivityGetNextRecord(uint8_t* buffer, size_t validBytes, uint8_t** record) {
  *record = *record ? *record + RECORD_BYTES : buffer;
  return *record < buffer + validBytes ? 0 : MAX_LIMIT_REACHED;
}

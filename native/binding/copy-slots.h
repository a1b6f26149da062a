// Copies a range of slots between two pages of a KV pool in host memory.
#pragma once

#include <napi.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "memory-argument.h"
#include "require.h"

namespace reprise {

// `PageSegment` and `SlotRange` in src/common/page-layout.ts. `interleavedBytes` is 0, 1 or 2.
struct PageSegment {
  uint32_t rows, slotBytes, interleavedBytes;
};
struct SlotRange {
  size_t from, to, count;
};

using PairWords = uint32_t __attribute__((vector_size(16)));

inline void copyInterleavedSlots(char* targetRow, const char* sourceRow, PageSegment segment, SlotRange slots) {
  const size_t pairBytes = 2 * segment.slotBytes, unitBits = 8 * segment.interleavedBytes;
  const uint32_t evenSlotMask = unitBits == 8 ? 0x00ff00ff : 0x0000ffff;
  for (size_t index = 0; index < slots.count;) {
    const size_t from = slots.from + index, to = slots.to + index;
    char* target = targetRow + to / 2 * pairBytes;
    const char* source = sourceRow + from / 2 * pairBytes;
    const size_t pairCount = (from | to) % 2 ? 0 : (slots.count - index) / 2;
    if (pairCount > 0) {
      memcpy(target, source, pairCount * pairBytes);
      index += 2 * pairCount;
      continue;
    }
    const uint32_t fromShift = from % 2 * unitBits, toShift = to % 2 * unitBits;
    for (size_t offset = 0; offset < pairBytes; offset += sizeof(PairWords)) {
      PairWords sourceWords, words;
      memcpy(&sourceWords, source + offset, sizeof words);
      memcpy(&words, target + offset, sizeof words);
      words = (words & ~(evenSlotMask << toShift)) | (sourceWords >> fromShift & evenSlotMask) << toShift;
      memcpy(target + offset, &words, sizeof words);
    }
    index++;
  }
}

inline void copySegmentSlots(char* target, const char* source, size_t rowBytes, PageSegment segment, SlotRange slots) {
  const size_t slotBytes = segment.slotBytes;
  for (size_t offset = 0; offset < segment.rows * rowBytes; offset += rowBytes) {
    if (segment.interleavedBytes > 0)
      copyInterleavedSlots(target + offset, source + offset, segment, slots);
    else
      memcpy(target + offset + slots.to * slotBytes, source + offset + slots.from * slotBytes, slots.count * slotBytes);
  }
}

// (tensor, pageStride, pageSize, segments, fromPage, toPage, fromSlot, toSlot, slotCount)
inline void copySlots(const Napi::CallbackInfo& info) {
  const MemorySpan tensor = getMemoryArgument(info, 0), segmentSpan = getMemoryArgument(info, 3);
  const size_t pageStride = getSizeArgument(info, 1), pageSize = getSizeArgument(info, 2);
  const size_t fromPage = getSizeArgument(info, 4), toPage = getSizeArgument(info, 5);
  const SlotRange slots{getSizeArgument(info, 6), getSizeArgument(info, 7), getSizeArgument(info, 8)};
  require(pageStride > 0 && fromPage != toPage && std::max(fromPage, toPage) < tensor.bytes / pageStride,
          "copySlots: pages ", fromPage, " and ", toPage, " must differ and be within the tensor's ", tensor.bytes,
          " bytes");
  require(pageSize % 2 == 0 && slots.count <= pageSize && std::max(slots.from, slots.to) <= pageSize - slots.count,
          "copySlots: ", slots.count, " slots from ", slots.from, " to ", slots.to, " exceed pageSize ", pageSize);
  const auto* segments = reinterpret_cast<const PageSegment*>(segmentSpan.data);
  for (size_t index = 0, offset = 0; index < segmentSpan.bytes / sizeof(PageSegment); index++) {
    const PageSegment segment = segments[index];
    const size_t rowBytes = pageSize * segment.slotBytes, end = offset + segment.rows * rowBytes;
    require(end <= pageStride, "copySlots: segment ", index, " ends at ", end, ", after pageStride ", pageStride);
    require(segment.interleavedBytes == 0 || 2 * segment.slotBytes % sizeof(PairWords) == 0,
            "copySlots: interleaved slots must have a multiple of 8 bytes, got ", segment.slotBytes);
    copySegmentSlots(tensor.data + toPage * pageStride + offset, tensor.data + fromPage * pageStride + offset, rowBytes,
                     segment, slots);
    offset = end;
  }
}

}  // namespace reprise

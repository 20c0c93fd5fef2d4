// What the mock GPU drivers and the mock libibverbs agree on.
#pragma once
#include <stdint.h>
#include <unistd.h>

// Names of the memfds behind allocations, as /proc/self/maps shows them.
#define DEVICE_MEMORY_NAME "mock-gpu-device"
#define MANAGED_MEMORY_NAME "mock-gpu-managed"

// A memfd stands in for a dma-buf. Since an export can be part of an allocation, the file
// position says which part, as first page and page count. Position 0 means the whole file.
struct window {
  uint64_t start, size;
};

static inline void set_exported_window(int fd, struct window window) {
  uint64_t page = getpagesize();
  lseek(fd, window.start / page << 32 | window.size / page, SEEK_SET);
}

static inline struct window exported_window(int fd, struct window whole) {
  uint64_t page = getpagesize(), position = lseek(fd, 0, SEEK_CUR);
  return position ? (struct window){(position >> 32) * page, (position & UINT32_MAX) * page}
                  : whole;
}

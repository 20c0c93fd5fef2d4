// The memory of a mock GPU, shared by the CUDA and HIP front ends.
#pragma once
#include "common.h"

enum { MAX_GPUS = 8 };

// MAPPED is device memory that no context owns.
enum kind { DEVICE = 1, PINNED, MANAGED, MAPPED };

// Pages in a memfd. The struct is never freed, so that a use after release is noticed.
struct memory {
  int fd;
  size_t size;
  int device;
  bool exportable, imported;
  // The file is closed with its last user: a mapping, or one of the handles.
  _Atomic int users, handles;
};

// Memory at an address.
struct allocation {
  char *base;
  size_t size;
  enum kind kind;
  struct memory *memory;
  // Device memory is PROT_NONE at its own address, so its bytes move through this second mapping.
  char *alias;
  // It lies in a range from cuMemAddressReserve, which outlives it.
  bool reserved;
  // Unless MAPPED: the context that owns it. None means its GPU's primary context.
  struct context *owner;
  // If MAPPED: the devices that have access, one bit each.
  unsigned readers, writers;
  uint64_t id;  // Never reused.
};

// The result has one user, the caller.
struct memory *adopt_memory(int fd, size_t size, int device);
struct memory *create_memory(enum kind kind, size_t size, int device);
void release_memory(struct memory *memory);

// Chooses `base` and `alias` where they are null, and returns the first.
void *map_allocation(struct allocation allocation);
void unmap_allocation(void *base, bool keep_addresses);
void set_access(void *base, unsigned readers, unsigned writers);
bool find_allocation(uintptr_t address, struct allocation *found);
// Finds the oldest allocation whose id is above `last`.
bool next_allocation(uint64_t last, struct allocation *found);

// Nothing is unmapped while a thread holds this lock.
void read_lock_heap(void);
void unlock_heap(void);
// The alias of a range within one allocation, or within neighbours in one reserved range.
char *alias_of(uintptr_t address, size_t size);

int mock_gpu_export(uintptr_t address, size_t size);
bool mock_gpu_copy(uintptr_t address, void *host, size_t size, bool to_gpu);

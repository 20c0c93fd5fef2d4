// What the kernel would find on pinning a range. A real GPU's addresses are mapped PROT_NONE.
#include "mock.h"

#include <sys/ioctl.h>

struct mapping {
  uintptr_t from, to;
  bool readable, writable;
  char name[4400];
};

// PROCMAP_QUERY of Linux 6.11, which older headers lack.
struct query {
  uint64_t size, flags, address, from, to, access, unused[4];
  uint32_t name_size, build_id_size;
  uint64_t name, build_id;
};
enum { READABLE = 1, WRITABLE = 2 };

// Reading the whole list would be the slowest part of setting up a connection.
static bool query_maps(FILE *maps, uintptr_t address, struct mapping *found) {
  struct query query = {.size = sizeof query,
                        .address = address,
                        .name_size = sizeof found->name,
                        .name = (uintptr_t)found->name};
  found->name[0] = 0;
  if (ioctl(fileno(maps), _IOWR('f', 17, struct query), &query)) return false;
  found->from = query.from;
  found->to = query.to;
  found->readable = query.access & READABLE;
  found->writable = query.access & WRITABLE;
  return true;
}

static bool scan_maps(FILE *maps, uintptr_t address, struct mapping *found) {
  char mode[5];
  while (fgets(found->name, sizeof found->name, maps)) {
    if (sscanf(found->name, "%lx-%lx %4s", &found->from, &found->to, mode) != 3) continue;
    found->readable = mode[0] == 'r';
    found->writable = mode[1] == 'w';
    if (found->to > address) return found->from <= address;
  }
  return false;
}

enum kind classify(uintptr_t start, uintptr_t end) {
  // qemu-user makes up its own /proc/self/maps, which can lack a range.
  FILE *maps = fopen("/proc/thread-self/maps", "re");
  enum kind kind = HOST;
  struct mapping found;
  while (start < end && (query_maps(maps, start, &found) || scan_maps(maps, start, &found))) {
    if (strstr(found.name, DEVICE_MEMORY_NAME)) kind = MOCK_GPU;
    else if (strstr(found.name, MANAGED_MEMORY_NAME)) kind = MANAGED;
    else if (!found.readable) kind = REAL_GPU;
    else if (!found.writable) kind = READ_ONLY;
    start = found.to;
  }
  fclose(maps);
  return start < end ? UNMAPPED : kind;
}

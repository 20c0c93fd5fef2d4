// The application's own pages, registered with the driver. The GPU's address is the host's.
#include "driver.h"

enum { PORTABLE = 1, DEVICE_MAP = 2, MAX_PINS = 256 };

static struct pin {
  uintptr_t base;
  size_t size;
  bool mapped;
  int queued_steps;
} pins[MAX_PINS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct pin *holder(uintptr_t address, size_t size) {
  for (struct pin *p = pins; p < pins + MAX_PINS; p++)
    if (address - p->base < p->size && size <= p->size - (address - p->base)) return p;
  return NULL;
}

static bool exists(uintptr_t base, size_t size) { return !msync((void *)base, size, MS_ASYNC); }

bool is_registered(uintptr_t address, size_t size) {
  LOCK(&lock);
  return holder(address, size);
}

int use_registered(const char *call, uintptr_t address, size_t size, int change) {
  LOCK(&lock);
  struct pin *pin = holder(address, size);
  if (!pin || !pin->mapped) return violation("%s: %#lx is not mapped host memory", call, address);
  pin->queued_steps += change;
  return SUCCESS;
}

int cuMemHostRegister_v2(uintptr_t base, size_t size, unsigned flags) {
  ENTER_ANY(context);
  if (flags & ~(PORTABLE | DEVICE_MAP)) return violation("%s: the flags are %#x", __func__, flags);
  if (!size || (base | size) % getpagesize() || !exists(base, size))
    return violation("%s: those are not whole pages of the process", __func__);
  LOCK(&lock);
  struct pin *vacant = NULL;
  for (struct pin *p = pins; p < pins + MAX_PINS; p++) {
    if (!p->size) vacant = p;
    else if (base < p->base + p->size && p->base < base + size) return ALREADY_REGISTERED;
  }
  if (!vacant) return OUT_OF_MEMORY;
  *vacant = (struct pin){base, size, flags & DEVICE_MAP, 0};
  return SUCCESS;
}

int cuMemHostGetDevicePointer_v2(uintptr_t *device, uintptr_t host, unsigned flags) {
  ENTER_ANY(context);
  if (flags) return violation("%s: the flags are %#x", __func__, flags);
  *device = host;
  return use_registered(__func__, host, 1, 0);
}

int cuMemHostUnregister(uintptr_t base) {
  ENTER_ANY(context);
  LOCK(&lock);
  struct pin *pin = holder(base, 1);
  if (!pin || pin->base != base) return violation("%s: %#lx was not registered", __func__, base);
  if (pin->queued_steps) return violation("%s: a stream has yet to use the pages", __func__);
  if (!exists(base, pin->size)) return violation("%s: the pages were freed first", __func__);
  *pin = (struct pin){0};
  return SUCCESS;
}

int mock_gpu_registered(void) {
  LOCK(&lock);
  int count = 0;
  for (struct pin *p = pins; p < pins + MAX_PINS; p++) count += p->size != 0;
  return count;
}

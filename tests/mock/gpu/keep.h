// The mocks never free a destroyed object, so that they can name its later use.
#pragma once

__attribute__((weak)) void __lsan_ignore_object(void *block);

// Tells a leak checker, if there is one, that the block around this address stays on purpose.
static inline void keep(void *block) {
  if (__lsan_ignore_object) __lsan_ignore_object(block);
}

// A net plugin that passes everything on to the one at $WRAPPED, except for the fault that $FAULT
// names. The fault strikes send number $FAULT_AT, counting from 0 the sends that are not empty.
// With $HOST_ONLY set, its devices take no GPU pointers.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NAME = 0, GET_PROPERTIES = 3, ISEND = 10, SLOTS = 22 };
enum { PTR_HOST = 1 };
typedef int isend_t(void *, void *, size_t, int, void *, void *, void **);

// How ncclNetProperties_t begins.
struct properties {
  char *name, *pci_path;
  unsigned long guid;
  int ptr_support;
};
typedef int get_properties_t(int, struct properties *);

// Protected, since a sanitized command exports a table of this name too.
__attribute__((visibility("protected"))) void *ncclNetPlugin_v12[SLOTS];
static get_properties_t *wrapped_get_properties;
static isend_t *wrapped_isend;
static long sends;

static int strikes(const char *fault) {
  const char *chosen = getenv("FAULT");
  return chosen && !strcmp(chosen, fault) && sends == atol(getenv("FAULT_AT"));
}

static int get_properties(int device, struct properties *properties) {
  int result = wrapped_get_properties(device, properties);
  if (getenv("HOST_ONLY")) properties->ptr_support = PTR_HOST;
  return result;
}

// With $ON_GPU set, the byte is in the memory of the mock libcuda.
static void flip(char *byte) {
  if (!getenv("ON_GPU")) {
    *byte ^= 1;
    return;
  }
  int (*copy)(char *, char *, size_t, int) =
      dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "mock_gpu_copy");
  char value;
  copy(byte, &value, 1, 0);
  value ^= 1;
  copy(byte, &value, 1, 1);
}

static int isend(void *comm, void *data, size_t size, int tag, void *mhandle, void *phandle,
                 void **request) {
  if (size == 0) return wrapped_isend(comm, data, size, tag, mhandle, phandle, request);
  if (strikes("error")) return 3;
  if (strikes("exit")) _exit(42);
  if (strikes("hang")) {
    fprintf(stderr, "hanging\n");
    for (;;) pause();
  }
  char *bytes = data;
  char *victim = strikes("first-byte") ? bytes : strikes("last-byte") ? bytes + size - 1 : NULL;
  if (victim) flip(victim);
  int result = wrapped_isend(comm, data, size - strikes("short"), tag, mhandle, phandle, request);
  if (*request) sends++;
  else if (victim) flip(victim);
  return result;
}

__attribute__((constructor)) static void wrap(void) {
  void *library = dlopen(getenv("WRAPPED"), RTLD_NOW | RTLD_LOCAL);
  void **table = library ? dlsym(library, "ncclNetPlugin_v12") : NULL;
  if (!table) {
    fprintf(stderr, "%s\n", dlerror());
    _exit(1);
  }
  memcpy(ncclNetPlugin_v12, table, sizeof ncclNetPlugin_v12);
  wrapped_isend = (isend_t *)table[ISEND];
  wrapped_get_properties = (get_properties_t *)table[GET_PROPERTIES];
  ncclNetPlugin_v12[NAME] = "faulty";
  ncclNetPlugin_v12[GET_PROPERTIES] = (void *)get_properties;
  ncclNetPlugin_v12[ISEND] = (void *)isend;
  dprintf(STDOUT_FILENO, "a plugin's chatter on stdout\n");
}

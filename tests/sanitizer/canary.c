// Makes the mistake that its argument names, to show that the sanitizer would report it.
#include <stdlib.h>
#include <string.h>

#include "braid.h"

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  if (strcmp(argv[1], "heap-use-after-free") == 0) {
    int *volatile count = malloc(sizeof(int));
    free(count);
    braid_device_count(count);
  } else {
    for (int i = 0; i < 8; i++) *(volatile char *)malloc(1) = 0;
  }
  return 0;
}

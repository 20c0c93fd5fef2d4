// delay_line DEVICE_A DEVICE_B MICROSECONDS: a long cable, for kernels without netem.
//
// Makes two TUN devices, and passes packets between them after that one-way delay until its input
// ends. A cable costs no processor time, so segments stay whole and several threads share the flows.
// The kernel keeps each flow on one queue, and so in order.

#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { QUEUES = 4, SLOTS = 2048, SEGMENT = 65536 + 64, SECOND = 1000000000 };

struct packet {
  struct timespec due;
  ssize_t length;
  char bytes[SEGMENT];
};

struct direction {
  int from, to;
  sem_t filled, empty;
  struct packet *ring;
};

static long delay_ns;

static int open_tun(const char *name) {
  struct ifreq request = {.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR | IFF_MULTI_QUEUE};
  strncpy(request.ifr_name, name, IFNAMSIZ - 1);
  int fd = open("/dev/net/tun", O_RDWR);
  if (fd < 0 || ioctl(fd, TUNSETIFF, &request) ||
      ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6)) {
    perror(name);
    exit(1);
  }
  return fd;
}

static void *take(void *argument) {
  struct direction *direction = argument;
  for (unsigned count = 0;; count++) {
    struct packet *packet = &direction->ring[count % SLOTS];
    sem_wait(&direction->empty);
    packet->length = read(direction->from, packet->bytes, SEGMENT);
    // The device has gone with its namespace.
    if (packet->length < 0) exit(0);
    clock_gettime(CLOCK_MONOTONIC, &packet->due);
    long ns = packet->due.tv_nsec + delay_ns;
    packet->due = (struct timespec){packet->due.tv_sec + ns / SECOND, ns % SECOND};
    sem_post(&direction->filled);
  }
}

static void *deliver(void *argument) {
  struct direction *direction = argument;
  for (unsigned count = 0;; count++) {
    struct packet *packet = &direction->ring[count % SLOTS];
    sem_wait(&direction->filled);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    if ((packet->due.tv_sec - now.tv_sec) * SECOND + packet->due.tv_nsec - now.tv_nsec > 0)
      clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &packet->due, NULL);
    // A device that is down drops the packet, as a cable would.
    (void)!write(direction->to, packet->bytes, packet->length);
    sem_post(&direction->empty);
  }
  return NULL;
}

static void start(int from, int to) {
  struct direction *direction = malloc(sizeof *direction);
  struct packet *ring = malloc(SLOTS * sizeof *ring);
  if (!direction || !ring) perror("malloc"), exit(1);
  // The ring is touched now, so that no packet waits for a page.
  memset(ring, 1, SLOTS * sizeof *ring);
  *direction = (struct direction){.from = from, .to = to, .ring = ring};
  sem_init(&direction->filled, 0, 0);
  sem_init(&direction->empty, 0, SLOTS);
  pthread_t thread;
  pthread_create(&thread, NULL, take, direction);
  pthread_create(&thread, NULL, deliver, direction);
}

int main(int argc, char **argv) {
  if (argc != 4) return fputs("usage: delay_line DEVICE_A DEVICE_B MICROSECONDS\n", stderr), 2;
  delay_ns = atol(argv[3]) * 1000;
  for (int queue = 0; queue < QUEUES; queue++) {
    int a = open_tun(argv[1]), b = open_tun(argv[2]);
    start(a, b);
    start(b, a);
  }
  puts("ready");
  fflush(stdout);
  while (getchar() != EOF) continue;
}

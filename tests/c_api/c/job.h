// What the C tests share. Ranks are threads of one process, so that once they are set up a single
// thread can act for all of them, in a known order.

#ifndef JOB_H
#define JOB_H

#define _DEFAULT_SOURCE

#include <braid.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 3, PATIENCE_MS = 60000 };

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) expect(__FILE__, __LINE__, #call, call, BRAID_OK, "")
// The call fails with that code, and the error's text has those words.
#define FAILS(call, code, words) expect(__FILE__, __LINE__, #call, call, BRAID_ERROR_##code, words)

void fail(const char *file, int line, const char *what);
void expect(const char *file, int line, const char *call, braid_result_t result,
            braid_result_t expected, const char *words);

// Each test defines it.
void test(void);

// Runs `body` on a thread for each rank, and waits for all.
void on_all_ranks(void (*body)(uint32_t rank));
pthread_t spawn(void *(*body)(void *), void *argument);
void join(pthread_t thread);

// Runs `body` in two child processes that have joined one job, and gives their ids. A child whose
// body returns leaves by _exit.
typedef void rank_body_t(braid_bootstrap_t bootstrap, uint32_t rank);
void fork_pair(int64_t timeout_ms, rank_body_t *body, pid_t ranks[2]);
void await_stop(pid_t child);
void stop_process(pid_t child);
// The child must exit with 0.
void await_process(pid_t child);

extern braid_bootstrap_t bootstraps[RANKS];
extern braid_comm_t comms[RANKS];

// An `all_gather` callback for a job of one rank.
braid_result_t gather_alone(void *context, const void *data, size_t size, void *all);

void start_job(void);
void end_job(void);

// Fails unless the connection runs over the one transport that BRAID_TRANSPORTS allows.
braid_connection_t open_connection(braid_comm_t comm, uint32_t peer, uint32_t tag);
void pair_semaphores(braid_connection_t here, braid_connection_t there, braid_semaphore_t ends[2]);

typedef struct {
  braid_memory_t memory;
  braid_descriptor_t descriptor;
  uint8_t *bytes;
} block_t;

block_t filled_block(braid_comm_t comm, size_t size, braid_permissions_t permissions,
                     uint8_t value);
bool is_all(const uint8_t *bytes, size_t size, uint8_t value);

#endif

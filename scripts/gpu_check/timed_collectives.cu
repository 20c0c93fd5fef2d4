// timed_collectives DIR RANK RANKS: one rank that times collectives on request.
//
// Each line of input is "OPERATION BYTES WARM_UPS ITERATIONS". The answer is "took SECONDS WRONG":
// the time of one operation, and how many elements of the last one's result are wrong. Operations
// are queued back to back, as in nccl-tests.

#include <sched.h>

#include <chrono>
#include <iostream>

#include "job.h"

using Clock = std::chrono::steady_clock;

constexpr size_t LARGEST = 256 << 20;
constexpr auto TIME_LIMIT = std::chrono::seconds(20);

enum Operation { ALL_REDUCE, SENDRECV, ALLTOALL, BROADCAST };

// The values are small integers, so that every sum is exact.
__device__ float value(unsigned salt, int rank, size_t index) {
  return ((unsigned(index) + salt * 7919 + rank * 104729) * 2654435761u) >> 20;
}

__global__ void fill(float* input, size_t count, unsigned salt, int rank) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    input[i] = value(salt, rank, i);
}

__global__ void count_wrong(const float* output, size_t count, unsigned salt, int rank, int ranks,
                            Operation operation, unsigned* wrong) {
  size_t share = count / ranks;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    float expected = 0;
    if (operation == ALL_REDUCE)
      for (int from = 0; from < ranks; from++) expected += value(salt, from, i);
    if (operation == SENDRECV) expected = value(salt, (rank + ranks - 1) % ranks, i);
    if (operation == ALLTOALL) expected = value(salt, i / share, rank * share + i % share);
    if (operation == BROADCAST) expected = value(salt, 0, i);
    if (output[i] != expected) atomicAdd(wrong, 1);
  }
}

struct Rank {
  int rank, ranks;
  ncclComm_t comm;
  cudaStream_t stream;
  // Operations take the two inputs in turn, so that an earlier one's result cannot pass for the last.
  float *inputs[2], *output;
  unsigned* wrong;
  unsigned salt = 0;

  void enqueue(Operation operation, const float* input, size_t count) {
    if (operation == ALL_REDUCE)
      return CHECK(ncclAllReduce(input, output, count, ncclFloat, ncclSum, comm, stream));
    if (operation == BROADCAST)
      return CHECK(ncclBroadcast(input, output, count, ncclFloat, 0, comm, stream));
    CHECK(ncclGroupStart());
    if (operation == SENDRECV) {
      CHECK(ncclSend(input, count, ncclFloat, (rank + 1) % ranks, comm, stream));
      CHECK(ncclRecv(output, count, ncclFloat, (rank + ranks - 1) % ranks, comm, stream));
    } else {
      size_t share = count / ranks;
      for (int peer = 0; peer < ranks; peer++) {
        CHECK(ncclSend(input + peer * share, share, ncclFloat, peer, comm, stream));
        CHECK(ncclRecv(output + peer * share, share, ncclFloat, peer, comm, stream));
      }
    }
    CHECK(ncclGroupEnd());
  }

  // A rank that hangs aborts by itself, since killing an MPS client can leave the GPU unusable.
  void wait() {
    auto deadline = Clock::now() + TIME_LIMIT;
    cudaError_t status;
    while ((status = cudaStreamQuery(stream)) == cudaErrorNotReady) {
      if (Clock::now() > deadline) {
        ncclCommAbort(comm);
        fail("an operation did not finish");
      }
      sched_yield();
    }
    CHECK(status);
  }

  void measure(Operation operation, size_t bytes, int warm_ups, int iterations) {
    size_t count = bytes / sizeof(float);
    if (operation == ALLTOALL) count = count / ranks * ranks;
    salt += 2;
    for (int turn = 0; turn < 2; turn++)
      fill<<<256, 256, 0, stream>>>(inputs[turn], count, salt + turn, rank);
    CHECK(cudaMemsetAsync(wrong, 0, sizeof *wrong, stream));
    wait();
    // The small all_reduce is a barrier.
    enqueue(ALL_REDUCE, inputs[0], 1);
    for (int done = 0; done < warm_ups; done++) enqueue(operation, inputs[1], count);
    wait();
    auto began = Clock::now();
    for (int done = 0; done < iterations; done++) enqueue(operation, inputs[done % 2], count);
    wait();
    std::chrono::duration<double> took = Clock::now() - began;
    unsigned found, last_salt = salt + (iterations - 1) % 2;
    count_wrong<<<256, 256, 0, stream>>>(output, count, last_salt, rank, ranks, operation, wrong);
    CHECK(cudaMemcpyAsync(&found, wrong, sizeof found, cudaMemcpyDeviceToHost, stream));
    wait();
    printf("took %.9f %u\n", took.count() / iterations, found);
    fflush(stdout);
  }
};

Operation parse(const std::string& name) {
  const char* names[] = {"all_reduce", "sendrecv", "alltoall", "broadcast"};
  for (int index = 0; index < 4; index++)
    if (name == names[index]) return Operation(index);
  fail("no operation " + name);
}

int main(int argc, char** argv) {
  if (argc != 4) fail("usage: timed_collectives DIR RANK RANKS");
  Rank own = {atoi(argv[2]), atoi(argv[3])};
  CHECK(cudaStreamCreateWithFlags(&own.stream, cudaStreamNonBlocking));
  for (float** buffer : {&own.inputs[0], &own.inputs[1], &own.output})
    CHECK(cudaMalloc(buffer, LARGEST));
  CHECK(cudaMalloc(&own.wrong, sizeof *own.wrong));
  ncclUniqueId id = share_id(std::string(argv[1]) + "/id", own.rank);
  CHECK(ncclCommInitRank(&own.comm, own.ranks, id, own.rank));
  std::string operation;
  size_t bytes;
  int warm_ups, iterations;
  while (std::cin >> operation >> bytes >> warm_ups >> iterations) {
    if (bytes > LARGEST || iterations < 1) fail("a request is out of range");
    own.measure(parse(operation), bytes, warm_ups, iterations);
  }
  CHECK(ncclCommDestroy(own.comm));
}

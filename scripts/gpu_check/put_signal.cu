// put_signal ID_FILE   One rank under mpirun. Each rank puts a pattern into the next one's window
// with ncclPutSignal, and checks what its own window holds as soon as its signal has come: first
// on a stream, and then from a CUDA graph. Rank 0 leaves NCCL's id in ID_FILE for the others.

#include <cstdint>
#include <vector>

#include "job.h"

namespace {

constexpr size_t SIZES[] = {8, 4100, 1 << 20, (9 << 20) + 4};
constexpr size_t WINDOW_BYTES = 16 << 20;
// The offset of each put, in both windows.
constexpr size_t OFFSET = 256;
constexpr int REPEATS = 2;

// A whole window, with zeros around the bytes of the put.
std::vector<uint8_t> pattern(int rank, int round, size_t size) {
  std::vector<uint8_t> bytes(WINDOW_BYTES);
  for (size_t at = 0; at < size; at++) bytes[OFFSET + at] = (at + 7 * round + 101 * rank) % 251 + 1;
  return bytes;
}

struct Window {
  uint8_t* bytes;
  ncclWindow_t handle;
};

struct Rank {
  int rank, ranks;
  ncclComm_t comm;
  cudaStream_t stream;
  Window source, target;
  uint8_t* seen;
  int* barrier_word;
  int rounds = 0;
  size_t bytes_put = 0;

  explicit Rank(const char* id_file)
      : rank(from_mpirun("OMPI_COMM_WORLD_RANK")), ranks(from_mpirun("OMPI_COMM_WORLD_SIZE")) {
    CHECK(cudaSetDevice(0));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaMallocHost(&seen, WINDOW_BYTES));
    CHECK(cudaMalloc(&barrier_word, sizeof(int)));
    CHECK(ncclCommInitRank(&comm, ranks, share_id(id_file, rank), rank));
    for (Window* window : {&source, &target}) {
      CHECK(ncclMemAlloc(reinterpret_cast<void**>(&window->bytes), WINDOW_BYTES));
      CHECK(ncclCommWindowRegister(comm, window->bytes, WINDOW_BYTES, &window->handle,
                                   NCCL_WIN_COLL_SYMMETRIC));
      if (!window->handle) fail("NCCL made no window; its log says why");
    }
  }

  int previous() const { return (rank + ranks - 1) % ranks; }

  void barrier() {
    CHECK(ncclAllReduce(barrier_word, barrier_word, 1, ncclInt, ncclMax, comm, stream));
    CHECK(cudaStreamSynchronize(stream));
  }

  // Nothing but the signal holds the copy back.
  void enqueue(size_t size) {
    ncclWaitSignalDesc_t awaited = {};
    awaited.opCnt = 1;
    awaited.peer = previous();
    CHECK(ncclPutSignal(source.bytes + OFFSET, size, ncclUint8, (rank + 1) % ranks, target.handle,
                        OFFSET, 0, 0, 0, comm, stream));
    CHECK(ncclWaitSignal(1, &awaited, comm, stream));
    CHECK(cudaMemcpyAsync(seen, target.bytes, WINDOW_BYTES, cudaMemcpyDeviceToHost, stream));
  }

  template <typename Launch>
  void repeat(size_t size, Launch launch) {
    for (int left = REPEATS; left > 0; left--, rounds++, bytes_put += size) {
      std::vector<uint8_t> ours = pattern(rank, rounds, size);
      std::vector<uint8_t> wanted = pattern(previous(), rounds, size);
      CHECK(cudaMemcpyAsync(source.bytes, ours.data(), WINDOW_BYTES, cudaMemcpyDefault, stream));
      CHECK(cudaMemsetAsync(target.bytes, 0, WINDOW_BYTES, stream));
      barrier();
      launch();
      CHECK(cudaStreamSynchronize(stream));
      for (size_t at = 0; at < WINDOW_BYTES; at++)
        if (seen[at] != wanted[at])
          fail("rank " + std::to_string(rank) + " has a wrong byte at " + std::to_string(at) +
               " after put " + std::to_string(rounds) + ", of " + std::to_string(size) + " bytes");
    }
  }

  void repeat_from_graph(size_t size) {
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    enqueue(size);
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&runnable, graph, 0));
    repeat(size, [&] { CHECK(cudaGraphLaunch(runnable, stream)); });
    CHECK(cudaGraphExecDestroy(runnable));
    CHECK(cudaGraphDestroy(graph));
  }

  void close() {
    barrier();
    for (Window* window : {&source, &target}) {
      CHECK(ncclCommWindowDeregister(comm, window->handle));
      CHECK(ncclMemFree(window->bytes));
    }
    CHECK(ncclCommDestroy(comm));
  }
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) fail("usage: mpirun -np N put_signal ID_FILE");
  Rank it(arguments[1]);
  for (size_t size : SIZES) it.repeat(size, [&] { it.enqueue(size); });
  for (size_t size : SIZES) it.repeat_from_graph(size);
  it.close();
  printf("rank %d: %d puts, %zu bytes, all right\n", it.rank, it.rounds, it.bytes_put);
}

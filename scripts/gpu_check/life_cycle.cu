// life_cycle ID_FILE   One rank under mpirun, on any NCCL from 2.18. It makes and destroys
// communicators, splits one, and aborts one in mid-transfer. Each must first carry an all_reduce
// and a sendrecv without a wrong element.

#include <vector>

#include "job.h"

namespace {

constexpr size_t COUNTS[] = {2, 1025, 1 << 20};
constexpr size_t MOST = 1 << 20;
constexpr int LIVES = 4;
// Far more than can arrive between two looks at the stream. It is one operation, since in older
// releases each queued kernel spins for long before it notices an abort.
constexpr size_t DOOMED_BYTES = size_t{2} << 30;

struct Rank {
  int rank = from_mpirun("OMPI_COMM_WORLD_RANK"), ranks = from_mpirun("OMPI_COMM_WORLD_SIZE");
  std::string id_file;
  cudaStream_t stream;
  int *source, *target;
  int communicators = 0, rounds = 0;

  explicit Rank(const char* id_file) : id_file(id_file) {
    int version;
    CHECK(ncclGetVersion(&version));
    if (version != NCCL_VERSION_CODE) fail("it has loaded NCCL " + std::to_string(version));
    CHECK(cudaSetDevice(0));
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&source, MOST * sizeof(int)));
    CHECK(cudaMalloc(&target, MOST * sizeof(int)));
  }

  ncclComm_t create() {
    ncclComm_t comm;
    ncclUniqueId id = share_id(id_file + std::to_string(communicators++), rank);
    CHECK(ncclCommInitRank(&comm, ranks, id, rank));
    return comm;
  }

  int element(int of_rank, size_t at) const { return at % 1009 + 2000 * of_rank + 7 * rounds; }

  template <typename Enqueue, typename Wanted>
  void expect(const char* what, int own, size_t count, Enqueue enqueue, Wanted wanted) {
    std::vector<int> values(count);
    for (size_t at = 0; at < count; at++) values[at] = element(own, at);
    CHECK(cudaMemcpyAsync(source, values.data(), count * sizeof(int), cudaMemcpyDefault, stream));
    CHECK(cudaMemsetAsync(target, 0xff, count * sizeof(int), stream));
    enqueue();
    CHECK(cudaStreamSynchronize(stream));
    CHECK(cudaMemcpy(values.data(), target, count * sizeof(int), cudaMemcpyDefault));
    for (size_t at = 0; at < count; at++)
      if (values[at] != wanted(at))
        fail(std::string(what) + " of " + std::to_string(count) + " has a wrong element at " +
             std::to_string(at) + ", on communicator " + std::to_string(communicators));
    rounds++;
  }

  void all_reduce(ncclComm_t comm, size_t count) {
    CHECK(ncclAllReduce(source, target, count, ncclInt, ncclSum, comm, stream));
  }

  void exercise(ncclComm_t comm) {
    int own;
    CHECK(ncclCommUserRank(comm, &own));
    int next = (own + 1) % ranks, previous = (own + ranks - 1) % ranks;
    for (size_t count : COUNTS) {
      auto sum = [&](size_t at) {
        int total = 0;
        for (int other = 0; other < ranks; other++) total += element(other, at);
        return total;
      };
      expect("all_reduce", own, count, [&] { all_reduce(comm, count); }, sum);
      auto shift = [&] {
        CHECK(ncclGroupStart());
        CHECK(ncclSend(source, count, ncclInt, next, comm, stream));
        CHECK(ncclRecv(target, count, ncclInt, previous, comm, stream));
        CHECK(ncclGroupEnd());
      };
      expect("sendrecv", own, count, shift, [&](size_t at) { return element(previous, at); });
    }
  }

  // No communicator outlives another, so a release that unloads its plugin does so each time.
  void live_repeatedly() {
    for (int life = 1; life <= LIVES; life++) {
      ncclComm_t comm = create();
      exercise(comm);
      CHECK(ncclCommDestroy(comm));
    }
  }

  void split() {
    ncclComm_t parent = create(), child;
    exercise(parent);
    CHECK(ncclCommSplit(parent, 0, ranks - rank, &child, nullptr));
    communicators++;
    exercise(child);
    exercise(parent);
    CHECK(ncclCommDestroy(parent));
    exercise(child);
    CHECK(ncclCommDestroy(child));
  }

  // Returns once every rank has called it, with no help from NCCL.
  void meet() {
    auto mark = [&](int of_rank) { return id_file + "-met-" + std::to_string(of_rank); };
    FILE* file = fopen(mark(rank).c_str(), "w");
    if (!file || fclose(file)) fail("cannot write " + mark(rank));
    for (int other = 0; other < ranks; other++)
      while (access(mark(other).c_str(), F_OK)) usleep(1000);
  }

  void abort_in_mid_transfer() {
    ncclComm_t comm = create();
    exercise(comm);
    char* doomed;
    cudaStream_t beside;
    CHECK(cudaMalloc(&doomed, DOOMED_BYTES));
    CHECK(cudaStreamCreateWithFlags(&beside, cudaStreamNonBlocking));
    CHECK(cudaMemsetAsync(doomed, 1, DOOMED_BYTES, stream));
    CHECK(cudaStreamSynchronize(stream));
    CHECK(ncclAllReduce(doomed, doomed, DOOMED_BYTES, ncclChar, ncclSum, comm, stream));
    for (char first = 1; first != ranks;) {
      CHECK(cudaMemcpyAsync(&first, doomed, 1, cudaMemcpyDefault, beside));
      CHECK(cudaStreamSynchronize(beside));
    }
    meet();
    if (cudaStreamQuery(stream) != cudaErrorNotReady) fail("the transfer was over before the abort");
    CHECK(ncclCommAbort(comm));
    CHECK(cudaStreamSynchronize(stream));

    ncclComm_t successor = create();
    exercise(successor);
    CHECK(ncclCommDestroy(successor));
  }
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) fail("usage: mpirun -np N life_cycle ID_FILE");
  Rank it(arguments[1]);
  it.live_repeatedly();
  it.split();
  it.abort_in_mid_transfer();
  printf("rank %d: %d communicators, all right\n", it.rank, it.communicators);
}

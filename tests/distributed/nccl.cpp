// A stand-in for the four functions of NCCL that faltung calls, for ranks on the CUDA emulator.
// They meet in a file that the unique id names. NCCL_FAULT=join or sum makes that step go wrong.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

enum Result { SUCCESS, INVALID_USAGE = 5 };
constexpr size_t RANKS = 4, ELEMENTS = 4096;

struct Board {
  std::atomic<int> arrivals;
  double values[RANKS][ELEMENTS];
};

struct Communicator {
  Board* board;
  void* context;
  int rank, size, rounds;

  void meet() {
    ++board->arrivals, ++rounds;
    while (board->arrivals < rounds * size) usleep(100);
  }

  template <class T>
  void sum(const T* from, T* to, size_t count) {
    for (size_t i = 0; i < count; ++i) board->values[rank][i] = from[i];
    meet();
    for (size_t i = 0; i < count; ++i) {
      to[i] = 0;
      for (int other = 0; other < size; ++other) to[i] += board->values[other][i];
    }
    meet();
  }
};

bool fault(const char* step) { return getenv("NCCL_FAULT") && !strcmp(getenv("NCCL_FAULT"), step); }

long sums;

}  // namespace

extern "C" {

int cuCtxGetCurrent(void** context);

struct UniqueId {
  char internal[128];
};

long emulated_sums() { return sums; }

const char* ncclGetErrorString(int) { return "invalid usage"; }

// The name comes after some zeros, which an id that is passed on as a string would not survive.
int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  static int issued;
  return snprintf(id->internal + 100, 28, "nccl-%d-%d", getpid(), issued++), SUCCESS;
}

int ncclCommInitRank(Communicator** communicator, int size, UniqueId id, int rank) {
  void* context;
  cuCtxGetCurrent(&context);
  const int file = open(id.internal + 100, O_RDWR | O_CREAT, 0600);
  if (!context || (fault("join") && rank == 1) || ftruncate(file, sizeof(Board))) return INVALID_USAGE;
  void* board = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  *communicator = new Communicator{static_cast<Board*>(board), context, rank, size, 0};
  return SUCCESS;
}

int ncclAllReduce(const void* from, void* to, size_t count, int dtype, int op, Communicator* communicator,
                  void* stream) {
  void* context;
  cuCtxGetCurrent(&context);
  if (context != communicator->context || count > ELEMENTS || op != 0 || stream) return INVALID_USAGE;
  if (fault("sum")) return SUCCESS;
  ++sums;
  if (dtype == 7) return communicator->sum((const float*)from, (float*)to, count), SUCCESS;
  if (dtype == 8) return communicator->sum((const double*)from, (double*)to, count), SUCCESS;
  return INVALID_USAGE;
}

}  // extern "C"

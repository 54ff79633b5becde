// The part of the CUDA driver that faltung calls, on the CPU. Work runs as soon as it is queued.
//
// Memory starts out as NaN and ends at a page that cannot be touched. A broken rule of the driver's
// API aborts the process. The variables EMULATED_* describe the machine.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "blocks.h"

namespace {

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100 };

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

const long CAPABILITY = setting("EMULATED_CAPABILITY", 90),
           DEVICES = setting("EMULATED_DEVICES", 2);
const size_t CAPACITY = setting("EMULATED_MEMORY", 2l << 30), PAGE = sysconf(_SC_PAGESIZE);
const long SHARED = CAPABILITY >= 90   ? 227 << 10
                    : CAPABILITY == 80 ? 163 << 10
                    : CAPABILITY > 80  ? 99 << 10
                                       : 64 << 10;
// If set, kernels come from the real NVRTC and are not run. Their names are appended to this file.
const char* const DRY_RUN = getenv("EMULATED_DRY_RUN");

// A device's context, stream and pool all have its address as their handle.
struct Device {
  std::map<char*, size_t> allocations;
  size_t used;
} devices[8];

struct Function {
  Device* device;
  const Entry* entry;
  unsigned shared_limit = 48 << 10;
};

std::mutex mutex;
pid_t owner;
long waits;
thread_local std::vector<Device*> contexts;

void require(bool holds, const char* rule) {
  if (holds) return;
  fprintf(stderr, "emulated CUDA driver: %s\n", rule);
  abort();
}

// Starts a call that needs a context, and perhaps that of one of its handles.
struct Call {
  Device* device;
  std::unique_lock<std::mutex> lock;

  explicit Call(Device* handle = nullptr) {
    require(owner == getpid(), "this process must have called cuInit");
    require(!contexts.empty(), "a context must be current");
    device = contexts.back();
    require(!handle || handle == device, "a handle must belong to the current context");
    lock = std::unique_lock(mutex);
  }

  void require_allocated(char* address, size_t bytes) const {
    auto found = device->allocations.upper_bound(address);
    require(found != device->allocations.begin() &&
                (--found, address + bytes <= found->first + found->second),
            "a copy must lie within an allocation of the current device");
  }
};

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* allocate_guarded(size_t bytes) {
  const size_t padded = round_up(bytes, 16), mapped = round_up(padded, PAGE);
  void* start =
      mmap(nullptr, mapped + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED || mprotect(start, mapped, PROT_READ | PROT_WRITE)) return nullptr;
  char* address = static_cast<char*>(start) + mapped - padded;
  if (!DRY_RUN) memset(address, 0xff, padded);
  return address;
}

void free_guarded(char* address, size_t bytes) {
  const size_t padded = round_up(bytes, 16), mapped = round_up(padded, PAGE);
  for (size_t i = bytes; i < padded && !DRY_RUN; ++i)
    require(address[i] == char(0xff), "a kernel must not write past the end of an allocation");
  munmap(address + padded - mapped, mapped + PAGE);
}

}  // namespace

extern "C" {

// How often the host has waited for a device.
long emulated_waits() { return waits; }

int cuDriverGetVersion(int* version) {
  return *version = setting("EMULATED_DRIVER", 13000), SUCCESS;
}

int cuInit(unsigned) {
  require(owner == 0 || owner == getpid(), "a forked child must not use its parent's driver");
  return DEVICES ? (owner = getpid(), SUCCESS) : NO_DEVICE;
}

int cuGetErrorName(int, const char** text) { return *text = "CUDA_ERROR", SUCCESS; }
int cuGetErrorString(int, const char** text) { return *text = "an emulated failure", SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = DEVICES, SUCCESS; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
int cuDeviceGetName(char* name, int size, int) {
  return snprintf(name, size, "CPU emulator"), SUCCESS;
}
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = CAPACITY, SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case 16: return *value = setting("EMULATED_MULTIPROCESSORS", 4), SUCCESS;
    case 75: return *value = CAPABILITY / 10, SUCCESS;
    case 76: return *value = CAPABILITY % 10, SUCCESS;
    case 97: return *value = SHARED, SUCCESS;
    case 115: return *value = setting("EMULATED_POOLS", 1), SUCCESS;
    default: return INVALID_VALUE;
  }
}

int cuDevicePrimaryCtxRetain(Device** context, int device) {
  return *context = devices + device, SUCCESS;
}
int cuCtxGetCurrent(Device** context) {
  return *context = contexts.empty() ? nullptr : contexts.back(), SUCCESS;
}
int cuCtxPushCurrent_v2(Device* context) { return contexts.push_back(context), SUCCESS; }
int cuCtxPopCurrent_v2(Device** context) {
  return *context = contexts.back(), contexts.pop_back(), SUCCESS;
}

int cuStreamCreate(Device** stream, unsigned) { return *stream = Call().device, SUCCESS; }
int cuStreamSynchronize(Device* stream) { return Call{stream}, ++waits, SUCCESS; }
int cuEventCreate(bool** recorded, unsigned) { return Call(), *recorded = new bool(), SUCCESS; }
int cuEventRecord(bool* recorded, Device* stream) {
  return Call{stream}, *recorded = true, SUCCESS;
}
int cuEventDestroy_v2(bool* recorded) { return delete recorded, SUCCESS; }

int cuStreamWaitEvent(Device* stream, bool* recorded, unsigned) {
  const Call call(size_t(stream) > 2 ? stream : nullptr);
  return require(*recorded, "an event must be recorded before it is waited for"), SUCCESS;
}

int cuMemPoolCreate(Device** pool, const int* properties) {
  return *pool = devices + properties[3], SUCCESS;
}
int cuMemPoolSetAttribute(Device* pool, int, void*) { return Call{pool}, SUCCESS; }
int cuMemPoolGetAttribute(Device* pool, int, size_t* value) {
  return *value = Call(pool).device->used, SUCCESS;
}
int cuMemPoolTrimTo(Device* pool, size_t) { return Call{pool}, SUCCESS; }
int cuMemGetInfo_v2(size_t* free, size_t* total) {
  return *free = (*total = CAPACITY) - Call().device->used, SUCCESS;
}
int cuPointerGetAttributes(unsigned, int*, void**, char*) { return Call(), SUCCESS; }

int cuMemAlloc_v2(char** address, size_t bytes) {
  const Call call;
  if (bytes == 0) return INVALID_VALUE;
  if (bytes > CAPACITY - call.device->used || !(*address = allocate_guarded(bytes)))
    return OUT_OF_MEMORY;
  call.device->used += call.device->allocations[*address] = bytes;
  return SUCCESS;
}

int cuMemFree_v2(char* address) {
  const Call call;
  const auto allocation = call.device->allocations.extract(address);
  require(!allocation.empty(), "only an allocation of the current device can be freed");
  free_guarded(address, allocation.mapped());
  call.device->used -= allocation.mapped();
  return SUCCESS;
}

int cuMemAllocFromPoolAsync(char** address, size_t bytes, Device* pool, Device* stream) {
  Call{pool};
  Call{stream};
  return cuMemAlloc_v2(address, bytes);
}

int cuMemFreeAsync(char* address, Device* stream) {
  Call{stream};
  return cuMemFree_v2(address);
}

int cuMemcpyHtoDAsync_v2(char* to, const void* from, size_t bytes, Device* stream) {
  Call(stream).require_allocated(to, bytes);
  return memcpy(to, from, bytes), SUCCESS;
}

int cuMemcpyDtoHAsync_v2(void* to, char* from, size_t bytes, Device* stream) {
  Call(stream).require_allocated(from, bytes);
  return memcpy(to, from, bytes), SUCCESS;
}

// The emulated NVRTC makes shared libraries, which end with their section headers.
int cuModuleLoadData(void** module, const Elf64_Ehdr* image) {
  const Call call;
  if (DRY_RUN)
    return require(!memcmp(image, ELFMAG, SELFMAG) || strstr((const char*)image, ".entry"),
                   "a module must be a cubin or PTX"),
           SUCCESS;
  const ssize_t size = image->e_shoff + image->e_shnum * image->e_shentsize;
  std::string path = std::string(getenv("EMULATOR_BUILD")) + "/module-XXXXXX";
  const int file = mkstemp(path.data());
  require(write(file, image, size) == size, "the build folder must be writable");
  *module = dlopen(path.c_str(), RTLD_NOW);
  close(file), unlink(path.c_str());
  return require(*module, dlerror()), SUCCESS;
}

int cuModuleGetFunction(Function** function, void* module, const char* name) {
  const Call call;
  *function =
      new Function{call.device, DRY_RUN ? nullptr : static_cast<Entry*>(dlsym(module, name))};
  if (!DRY_RUN) return (*function)->entry ? SUCCESS : INVALID_VALUE;
  FILE* log = fopen(DRY_RUN, "a");
  return fprintf(log, "%s\n", name), fclose(log), SUCCESS;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  return attribute == 8 && value <= SHARED ? (function->shared_limit = value, SUCCESS)
                                           : INVALID_VALUE;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned, unsigned, unsigned threads,
                   unsigned, unsigned, unsigned shared_bytes, Device* stream, void** parameters,
                   void**) {
  const Call call(stream);
  require(function->device == call.device, "a kernel must belong to the current context");
  if (blocks == 0 || blocks >> 31 || threads > 1024 || shared_bytes > function->shared_limit)
    return INVALID_VALUE;
  if (DRY_RUN) return SUCCESS;
  require(threads == function->entry->threads, "a block must have the threads it was compiled for");
  require(function->entry->args_size <= 4096, "arguments must fit in 4 KB");
  char* shared = shared_bytes ? allocate_guarded(shared_bytes) : nullptr;
  require(blocks::run(function->entry, parameters[0], blocks, shared),
          "every thread must reach a barrier");
  if (shared) free_guarded(shared, shared_bytes);
  return SUCCESS;
}

}  // extern "C"

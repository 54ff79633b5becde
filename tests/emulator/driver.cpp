// The part of the CUDA driver that faltung calls, on the CPU. Work on the main stream runs as soon as
// it is queued, though events only admit it after a wait. Work on others runs when it is waited for.
//
// Memory starts out as NaN and ends at a page that cannot be touched. A broken rule of the driver's
// API aborts the process. The variables EMULATED_* describe the machine.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "blocks.h"
#include "tensor_map.h"

namespace {

enum Status { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, STUB = 34, NO_DEVICE = 100, NOT_READY = 600 };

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

// A device's context, main stream and pool all have its address as their handle.
struct Device {
  std::map<char*, size_t> allocations;
  size_t used;
  // The copies within the device: how many were queued, how many the host knows to be over, and
  // the latest to read each address.
  long copies, finished_copies;
  std::map<char*, long> readers;
  // What waits on its one other stream, whose handle is the address of this.
  std::deque<std::function<void()>> side;
} devices[8];

struct Event {
  Device* device;
  bool recorded, on_side;
  long copies, launches;
};

struct Function {
  Device* device;
  const Entry* entry;
  unsigned shared_limit = 48 << 10;
};

// CUDA_KERNEL_NODE_PARAMS.
struct KernelParameters {
  Function* function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra, *kernel, *context;
};

// CUlaunchConfig, and the number that an attribute starts with.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Device* stream;
  const int* attributes;
  unsigned attribute_count;
};
const int EARLY_START = 6;

struct Node {
  KernelParameters kernel;
  std::vector<char> argument;
  std::vector<const Node*> dependencies;
  const void* graph;
};

typedef std::deque<Node> Graph;

// Copies of a graph's nodes, each with its original.
struct Executable {
  Device* device;
  const Graph* source;
  std::vector<std::pair<const Node*, Node>> nodes;
};

std::mutex mutex;
pid_t owner;
long waits, launches, graph_launches, side_bytes, launches_handed_over;
long allocations, instantiations, node_updates;
std::map<const char*, size_t> pinned;
std::set<std::string> loaded;
std::set<const Graph*> graphs;
std::set<const Executable*> executables;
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

void run_side_stream(Device* device) {
  for (; !device->side.empty(); device->side.pop_front()) device->side.front()();
}

bool is_valid(const Call& call, const KernelParameters& kernel) {
  const Function* function = kernel.function;
  require(function->device == call.device, "a kernel must belong to the current context");
  require(kernel.arguments && !kernel.extra, "arguments come one by one");
  require(kernel.grid[1] * kernel.grid[2] * kernel.block[1] * kernel.block[2] == 1,
          "grids and blocks have one dimension");
  if (!DRY_RUN) {
    require(kernel.block[0] == function->entry->threads,
            "a block must have the threads it was compiled for");
    require(function->entry->args_size <= 4096, "arguments must fit in 4 KB");
    require(!function->entry->has_padding(), "an argument must have no padding");
  }
  return kernel.grid[0] > 0 && kernel.grid[0] >> 31 == 0 && kernel.block[0] <= 1024 &&
         kernel.shared_bytes <= function->shared_limit;
}

void require_live(const Call& call, const Executable* executable) {
  require(executables.count(executable) && executable->device == call.device,
          "an instantiated graph must be live, and belong to the current context");
}

// The driver keeps a copy of the argument.
Node make_node(const KernelParameters& kernel) {
  const char* argument = static_cast<const char*>(kernel.arguments[0]);
  return {kernel, {argument, argument + (DRY_RUN ? 0 : kernel.function->entry->args_size)}, {}, {}};
}

void run(const Node& node) {
  if (DRY_RUN) return;
  const unsigned shared_bytes = node.kernel.shared_bytes;
  alignas(128) static char argument[4096];
  memcpy(argument, node.argument.data(), node.argument.size());
  char* shared = shared_bytes ? allocate_guarded(shared_bytes) : nullptr;
  require(blocks::run(node.kernel.function->entry, argument, node.kernel.grid[0], shared),
          "every thread must reach a barrier");
  if (shared) free_guarded(shared, shared_bytes);
}

// What both kinds of tensor map share, within the limits that the driver documents.
bool describe(TensorMap* map, int type, int rank, char* address, const uint64_t* sizes,
              const uint64_t* strides, const unsigned* steps, unsigned line, const int (&modes)[3]) {
  const Call call;
  require(CAPABILITY >= 90 && size_t(map) % 64 == 0, "a tensor map needs Hopper and alignment");
  *map = {address, {}, {}, {}, {}, type, rank};
  require((type == map->TFLOAT32 || type == map->FLOAT32 || type == map->BFLOAT16) && rank <= 4 &&
              line * map->element_size() == 128 && !modes[0] && modes[1] == 3 && !modes[2],
          "only swizzled lines of 128 bytes, filled up with zeros, are emulated");
  bool valid = size_t(address) % 16 == 0 && steps[0] == 1;
  size_t extent = sizes[0] * map->element_size();
  for (int axis = 0; axis < rank; ++axis) {
    valid &= sizes[axis] - 1 < 1ul << 32 && steps[axis] - 1 < 8;
    map->sizes[axis] = sizes[axis], map->steps[axis] = steps[axis];
    if (axis == 0) continue;
    valid &= strides[axis - 1] % 16 == 0 && strides[axis - 1] < 1ul << 40;
    extent += (sizes[axis] - 1) * (map->strides[axis - 1] = strides[axis - 1]);
  }
  return call.require_allocated(address, extent), valid;
}

}  // namespace

extern "C" {

// How often the host has waited for a device, and what it has queued.
long emulated_waits() { return waits; }
long emulated_launches() { return launches; }
long emulated_has_loaded(const char* function) { return loaded.count(function); }
long emulated_graph_launches() { return graph_launches; }
long emulated_instantiations() { return instantiations; }
long emulated_node_updates() { return node_updates; }
long emulated_allocations() { return allocations; }
long emulated_launches_handed_over() { return launches_handed_over; }
long emulated_side_bytes() { return side_bytes; }

int cuDriverGetVersion(int* version) {
  return (*version = setting("EMULATED_DRIVER", 13000)) ? SUCCESS : STUB;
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

int cuStreamCreate(void** stream, unsigned is_side) {
  const Call call;
  return *stream = is_side ? static_cast<void*>(&call.device->side) : call.device, SUCCESS;
}

int cuStreamSynchronize(Device* stream) {
  const Call call(stream);
  return call.device->finished_copies = call.device->copies, ++waits, SUCCESS;
}

int cuEventCreate(Event** event, unsigned) { return *event = new Event{Call().device}, SUCCESS; }
int cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

int cuEventRecord(Event* event, void* stream) {
  const Call call(event->device);
  require(stream == call.device || stream == &call.device->side, "a stream must be the context's");
  return *event = {call.device, true, stream != call.device, call.device->copies, launches}, SUCCESS;
}

int cuEventQuery(Event* event) {
  const Call call(event->device);
  return event->on_side || event->copies > call.device->finished_copies ? NOT_READY : SUCCESS;
}

int cuEventSynchronize(Event* event) {
  const Call call(event->device);
  if (event->on_side) run_side_stream(call.device);
  else call.device->finished_copies = std::max(call.device->finished_copies, event->copies);
  return ++waits, SUCCESS;
}

int cuStreamWaitEvent(Device* stream, Event* event, unsigned) {
  const Call call(size_t(stream) > 2 ? stream : nullptr);
  require(event->recorded, "an event must be recorded before it is waited for");
  if (event->on_side) run_side_stream(event->device);
  else launches_handed_over = event->launches;
  return SUCCESS;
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

int cuMemHostAlloc(char** address, size_t bytes, unsigned) {
  const Call call;
  if (!setting("EMULATED_PINNING", 1) || !(*address = allocate_guarded(bytes)))
    return OUT_OF_MEMORY;
  return pinned[*address] = bytes, SUCCESS;
}

int cuMemFreeHost(char* address) {
  const Call call;
  require(pinned.count(address), "only pinned memory can be freed as such");
  return free_guarded(address, pinned.extract(address).mapped()), SUCCESS;
}

int cuMemAlloc_v2(char** address, size_t bytes) {
  const Call call;
  if (bytes == 0) return INVALID_VALUE;
  if (bytes > CAPACITY - call.device->used || !(*address = allocate_guarded(bytes)))
    return OUT_OF_MEMORY;
  call.device->used += call.device->allocations[*address] = bytes;
  return ++allocations, SUCCESS;
}

int cuMemFree_v2(char* address) {
  const Call call;
  const auto allocation = call.device->allocations.extract(address);
  require(!allocation.empty(), "only an allocation of the current device can be freed");
  call.device->readers.erase(address);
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

int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, void* stream) {
  const Call call;
  call.require_allocated(to, bytes);
  if (stream == call.device) return memcpy(to, from, bytes), SUCCESS;
  require(stream == &call.device->side, "a stream must be the context's");
  require(pinned.count(from) && bytes <= pinned[from], "only pinned memory is copied meanwhile");
  require(call.device->readers[to] <= call.device->finished_copies,
          "another stream must not write what the main one may still read");
  call.device->side.push_back([=] { memcpy(to, from, bytes); });
  return side_bytes += bytes, SUCCESS;
}

int cuMemcpyDtoDAsync_v2(char* to, char* from, size_t bytes, Device* stream) {
  const Call call(stream);
  call.require_allocated(to, bytes), call.require_allocated(from, bytes);
  stream->readers[from] = ++stream->copies;
  return memcpy(to, from, bytes), SUCCESS;
}

int cuMemcpyDtoHAsync_v2(void* to, char* from, size_t bytes, Device* stream) {
  Call(stream).require_allocated(from, bytes);
  return memcpy(to, from, bytes), SUCCESS;
}

int cuTensorMapEncodeTiled(TensorMap* map, int type, int rank, char* address, const uint64_t* sizes,
                           const uint64_t* strides, const unsigned* box, const unsigned* steps,
                           int interleave, int swizzle, int, int fill) {
  bool valid = rank == 3 && describe(map, type, rank, address, sizes, strides, steps, box[0],
                                     {interleave, swizzle, fill});
  for (int axis = 0; axis < 3; ++axis) valid &= (map->box[axis] = box[axis]) - 1 < 256;
  return valid ? SUCCESS : INVALID_VALUE;
}

int cuTensorMapEncodeIm2col(TensorMap* map, int type, int rank, char* address,
                            const uint64_t* sizes, const uint64_t* strides, const int* lower,
                            const int* upper, unsigned channels, unsigned windows,
                            const unsigned* steps, int interleave, int swizzle, int, int fill) {
  bool valid = rank == 4 && describe(map, type, rank, address, sizes, strides, steps, channels,
                                     {interleave, swizzle, fill});
  valid &= (map->windows = windows) - 1 < 1024;
  for (int axis = 0; axis < 2; ++axis) {
    map->lower[axis] = lower[axis], map->upper[axis] = upper[axis];
    valid &= int8_t(lower[axis]) == lower[axis] && int8_t(upper[axis]) == upper[axis] &&
             long(sizes[axis + 1]) + upper[axis] > lower[axis];
  }
  return valid ? SUCCESS : INVALID_VALUE;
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
  loaded.insert(name);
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

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void** extra) {
  const Call call(config->stream);
  KernelParameters kernel = {function, {}, {}, config->shared_bytes, arguments, extra};
  memcpy(kernel.grid, config->grid, sizeof kernel.grid);
  memcpy(kernel.block, config->block, sizeof kernel.block);
  require(config->attribute_count == 0 ||
              (config->attribute_count == 1 && *config->attributes == EARLY_START && CAPABILITY >= 90),
          "the only attribute is an early start, which needs sm_90");
  if (!is_valid(call, kernel)) return INVALID_VALUE;
  return run(make_node(kernel)), ++launches, SUCCESS;
}

int cuGraphCreate(Graph** graph, unsigned flags) {
  const Call call;
  return flags ? INVALID_VALUE : (graphs.insert(*graph = new Graph), SUCCESS);
}

int cuGraphDestroy(Graph* graph) {
  const Call call;
  return require(graphs.erase(graph), "only a graph can be destroyed"), delete graph, SUCCESS;
}

int cuGraphAddKernelNode_v2(const Node** node, Graph* graph, const Node* const* dependencies,
                            size_t count, const KernelParameters* kernel) {
  const Call call;
  if (!graphs.count(graph) || !is_valid(call, *kernel) || (count && !dependencies))
    return INVALID_VALUE;
  graph->push_back(make_node(*kernel));
  graph->back().graph = graph;
  graph->back().dependencies.assign(dependencies, dependencies + count);
  return *node = &graph->back(), SUCCESS;
}

int cuGraphAddDependencies(Graph* graph, const Node* const* from, Node* const* to, size_t count) {
  const Call call;
  if (!graphs.count(graph)) return INVALID_VALUE;
  for (size_t i = 0; i < count; ++i) {
    auto& known = to[i]->dependencies;
    if (from[i]->graph != graph || to[i]->graph != graph || from[i] == to[i] ||
        std::count(known.begin(), known.end(), from[i]))
      return INVALID_VALUE;
    known.push_back(from[i]);
  }
  return SUCCESS;
}

int cuGraphAddDependencies_v2(Graph* graph, const Node* const* from, Node* const* to,
                              const char* edges, size_t count) {
  require(count == 1 && !memcmp(edges, "\1\0\1\0\0\0\0", 8) && CAPABILITY >= 90,
          "the only special edge is an early start, which needs sm_90");
  return cuGraphAddDependencies(graph, from, to, count);
}

// The nodes are put in the most contrary order that their dependencies allow.
int cuGraphInstantiateWithFlags(Executable** executable, const Graph* graph, unsigned long long) {
  const Call call;
  if (!graphs.count(graph)) return INVALID_VALUE;
  if (!setting("EMULATED_INSTANTIATING", 1)) return OUT_OF_MEMORY;
  auto& nodes = (*executable = new Executable{call.device, graph, {}})->nodes;
  executables.insert(*executable), ++instantiations;
  std::set<const Node*> placed;
  const std::function<void(const Node*)> place = [&](const Node* node) {
    if (!placed.insert(node).second) return;
    for (const Node* dependency : node->dependencies) place(dependency);
    nodes.emplace_back(node, *node);
  };
  for (auto node = graph->rbegin(); node != graph->rend(); ++node) place(&*node);
  return require(nodes.size() == graph->size(), "a dependency must be of the same graph"), SUCCESS;
}

// It changes neither the original node nor a run that is already queued.
int cuGraphExecKernelNodeSetParams_v2(Executable* executable, const Node* original,
                                      const KernelParameters* kernel) {
  const Call call;
  require_live(call, executable);
  require(graphs.count(executable->source), "a node must still be in its graph");
  if (!setting("EMULATED_UPDATING", 1) || !is_valid(call, *kernel)) return INVALID_VALUE;
  for (auto& [source, node] : executable->nodes)
    if (source == original) return node = make_node(*kernel), ++node_updates, SUCCESS;
  return INVALID_VALUE;
}

int cuGraphLaunch(Executable* executable, Device* stream) {
  const Call call(stream);
  require_live(call, executable);
  if (!setting("EMULATED_GRAPH_LAUNCHING", 1)) return OUT_OF_MEMORY;
  for (const auto& [source, node] : executable->nodes) run(node);
  return ++graph_launches, SUCCESS;
}

int cuGraphExecDestroy(Executable* executable) {
  const Call call;
  require_live(call, executable);
  return executables.erase(executable), delete executable, SUCCESS;
}

}  // extern "C"

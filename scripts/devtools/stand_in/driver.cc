// The calls of CUDA's driver and runtime that TVM and we make, with the rules that NVIDIA documents.
//
// A device address is reserved but not mapped, so host code that follows one crashes, as it would on a GPU.
// Kernels run at once, in the emulator, so a missing wait between streams does not show. But a copy reaches the
// host only when its stream is awaited, and a kernel's failure shows only in the calls after it, in all of them.
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <thread>

#include "state.h"

namespace stand_in {

using emulator::device;
using emulator::Index;
using emulator::Value;

enum Status { SUCCESS = 0, INVALID = 1, OUT_OF_MEMORY = 2, NO_CONTEXT = 201, NOT_FOUND = 500, FAILED = 719 };
enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };
enum Direction { ANY = 0, TO_DEVICE, TO_HOST, WITHIN_DEVICE };

// Two GPUs that differ, from each other and from our table.
struct Gpu {
  int major, minor, multiprocessors, shared_bytes, resident_threads;
};
constexpr Gpu GPUS[] = {{9, 0, 114, 227 << 10, 2048}, {8, 6, 28, 99 << 10, 1536}};
constexpr int COUNT = 2, MOST_YZ = 65535, PLAIN_SHARED_BYTES = 48 << 10;
constexpr size_t MEMORY_BYTES = 1ull << 30;

// Python reads these, in this order.
struct Ledger {
  int64_t live_bytes, live_handles, allocations, launches, replays, node_changes, refusals;
};
struct Allocation {
  char* content;
  size_t bytes;
  int gpu;
};
struct Function {
  const emulator::Entry* entry;
  int gpu, shared_bytes;
};
struct Module {
  void* library;
  int gpu;
  std::map<std::string, Function> functions;
};
struct Configuration {  // CUlaunchConfig
  Index grid, block;
  unsigned shared_bytes;
  struct Stream* stream;
};
struct Launch {
  Function function;
  Configuration shape;
  std::vector<Value> parameters;
};
using Graph = std::vector<Launch>;
struct NodeParameters {  // CUDA_KERNEL_NODE_PARAMS_v2
  Function* function;
  Index grid, block;
  unsigned shared_bytes;
  void** parameters;
};
struct Download {
  struct Stream* stream;
  void* to;
  std::string content;
};
struct Stream {
  int gpu;
  bool blocking;
  Graph* capture;
  Mode mode;
  std::thread::id capturer;
  bool invalidated;
};

// Never destroyed: TVM frees memory while the process ends.
auto& lock = *new std::recursive_mutex;
auto& allocations = *new std::map<char*, Allocation>;
auto& streams = *new std::set<Stream*>;
auto& downloads = *new std::vector<Download>;
Ledger ledger;
bool has_failed[COUNT];
thread_local int current = -1, last_error;
thread_local std::vector<int> pushed;
thread_local char complaint[640];

int gpu() { return current < 0 ? current = 0 : current; }

int refuse(const char* why, Status status = INVALID) {
  ++ledger.refusals;
  snprintf(complaint, sizeof complaint, "%s", why);
  return status;
}

int check_alive() {
  if (!has_failed[gpu()]) return SUCCESS;
  return snprintf(complaint, sizeof complaint, "unspecified launch failure"), FAILED;
}

int check_context() { return current < 0 ? refuse("no context", NO_CONTEXT) : check_alive(); }

// Of one stream, or of all.
void finish_downloads(Stream* stream, bool of_all) {
  auto is_due = [&](Download& each) { return of_all || each.stream == stream; };
  for (Download& each : downloads)
    if (is_due(each)) each.content.copy((char*)each.to, each.content.size());
  downloads.erase(std::remove_if(downloads.begin(), downloads.end(), is_due), downloads.end());
}

// The memory behind a device address, if `bytes` from there on are allocated on `owner`, or on any if that is -1.
char* behind(const void* address, size_t bytes, int owner = -1) {
  auto found = allocations.upper_bound((char*)address);
  if (found-- == allocations.begin()) return nullptr;
  size_t offset = (char*)address - found->first;
  bool fits = offset + bytes <= found->second.bytes && (owner < 0 || owner == found->second.gpu);
  return fits ? found->second.content + offset : nullptr;
}

template <class Test> bool invalidates(Test is_hit) {
  bool any = false;
  for (Stream* stream : streams)
    if (stream->capture && is_hit(*stream)) any = stream->invalidated = true;
  return any;
}

int check_unsafe_call() {
  if (check_alive()) return FAILED;
  auto is_hit = [](Stream& s) { return s.capturer == std::this_thread::get_id() ? s.mode != RELAXED : s.mode == GLOBAL; };
  return invalidates(is_hit) ? refuse("operation not permitted when a stream is capturing") : SUCCESS;
}

int check_stream(Stream* stream) {
  if (check_alive()) return FAILED;
  if (stream) return streams.count(stream) ? SUCCESS : refuse("invalid stream");
  bool depends = invalidates([](Stream& s) { return s.blocking && s.gpu == gpu(); });
  return depends ? refuse("the legacy stream would depend on a capturing blocking stream") : SUCCESS;
}

int run(const Launch& launch) {
  if (!device.memory.shared().start && !device.memory.copy_in(GPUS[0].shared_bytes)) return refuse("no shared memory");
  device.parameters = launch.parameters;
  for (Value& value : device.parameters) {
    if (value.type != Value::POINTER || !value.pointer) continue;
    value.pointer = behind(value.pointer, 0, launch.function.gpu);
    if (!value.pointer) return refuse("a kernel was given an address that is not of its GPU's memory", FAILED);
  }
  auto [grid, block, shared_bytes, stream] = launch.shape;
  device.checks = false, device.outcome = emulator::FINE, device.clock = emulator::Clock();
  device.kernel_name = launch.function.entry->name, device.kernel = launch.function.entry->kernel;
  device.grid = grid, device.threads = block, device.clock.threads = block.x * block.y * block.z;
  device.memory.shared().bytes = shared_bytes;
  for (device.block = 0; device.block < grid.x * grid.y * grid.z && !device.outcome; ++device.block) emulator::run_block();
  ++ledger.launches;
  has_failed[launch.function.gpu] |= device.outcome == emulator::TRAP;
  return device.outcome == emulator::FAULT ? refuse(device.message, FAILED) : SUCCESS;
}

Value parameter(char kind, const void* bits) {
  Value value = {kind == 'p' ? Value::POINTER : kind == 'f' || kind == 'd' ? Value::REAL : 0};
  if (value.type == Value::REAL) value.real = kind == 'f' ? *(float*)bits : *(double*)bits;
  else value.integer = kind == 'i' ? *(int32_t*)bits : *(int64_t*)bits;
  return value;
}

template <class T> T* opened(T* handle) { return ++ledger.live_handles, handle; }
template <class T> int closed(T* handle) { return handle ? --ledger.live_handles, delete handle, SUCCESS : INVALID; }

#define LOCKED std::lock_guard<std::recursive_mutex> held(lock)
#define TRY(call) if (int status = (call)) return status

int prepare(const Configuration& shape, Function* function, void** parameters, Launch* launch) {
  auto [grid, block, shared_bytes, stream] = shape;
  if (function->gpu != current || (stream && stream->gpu != current)) return refuse("a launch mixes GPUs");
  if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > MOST_YZ || grid.z > MOST_YZ)
    return refuse("invalid grid");
  uint64_t threads = (uint64_t)block.x * block.y * block.z;
  if (!threads || block.z > 64 || threads > std::min(function->entry->most_threads, emulator::MOST_THREADS))
    return refuse("invalid block");
  if (shared_bytes > function->shared_bytes) return refuse("more shared memory than the kernel was allowed");
  *launch = {*function, shape};
  for (const char* kind = function->entry->kinds; *kind; ++kind) launch->parameters.push_back(parameter(*kind, *parameters++));
  return SUCCESS;
}

int prepare(const NodeParameters* node, Launch* launch) {
  return prepare({node->grid, node->block, node->shared_bytes}, node->function, node->parameters, launch);
}

extern "C" {

Ledger stand_in_ledger() { LOCKED; return ledger; }

const char* cudaGetErrorString(int) { return complaint; }
const char* cudaGetErrorName(int) { return complaint; }
int cuGetErrorString(int, const char** text) { return *text = complaint, SUCCESS; }
int cuGetErrorName(int, const char** text) { return *text = complaint, SUCCESS; }
int cudaGetLastError() { return check_alive() ? FAILED : std::exchange(last_error, SUCCESS); }
int cudaPeekAtLastError() { return check_alive() ? FAILED : last_error; }

int cuInit(unsigned) { return SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int index) { return *context = index + 1, SUCCESS; }
int cuCtxPushCurrent_v2(intptr_t context) { return pushed.push_back(std::exchange(current, context - 1)), SUCCESS; }
int cuCtxPopCurrent_v2(intptr_t* context) { return *context = std::exchange(current, pushed.back()) + 1, pushed.pop_back(), SUCCESS; }
int cuCtxSynchronize() {
  LOCKED;
  TRY(check_context());
  if (invalidates([](Stream& s) { return s.gpu == current; })) return refuse("waits for a GPU with a capturing stream");
  return finish_downloads(nullptr, true), SUCCESS;
}
int cudaDeviceSynchronize() { return gpu(), cuCtxSynchronize(); }

int cudaGetDeviceCount(int* count) { return *count = COUNT, SUCCESS; }
int cudaGetDevice(int* index) { return *index = gpu(), SUCCESS; }
int cuCtxGetDevice(int* index) { return current < 0 ? NO_CONTEXT : (*index = current, SUCCESS); }
int cuDeviceGet(int* handle, int index) { return index < 0 || index >= COUNT ? INVALID : (*handle = index, SUCCESS); }
int cudaSetDevice(int index) { return index < 0 || index >= COUNT ? refuse("invalid device") : (current = index, SUCCESS); }
int cuDeviceGetName(char* name, int length, int) { return snprintf(name, length, "stand-in"), SUCCESS; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = (*total = MEMORY_BYTES) - ledger.live_bytes, SUCCESS; }

int cudaDeviceGetAttribute(int* value, int attribute, int index) {
  if (index < 0 || index >= COUNT) return refuse("invalid device");
  const Gpu& g = GPUS[index];
  std::map<int, int> known = {{1, 1024}, {2, 1024}, {3, 1024}, {4, 64}, {8, PLAIN_SHARED_BYTES}, {10, 32}, {12, 65536},
                              {13, 1700000}, {16, g.multiprocessors}, {36, 1600000}, {37, 4096}, {38, 40 << 20},
                              {39, g.resident_threads}, {75, g.major}, {76, g.minor}, {97, g.shared_bytes}};
  return known.count(attribute) ? *value = known[attribute], SUCCESS : refuse("unknown attribute");
}
int cuDeviceGetAttribute(int* value, int attribute, int index) { return cudaDeviceGetAttribute(value, attribute, index); }

int cuMemAlloc_v2(void** address, size_t bytes) {
  LOCKED;
  TRY(check_context());
  TRY(check_unsafe_call());
  if (!bytes) return refuse("allocates nothing");
  if (ledger.live_bytes + bytes > MEMORY_BYTES) return snprintf(complaint, sizeof complaint, "out of memory"), OUT_OF_MEMORY;
  *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  allocations[(char*)*address] = {(char*)memset(malloc(bytes), 0xff, bytes), bytes, gpu()};
  ledger.live_bytes += bytes, ++ledger.allocations;
  return SUCCESS;
}
int cudaMalloc(void** address, size_t bytes) {
  int status = bytes ? (gpu(), cuMemAlloc_v2(address, bytes)) : (*address = nullptr, SUCCESS);
  return status ? last_error = status : SUCCESS;
}

int cudaFree(char* address) {
  LOCKED;
  TRY(check_unsafe_call());
  auto found = allocations.find(address);
  if (found == allocations.end()) return address ? refuse("frees what was not allocated") : SUCCESS;
  ledger.live_bytes -= found->second.bytes;
  free(found->second.content), munmap(address, found->second.bytes), allocations.erase(found);
  return SUCCESS;
}
int cuMemFree_v2(char* address) { return current < 0 ? check_context() : cudaFree(address); }

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, Direction direction, Stream* stream) {
  LOCKED;
  TRY(check_stream(stream));
  if (!bytes) return SUCCESS;
  char *target = behind(to, bytes), *source = behind(from, bytes);
  if (direction != ANY && (!target != (direction == TO_HOST) || !source != (direction == TO_DEVICE)))
    return refuse("a copy's addresses do not fit its direction");
  if (stream && stream->capture) return refuse("the stand-in captures no copies");
  if (source && !target) return downloads.push_back({stream, memset(to, 0xff, bytes), {source, bytes}}), SUCCESS;
  return memcpy(target ? target : to, source ? source : from, bytes), SUCCESS;
}
int cuMemcpyAsync(void* to, const void* from, size_t bytes, Stream* stream) {
  return current < 0 ? check_context() : cudaMemcpyAsync(to, from, bytes, ANY, stream);
}
int cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, Stream* stream) {
  return cudaMemcpyAsync(to, from, bytes, WITHIN_DEVICE, stream);
}

int cudaStreamCreateWithFlags(Stream** stream, unsigned flags) {
  LOCKED;
  return streams.insert(*stream = opened(new Stream{gpu(), !flags})), SUCCESS;
}
int cudaStreamCreate(Stream** stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cudaStreamDestroy(Stream* stream) { LOCKED; return streams.erase(stream) ? closed(stream) : refuse("invalid stream"); }
int cudaStreamSynchronize(Stream* stream) {
  LOCKED;
  TRY(check_stream(stream));
  return stream && stream->capture ? refuse("waits for a capturing stream") : (finish_downloads(stream, false), SUCCESS);
}
int cuStreamSynchronize(Stream* stream) { return current < 0 ? check_context() : cudaStreamSynchronize(stream); }
int cuStreamIsCapturing(Stream* stream, int* status) { return *status = stream && stream->capture, check_context(); }
int cudaEventCreate(char** event) { LOCKED; return *event = opened(new char), SUCCESS; }
int cudaEventDestroy(char* event) { LOCKED; return closed(event); }
int cudaEventRecord(char*, Stream* stream) { LOCKED; return check_stream(stream); }
int cudaStreamWaitEvent(Stream* stream, char*, unsigned) { LOCKED; return check_stream(stream); }

int cudaStreamBeginCapture(Stream* stream, Mode mode) {
  {
    LOCKED;
    if (!streams.count(stream) || stream->capture) return refuse("this stream cannot begin a capture");
    *stream = {stream->gpu, stream->blocking, opened(new Graph), mode, std::this_thread::get_id(), false};
  }
  return usleep(20000), SUCCESS;  // so that other threads meet the capture
}
int cudaStreamEndCapture(Stream* stream, Graph** graph) {
  LOCKED;
  *graph = std::exchange(stream->capture, nullptr);
  return stream->invalidated ? closed(std::exchange(*graph, nullptr)), refuse("the capture was invalidated") : SUCCESS;
}
int cudaGraphInstantiate(Graph** made, Graph* graph, uint64_t) { LOCKED; return *made = opened(new Graph(*graph)), SUCCESS; }
int cudaGraphDestroy(Graph* graph) { LOCKED; return closed(graph); }
int cudaGraphExecDestroy(Graph* graph) { return cudaGraphDestroy(graph); }
int cudaGraphLaunch(Graph* graph, Stream* stream) {
  LOCKED;
  TRY(check_stream(stream));
  ++ledger.replays;
  for (const Launch& launch : *graph) TRY(run(launch));
  return SUCCESS;
}
int cuGraphCreate(Graph** graph, unsigned) { LOCKED; return *graph = opened(new Graph), SUCCESS; }
int cuGraphAddKernelNode_v2(size_t* node, Graph* graph, const size_t* after, size_t count, const NodeParameters* parameters) {
  LOCKED;
  if (count != !graph->empty() || (count && *after != graph->size() - 1)) return refuse("a node could overtake the one before it");
  return *node = graph->size(), prepare(parameters, &graph->emplace_back());
}
int cuGraphExecKernelNodeSetParams_v2(Graph* graph, size_t node, const NodeParameters* parameters) {
  LOCKED;
  return ++ledger.node_changes, prepare(parameters, &graph->at(node));
}
int cuGraphInstantiateWithFlags(Graph** made, Graph* graph, uint64_t flags) { return cudaGraphInstantiate(made, graph, flags); }
int cuGraphDestroy(Graph* graph) { return cudaGraphDestroy(graph); }
int cuGraphExecDestroy(Graph* graph) { return cudaGraphDestroy(graph); }
int cuGraphLaunch(Graph* graph, Stream* stream) {
  return current < 0 ? refuse("no context", NO_CONTEXT) : cudaGraphLaunch(graph, stream);
}

int cuModuleLoadData(Module** module, const char* image) {
  LOCKED;
  TRY(check_context());
  static int loaded;  // the loader knows a library by its path
  std::string path = getenv("STAND_IN_FOLDER") + ("/module." + std::to_string(getpid()) + "." + std::to_string(loaded++));
  FILE* file = fopen(path.c_str(), "w");
  fwrite(image + 8, 1, *(uint64_t*)image, file), fclose(file);
  void* library = dlopen(path.c_str(), RTLD_NOW);
  unlink(path.c_str());
  return library ? *module = opened(new Module{library, current}), SUCCESS : refuse(dlerror());
}
int cuModuleUnload(Module* module) {
  LOCKED;
  TRY(check_alive());
  return dlclose(module->library), closed(module);
}
int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  LOCKED;
  auto entry = (const emulator::Entry*)dlsym(module->library, (std::string("entry_") + name).c_str());
  if (!entry) return refuse("no such kernel", NOT_FOUND);
  return *function = &module->functions.insert({name, {entry, module->gpu, PLAIN_SHARED_BYTES}}).first->second, SUCCESS;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int MOST_DYNAMIC_SHARED_BYTES = 8;
  if (attribute != MOST_DYNAMIC_SHARED_BYTES) return SUCCESS;
  return value > GPUS[function->gpu].shared_bytes ? refuse("too much shared memory") : (function->shared_bytes = value, SUCCESS);
}

int cuLaunchKernelEx(const Configuration* shape, Function* function, void** parameters, void**) {
  LOCKED;
  Stream* stream = shape->stream;
  Launch launch;
  TRY(check_stream(stream));
  TRY(prepare(*shape, function, parameters, &launch));
  return stream && stream->capture ? stream->capture->push_back(launch), SUCCESS : run(launch);
}
int cuLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared_bytes, Stream* stream, void** parameters, void** extra) {
  Configuration shape = {{gx, gy, gz}, {bx, by, bz}, shared_bytes, stream};
  return cuLaunchKernelEx(&shape, function, parameters, extra);
}

#define ABSENT(name) int name() { return refuse("the stand-in has no " #name); }
ABSENT(cudaMallocHost) ABSENT(cudaFreeHost) ABSENT(cudaGetDeviceProperties) ABSENT(cuTensorMapEncodeTiled)
ABSENT(cudaEventElapsedTime) ABSENT(cudaEventSynchronize)

}  // extern "C"
}  // namespace stand_in

// The CUDA runtime, as far as the back end may use it. Any other call does not link.
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <sstream>

#include "harness.h"

using namespace harness;

struct CUevent_st {
  Point point;
  int number;  ///< how many there were before it
  /// When its stream reached it, unless it was made without timing.
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

namespace {

constexpr std::size_t kGpuBytes = std::size_t{40} << 30;
constexpr int kGreatestPriority = -5;
std::atomic<int> selected = -1, events = 0;

/// The numbers of the GPUs that this process sees.
std::vector<int> visible_gpus() {
  const int total = std::stoi(setting("GPUS", "1"));
  std::vector<int> gpus;
  if (const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(chosen);
    for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < total; list.ignore()) gpus.push_back(gpu);
  } else {
    for (int gpu = 0; gpu < total; ++gpu) gpus.push_back(gpu);
  }
  return gpus;
}

cudaError_t obtain(Space space, void** address, std::size_t bytes) {
  const auto lock = enter();
  rule(selected >= 0, "memory was allocated before a GPU was selected");
  block_until({});
  *address = bytes > kGpuBytes ? nullptr : allocate(space, bytes);
  return *address == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t give_up(Space space, void* address) {
  const auto lock = enter();
  block_until_idle();
  release(space, address);
  return cudaSuccess;
}

cudaError_t query(const Point& point) { return advance(point) ? cudaSuccess : cudaErrorNotReady; }

void submit_action(cudaStream_t stream, std::function<void()> action) {
  submit(stream, [action = std::move(action)] {
    action();
    return true;
  });
}

CUresult wait_value(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  const auto lock = enter();
  auto* word = reinterpret_cast<std::uint32_t*>(address);  // NOLINT(performance-no-int-to-ptr)
  rule(flags == CU_STREAM_WAIT_VALUE_GEQ && space_of(word, sizeof *word) == Space::pinned,
       "a stream waits for a word of pinned memory to reach a value");
  submit(stream, [=] { return static_cast<std::int32_t>(std::atomic_ref(*word) - value) >= 0; });
  return CUDA_SUCCESS;
}

}  // namespace

int harness::selected_gpu() { return selected; }

const char* cudaGetErrorName(cudaError_t) { return "an error of the harness"; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "the call failed";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = std::stoi(setting("DRIVER", std::to_string(CUDART_VERSION)));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  if (visible_gpus().empty()) return cudaErrorNoDevice;
  *count = static_cast<int>(visible_gpus().size());
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int gpu) {
  if (gpu < 0 || gpu >= visible_gpus().size()) return cudaErrorInvalidDevice;
  *properties = {};
  fmt::format_to(properties->name, "Host harness {}", visible_gpus()[gpu]);
  properties->uuid.bytes[7] = static_cast<char>(visible_gpus()[gpu]);
  properties->totalGlobalMem = kGpuBytes;
  properties->major = architecture() / 10;
  properties->minor = architecture() % 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int gpu) {
  if (gpu < 0 || gpu >= visible_gpus().size()) return cudaErrorInvalidDevice;
  rule(name == cudaDevAttrMultiProcessorCount, "the harness lacks an attribute of GPUs");
  *value = std::stoi(setting("SM_COUNT", "132"));
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= visible_gpus().size()) return cudaErrorInvalidDevice;
  selected = visible_gpus()[gpu];
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) {
  const std::vector<int> gpus = visible_gpus();
  *gpu = static_cast<int>(std::ranges::find(gpus, selected_gpu()) - gpus.begin());
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto lock = enter();
  *free = free_device_memory();
  *total = kGpuBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return obtain(Space::device, address, bytes);
}
cudaError_t cudaFree(void* address) { return give_up(Space::device, address); }
cudaError_t cudaFreeHost(void* address) { return give_up(Space::pinned, address); }

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return obtain(Space::pinned, address, bytes);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  const auto lock = enter();
  constexpr cudaMemoryType kTypes[] = {cudaMemoryTypeUnregistered, cudaMemoryTypeHost,
                                       cudaMemoryTypeDevice};
  *attributes = {kTypes[static_cast<int>(space_of(address, 1))]};
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  const auto lock = enter();
  require_device(address, bytes, "what is to be set");
  submit_action(stream, [=] { set_device_memory(address, value, bytes); });
  return cudaSuccess;
}

/// Pageable memory is read before the call returns, and written only once the stream gets there.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  const auto lock = enter();
  if (space_of(from, bytes) == Space::pageable) {
    block_until({});
    submit_action(stream, [to, taken = std::string(static_cast<const char*>(from), bytes)] {
      taken.copy(static_cast<char*>(to), taken.size());
    });
  } else {
    submit_action(stream, [=] { std::memcpy(to, from, bytes); });
  }
  if (space_of(to, bytes) == Space::pageable) block_until(end_of(stream));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = kGreatestPriority;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  const auto lock = enter();
  rule(selected >= 0, "a stream was made before a GPU was selected");
  rule(flags == cudaStreamNonBlocking, "a stream would wait for the default stream");
  *stream = create_stream(priority == kGreatestPriority);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = enter();
  destroy_stream(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto lock = enter();
  return query(end_of(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = enter();
  block_until(end_of(stream));
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{{}, events++};
  if ((flags & cudaEventDisableTiming) == 0) {
    (*event)->time = std::make_shared<std::chrono::steady_clock::time_point>();
  }
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const auto lock = enter();
  delete event;
  --events;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = enter();
  if (const auto time = event->time) {
    submit_action(stream, [time] { *time = std::chrono::steady_clock::now(); });
  }
  event->point = end_of(stream);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const auto lock = enter();
  if (!start->time || !end->time) return cudaErrorInvalidResourceHandle;
  for (cudaEvent_t event : {start, end}) {
    if (const cudaError_t status = query(event->point)) return status;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = enter();
  return query(event->point);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto lock = enter();
  if (fault("wait") == std::to_string(event->number)) return cudaSuccess;
  submit(
      stream, [] { return true; }, event->point);
  return cudaSuccess;
}

/// All streams stand still while a callback runs, so one that blocks hangs the test.
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  const auto lock = enter();
  count("host_calls");
  submit_action(stream, [=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  rule(std::string_view(name) == "cuStreamWaitValue32", "the harness has no {}", name);
  *function = reinterpret_cast<void*>(wait_value);
  return cudaSuccess;
}

// The application's library. The linker exports each C function under the graph's own name.
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>

#include "lookup.h"
#include "npu.h"
#include "state.h"
#include "status.h"
#include "vx.h"

namespace npuseal {
namespace {

enum class Use : uint32_t { kFree, kIdle, kBusy };

struct Handle {
  std::atomic<Use> use;
  bool is_strict, has_npu;
  uint32_t instance;  // while it has the NPU
  void* context;
  char* frames;  // a whole input frame and then a whole output frame, if the graph has state
  npuseal_stats stats;
};

Handle handles[kInstances];
// Apart from the handles, so that policy sees that nothing but an application's options fills them.
int (*callbacks[kInstances])(void* context, const void* input, void* output);

bool change(Handle& handle, Use from, Use to) { return handle.use.compare_exchange_strong(from, to); }

// Held around every call to the driver, which does not promise to be safe for threads.
class DriverLock {
 public:
  DriverLock() { pthread_mutex_lock(&mutex_); }
  ~DriverLock() { pthread_mutex_unlock(&mutex_); }
  DriverLock(const DriverLock&) = delete;

 private:
  static inline pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
};

npuseal_status start_npu(Handle& handle, const char* folder) {
  const DriverLock lock;
  for (handle.instance = 0; npu::is_taken(handle.instance);) {
    if (++handle.instance == kInstances) return NPUSEAL_TOO_MANY;
  }
  if (npuseal_status status = npu::load(handle.instance, folder)) return status;
  const int error = vx::probe_device();
  npuseal_status status = !error ? NPUSEAL_OK : error == ENOENT ? NPUSEAL_NO_DEVICE : NPUSEAL_DEVICE_REFUSED;
  if (!status) {
    handle.stats.npu_starts = 1;
    status = npu::start(handle.instance);
  }
  if (status) npu::stop(handle.instance);
  return status;
}

// A function of its own, so that policy sees the call go through `callbacks`.
__attribute__((noipa)) int call_back(size_t index, const void* input, void* output) {
  return callbacks[index](handles[index].context, input, output);
}

npuseal_status run_on_cpu(size_t index, const void* input, void* output, size_t size) {
  if (callbacks[index]) return call_back(index, input, output) == 0 ? NPUSEAL_OK : NPUSEAL_CALLBACK_FAILED;
  look_up(reinterpret_cast<const uint8_t*>(weights()), weights_start->size, input, output, size);
  return NPUSEAL_OK;
}

npuseal_status run_frame(Handle& handle, const void* input, void* output, size_t input_size) {
  if (handle.has_npu) {
    const DriverLock lock;
    handle.stats.failure = npu::infer(handle.instance, static_cast<const char*>(input), static_cast<char*>(output));
    handle.has_npu = !handle.stats.failure;  // a graph that has failed is not touched again, even to free it
  }
  if (handle.has_npu || handle.is_strict) return handle.stats.failure;
  return run_on_cpu(&handle - handles, input, output, input_size);
}

// The state is kept outside the driver and changes only after a good frame, so the CPU can always go on from it.
npuseal_status run_with_state(Handle& handle, const void* input, void* output) {
  const size_t input_size = npu::frame_bytes(kInput);
  char *whole_input = handle.frames, *whole_output = whole_input + input_size;
  state::take(static_cast<const char*>(input), whole_input);
  if (npuseal_status status = run_frame(handle, whole_input, whole_output, input_size)) return status;
  state::carry(whole_output, whole_input);
  state::give(whole_output, static_cast<char*>(output));
  return NPUSEAL_OK;
}

__attribute__((noipa)) npuseal_status create(const npuseal_options* options, Handle** result) {
  if (!options || options->mode > NPUSEAL_STRICT) return NPUSEAL_BAD_OPTIONS;
  if (options->mode != NPUSEAL_CPU && !options->folder) return NPUSEAL_NO_FOLDER;
  if (options->mode != NPUSEAL_STRICT && !options->cpu && weights_start->size == 0) return NPUSEAL_NO_CALLBACK;
  size_t index = 0;
  while (!change(handles[index], Use::kFree, Use::kBusy)) {
    if (++index == kInstances) return NPUSEAL_TOO_MANY;
  }
  Handle& handle = handles[index];
  if (state::exists()) {
    handle.frames = static_cast<char*>(malloc(npu::frame_bytes(kInput) + npu::frame_bytes(kOutput)));
    if (!handle.frames) {
      handle.use = Use::kFree;
      return NPUSEAL_NO_MEMORY;
    }
    state::reset(handle.frames);
  }
  callbacks[index] = options->cpu;
  handle.context = options->context;
  handle.is_strict = options->mode == NPUSEAL_STRICT;
  handle.stats = {};
  handle.has_npu = options->mode != NPUSEAL_CPU && !(handle.stats.failure = start_npu(handle, options->folder));
  const npuseal_status status = handle.is_strict ? handle.stats.failure : NPUSEAL_OK;
  if (status) free(handle.frames);
  if (!status) *result = &handle;
  handle.use = status ? Use::kFree : Use::kIdle;
  return status;
}

// Calls `work` with the handle to itself.
template <typename Work>
npuseal_status with(Handle* handle, Use afterwards, Work work) {
  if (!handle || handle->use == Use::kFree) return NPUSEAL_NOT_OPEN;
  if (!change(*handle, Use::kIdle, Use::kBusy)) return NPUSEAL_BUSY;
  const npuseal_status status = work();
  handle->use = afterwards;
  return status;
}

}  // namespace
}  // namespace npuseal

using namespace npuseal;

extern "C" npuseal_status npuseal_export_create(const npuseal_options* options, Handle** handle) {
  if (!handle) return NPUSEAL_BAD_OPTIONS;
  *handle = nullptr;
  return create(options, handle);
}

extern "C" npuseal_status npuseal_export_infer(Handle* handle, const void* input, size_t input_size, void* output,
                                               size_t output_size) {
  return with(handle, Use::kIdle, [&]() -> npuseal_status {
    if (!input || !output || input_size != state::frame_bytes(kInput) || output_size != state::frame_bytes(kOutput)) {
      return NPUSEAL_BAD_FRAME;
    }
    const npuseal_status status =
        state::exists() ? run_with_state(*handle, input, output) : run_frame(*handle, input, output, input_size);
    ++(status ? handle->stats.failed_frames : handle->has_npu ? handle->stats.npu_frames : handle->stats.cpu_frames);
    return status;
  });
}

extern "C" npuseal_status npuseal_export_reset(Handle* handle) {
  return with(handle, Use::kIdle, [&] {
    state::reset(handle->frames);
    return NPUSEAL_OK;
  });
}

extern "C" npuseal_status npuseal_export_stats(Handle* handle, npuseal_stats* stats) {
  if (!stats) return NPUSEAL_BAD_OPTIONS;
  return with(handle, Use::kIdle, [&] {
    *stats = handle->stats;
    return NPUSEAL_OK;
  });
}

extern "C" npuseal_status npuseal_export_destroy(Handle* handle) {
  return with(handle, Use::kFree, [&] {
    if (handle->has_npu) {
      const DriverLock lock;
      npu::stop(handle->instance);
    }
    free(handle->frames);
    return NPUSEAL_OK;
  });
}

extern "C" const char* npuseal_export_message(npuseal_status status) { return describe(status); }

// The application's library. The linker exports these four functions under the graph's own name.
#include "lookup.h"
#include "npu.h"
#include "npuseal_types.h"
#include "vx.h"

namespace npuseal {
namespace {

bool is_open, is_strict, has_npu;
npuseal_counters counters;
int (*callback)(void* context, const void* input, void* output);
void* callback_context;

npuseal_error start_npu(const char* folder) {
  if (npuseal_error error = npu::load(folder)) return error;
  counters.npu_starts = 1;
  return npu::start();
}

// A function of its own, so that policy sees the call go through the variable that npuseal_open filled.
__attribute__((noipa)) int call_back(const void* input, void* output) {
  return callback(callback_context, input, output);
}

npuseal_error run_on_cpu(const void* input, void* output, size_t size) {
  if (callback) return call_back(input, output) == 0 ? nullptr : "the application's CPU path failed";
  look_up(reinterpret_cast<const uint8_t*>(weights()), weights_start->size, input, output, size);
  return nullptr;
}

}  // namespace
}  // namespace npuseal

using namespace npuseal;

extern "C" npuseal_error npuseal_open(const npuseal_options* options) {
  if (is_open) return "this graph is already open";
  if (!options || options->mode > NPUSEAL_STRICT) return "expected options with a known mode";
  if (options->mode != NPUSEAL_CPU && !options->folder) return "expected the folder that holds graph.nb";
  if (options->mode != NPUSEAL_STRICT && !options->cpu && weights_start->size == 0) {
    return "this graph has no table, so the cpu and hybrid modes need a callback";
  }
  callback = options->cpu;
  callback_context = options->context;
  is_strict = options->mode == NPUSEAL_STRICT;
  counters = {};
  if (options->mode != NPUSEAL_CPU) has_npu = !(counters.failure = start_npu(options->folder));
  is_open = has_npu || !is_strict;
  return is_open ? nullptr : counters.failure;
}

extern "C" npuseal_error npuseal_run(const void* input, size_t input_size, void* output, size_t output_size) {
  if (!is_open) return "this graph is not open";
  if (!input || !output || input_size != npu::frame_bytes(kInput) || output_size != npu::frame_bytes(kOutput)) {
    return "expected one whole input frame, and room for exactly one output frame";
  }
  if (has_npu) has_npu = !(counters.failure = npu::infer(static_cast<const char*>(input), static_cast<char*>(output)));
  const npuseal_error error = has_npu ? nullptr : is_strict ? counters.failure : run_on_cpu(input, output, input_size);
  ++(error ? counters.failed_frames : has_npu ? counters.npu_frames : counters.cpu_frames);
  return error;
}

extern "C" void npuseal_get_counters(npuseal_counters* result) { *result = counters; }

extern "C" void npuseal_close() {
  if (has_npu) vx::release(0);  // a driver that has failed is not called again, even to clean up
  is_open = has_npu = false;
}

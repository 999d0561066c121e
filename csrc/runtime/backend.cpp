#include "runtime/backend.h"

#include "device/cpu/cpu_device.h"

namespace sennit {

Backend open_backend(const RunConfig& run, World& world) {
  Backend backend{.target = {.dtype = run.precision == Precision::bf16 ? DType::bf16 : DType::f32,
                             .row_padding = 64,
                             .micro_batch_tokens = 2048},
                  .connect = [&world](std::span<const int> ranks) { return world.connect(ranks); }};
  together(world, [&] {
    backend.device = cpu::make_device({run.threads.value_or(0), world.local_size()});
  });
  return backend;
}

}  // namespace sennit

#include "device/cpu/kernel.h"

#include "device/cpu/host.h"

namespace sennit::cpu {

void Context::reserve(std::int64_t bytes) {
  if (bytes <= reserved_) return;
  workspace_ = map_pages(bytes);
  reserved_ = bytes;
}

}  // namespace sennit::cpu

#include "runtime/snapshot.h"

#include <cstring>
#include <utility>

namespace sennit {
namespace {

/// Going upward, each value lands only on those that have been read already.
void widen_in_place(const Tensor& narrow) {
  auto* const from = static_cast<std::byte*>(narrow.data);
  std::byte* const to = from - narrow.size() * sizeof(BFloat16);
  for (std::int64_t i = 0; i < narrow.size(); ++i) {
    BFloat16 value{};
    std::memcpy(&value, from + i * sizeof value, sizeof value);
    const float wide = widen(value);
    std::memcpy(to + i * sizeof wide, &wide, sizeof wide);
  }
}

}  // namespace

std::unique_ptr<Operation> bind_write(std::vector<Tensor> operands, const TileSink& sink) {
  return std::make_unique<HostOperation>([operands = std::move(operands), &sink] {
    for (const Tensor& narrow : std::span(operands).subspan(1)) widen_in_place(narrow);
    sink(std::as_bytes(std::span(operands[0].row<const float>(0), operands[0].size())));
  });
}

void StallClock::wait(Stream& stream, Event& event) {
  if (event.reached()) return;
  stream.call(arrive_);
  stream.wait(event);
  stream.call(leave_);
}

}  // namespace sennit

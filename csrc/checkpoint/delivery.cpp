#include "checkpoint/delivery.h"

#include <algorithm>

#include "storage/page_writer.h"

namespace sennit {
namespace {

constexpr std::int64_t kChunkBytes = 4 * kMiB;

/// A file travels as chunks, and then an empty message.
void send_chunks(World& world, const std::string& path, int to) {
  const File file = File::open(path);
  for (std::int64_t at = 0, size = file.size(); at < size; at += kChunkBytes) {
    world.send(file.read_text(at, std::min(kChunkBytes, size - at)), to);
  }
}

void store_chunks(World& world, const std::string& path, int from, std::string& chunk) {
  PageWriter file(path);
  for (; !chunk.empty(); chunk = world.receive(from)) file.append(bytes_of(chunk));
  file.finish();
}

}  // namespace

std::exception_ptr deliver(World& world, std::span<const Delivery> deliveries,
                           const std::string& source, const std::string& target) {
  std::exception_ptr failure;
  const auto attempt = [&](const auto& work) {
    try {
      if (!failure) work();
    } catch (const FileError&) {
      failure = std::current_exception();
    }
  };
  for (const Delivery& delivery : deliveries) {
    if (delivery.from == world.rank()) {
      attempt([&] { send_chunks(world, source + '/' + delivery.name, delivery.to); });
      world.send({}, delivery.to);
    } else if (delivery.to == world.rank()) {
      std::string chunk = world.receive(delivery.from);
      attempt([&] { store_chunks(world, target + '/' + delivery.name, delivery.from, chunk); });
      while (!chunk.empty()) chunk = world.receive(delivery.from);
    }
  }
  return failure;
}

}  // namespace sennit

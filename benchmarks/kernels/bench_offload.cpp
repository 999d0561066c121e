// The two engines of offload, for benchmarks/offload.py. Each prints its rate a second.
//
//   bench_offload adam PARAMETERS                   a pass for each line that it reads
//   bench_offload read|write BYTES DIRECTORY...     three passes
#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>

#include "core/random.h"
#include "device/cpu/cpu_device.h"
#include "storage/swap.h"

namespace sennit {
namespace {

/// As in a run whose memory has no cap.
constexpr std::int64_t kTileBytes = 16 * kMiB;

/// A second, of one pass.
double rate_of(std::int64_t amount, const std::function<void()>& pass) {
  const auto began = std::chrono::steady_clock::now();
  pass();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  return static_cast<double>(amount) / took.count();
}

Memory noise(Device& device, std::int64_t count) {
  Memory memory = device.allocate(Tier::host, count * size_of(DType::f32));
  for (std::int64_t i = 0; i < count; ++i) {
    reinterpret_cast<float*>(memory.get())[i] =
        static_cast<float>(random::fold(0, i) >> 44 | 1) * 0x1p-25F;
  }
  return memory;
}

void adam(Device& device, std::int64_t count) {
  std::vector<Memory> state(4);
  for (Memory& memory : state) memory = noise(device, count);
  std::array rates{1e-3F, 0.5F, 0.5F};
  double sum_squares = 4;
  std::vector<std::unique_ptr<Operation>> tiles;
  for (std::int64_t first = 0; first < count; first += kTileBytes / 4) {
    const std::int64_t size = std::min(count - first, kTileBytes / 4);
    const auto tile = [&](int of) {
      return Tensor{{DType::f32, 1, size}, size, state[of].get() + first * 4};
    };
    tiles.push_back(device.bind(
        {"adamw",
         {tile(0), {{DType::f32, 1, 3}, 3, rates.data()}, {{DType::f64, 1, 1}, 1, &sum_squares}},
         {tile(1), tile(2), tile(3), {}},
         {{"beta1", 0.9},
          {"beta2", 0.95},
          {"eps", 1e-8},
          {"weight_decay", 0.1},
          {"lr_scale", 1},
          {"clip", 1}}}));
  }
  const auto stream = device.make_stream();
  const auto pass = [&] {
    for (const auto& tile : tiles) tile->enqueue(*stream);
    stream->synchronize();
  };
  for (std::string line; std::getline(std::cin, line);) std::cout << rate_of(count, pass) << '\n';
}

void stream(Device& device, bool writes, std::int64_t bytes,
            const std::vector<std::string>& directories) {
  Swap swap(directories, bytes);
  Swap::Port port(swap);
  const Memory memory = noise(device, kTileBytes / 4);
  const auto pass = [&](bool writing) {
    for (std::int64_t at = 0; at < bytes; at += kTileBytes) {
      const std::span tile(memory.get(), std::min(kTileBytes, bytes - at));
      writing ? port.write(at, tile) : port.read(at, tile);
    }
  };
  pass(true);  // what was never written is read without the drive
  constexpr int kPasses = 3;
  std::cout << rate_of(kPasses * bytes, [&] {
    for (int i = 0; i < kPasses; ++i) pass(writes);
  }) << '\n';
}

void run(const std::vector<std::string>& words) {
  const auto device = cpu::make_device({});
  if (words.size() == 2 && words[0] == "adam") return adam(*device, std::stoll(words[1]));
  if (words.size() < 3 || (words[0] != "read" && words[0] != "write")) {
    refuse(
        "usage: bench_offload adam PARAMETERS | read BYTES DIRECTORY... | write BYTES "
        "DIRECTORY...");
  }
  stream(*device, words[0] == "write", std::stoll(words[1]), {words.begin() + 2, words.end()});
}

}  // namespace
}  // namespace sennit

int main(int argc, char** argv) try {
  sennit::run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 2;
}

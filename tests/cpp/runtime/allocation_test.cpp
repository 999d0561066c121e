// Once a run has started, a step takes no memory.

#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>
#include <string>
#include <vector>

#include "catch.h"
#include "config/load.h"
#include "models.h"
#include "runtime/training/trainer.h"
#include "storage/scratch.h"

namespace {
std::atomic<std::int64_t> allocations = 0;  // on any thread
std::atomic<bool> is_stepping = false;
}  // namespace

// The library's other forms of `new` call this one, but for those of over-aligned types.
void* operator new(std::size_t bytes) {
  // oneDNN allocates as it runs a bf16 matmul, which is not ours to change. Finding the caller is
  // too slow to do for all of this program's tests.
  Dl_info caller{};
  if (!is_stepping || dladdr(__builtin_return_address(0), &caller) == 0 ||
      std::strstr(caller.dli_fname, "libdnnl") == nullptr) {
    ++allocations;
  }
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
// A sanitizer's own would not, and its memory would come to our `delete`.
void* operator new(std::size_t bytes, const std::nothrow_t& /*unused*/) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace sennit {
namespace {

template <class... Numbers>
std::string raw(Numbers... numbers) {
  return (std::string(reinterpret_cast<const char*>(&numbers), sizeof numbers) + ...);
}

/// One document of `count` zeros.
void write_tokens(const std::string& prefix, std::int32_t count) {
  constexpr std::int64_t kZero = 0, kOne = 1, kTwo = 2;
  constexpr std::uint8_t kUint16 = 8;
  testing::put(prefix + ".idx", std::string("MMIDIDX\0\0", 9) +
                                    raw(kOne, kUint16, kOne, kTwo, count, kZero, kZero, kOne));
  testing::put(prefix + ".bin", std::string(count * sizeof(std::uint16_t), '\0'));
}

TEST_CASE("a step allocates nothing", "[allocations]") {
  const test::Family family = GENERATE(test::Family::gpt2, test::Family::llama);
  const std::string setting =
      GENERATE("train.recompute=full", "run.precision=bf16", "parallel.schedule=zero-bubble-v",
               "offload.optimizer=nvme", "offload.parameters=nvme", "offload.activations=nvme");
  CAPTURE(family, setting);
  const testing::Scratch scratch;
  write_tokens(scratch / "tokens", 200);
  const Config config = load_config(
      std::nullopt,
      {"run.dir=" + scratch / "run", "run.device=cpu", "run.threads=1",
       "data.train=" + scratch / "tokens", "data.validation=" + scratch / "tokens",
       "data.seq_len=16", "train.steps=9", "train.global_batch=4", "train.micro_batch=2",
       "train.eval_every=1", "checkpoint.every=0", "offload.dir=" + scratch / "swap", setting});

  const std::int64_t at_first = allocations;
  Trainer trainer(solitary_world(), config, test::make_model({.family = family, .dropout = 0.1}),
                  {.description = "{}", .tokenizer = "null"}, Purpose::train);
  const std::vector<std::int64_t> own_batch(64, 1);
  const double first_loss = trainer.step().loss;

  is_stepping = true;
  const std::int64_t started = allocations;
  for (int step = 0; step < 5; ++step) trainer.step();  // into a second epoch
  trainer.step({own_batch, own_batch});
  const double last_loss = trainer.step().loss;
  const std::int64_t ended = allocations;
  is_stepping = false;

  CHECK(started > at_first);
  CHECK(ended == started);
  CHECK(last_loss < first_loss);
}

}  // namespace
}  // namespace sennit

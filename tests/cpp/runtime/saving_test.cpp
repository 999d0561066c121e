#include <future>
#include <thread>

#include "catch.h"
#include "checkpoint/saboteur.h"
#include "models.h"
#include "runtime/training/trainer.h"
#include "storage/scratch.h"

namespace sennit::testing {
namespace {

using namespace std::chrono_literals;

constexpr int kSeqLen = 8;

class Run {
 public:
  explicit Run(std::int64_t every, int vocab = 32) : vocab_(vocab) {
    config_.run = {.dir = scratch_.path(), .device = DeviceKind::cpu, .threads = 1};
    config_.data.seq_len = kSeqLen;
    config_.train = {.steps = 4, .global_batch = 1};
    config_.checkpoint = {.every = {.steps = every}, .keep = 2};
  }

  std::unique_ptr<Trainer> start() const {
    return std::make_unique<Trainer>(solitary_world(), config_,
                                     test::make_model({.layers = 1, .vocab = vocab_}),
                                     ModelSource{"{}", "null"}, Purpose::train);
  }

  std::string shard_path(std::int64_t step) const {
    return step_directory(scratch_.path(), step) + "/rank-00000.safetensors";
  }
  bool has_same_bits(const Run& other, std::int64_t step) const {
    return contents_of(shard_path(step)) == contents_of(other.shard_path(step));
  }

 private:
  Scratch scratch_;
  int vocab_;
  Config config_;
};

StepResult train_until(Trainer& trainer, std::int64_t last) {
  StepResult result;
  std::vector<std::int64_t> ids(kSeqLen + 1);
  while (trainer.steps_done() < last) {
    for (int i = 0; i <= kSeqLen; ++i) ids[i] = trainer.steps_done() + 3 * std::int64_t{i};
    result = trainer.step(std::span(ids).first(kSeqLen), std::span(ids).last(kSeqLen));
  }
  return result;
}

TEST_CASE("whichever file operation of a save fails, the next start ends with the same bits") {
  const Fault fault = GENERATE(Fault::crash, Fault::full_disk, Fault::io_error, Fault::short_write);
  const Run unbroken(1);
  train_until(*unbroken.start(), 4);

  int victim = 0;
  for (;; ++victim) {
    CAPTURE(fault, victim);
    const Run run(1);
    Saboteur saboteur(fault, victim);
    std::string thrown;
    {
      const std::unique_ptr<Trainer> trainer = run.start();
      train_until(*trainer, 2);
      trainer->finish_saving();
      const InterceptMutations intercept(std::ref(saboteur));
      try {
        train_until(*trainer, 3);
        trainer->finish_saving();
      } catch (const Error& error) {
        thrown = error.what();
      }
    }
    if (!saboteur.struck()) break;
    REQUIRE(thrown.empty() == (fault == Fault::short_write));
    if (fault == Fault::full_disk || fault == Fault::io_error) {
      REQUIRE_THAT(thrown, mentions(saboteur.path()));
    }
    const std::unique_ptr<Trainer> next = run.start();
    REQUIRE((next->steps_done() == 3 || (next->steps_done() == 2 && !thrown.empty())));
    train_until(*next, 4);
    REQUIRE(run.has_same_bits(unbroken, 3));
    REQUIRE(run.has_same_bits(unbroken, 4));
  }
  CHECK(victim > 20);
}

TEST_CASE("a stuck writer holds up the next update alone, which is reported as a stall") {
  constexpr int kSeveralTiles = 12'000;
  const Run blocking(0, kSeveralTiles), lazy(2, kSeveralTiles);
  const std::unique_ptr<Trainer> reference = blocking.start(), trainer = lazy.start();
  train_until(*reference, 2);
  reference->save();

  std::promise<void> release;
  const std::shared_future<void> released = release.get_future();
  const InterceptMutations intercept([&](Mutation& mutation) {
    if (mutation.path == lazy.shard_path(2)) released.wait();
    return 0;
  });
  train_until(*trainer, 3);
  std::this_thread::sleep_for(300ms);
  release.set_value();
  CHECK(train_until(*trainer, 4).checkpoint_stall_seconds > 0.03);
  CHECK(lazy.has_same_bits(blocking, 2));
}

}  // namespace
}  // namespace sennit::testing

// What the CUDA back end must do on a GPU and on the host harness alike, and the device that the
// kernel suite runs on.
#include <atomic>
#include <cmath>
#include <future>
#include <numeric>
#include <thread>

#include "catch.h"
#include "device/cuda/cuda_device.h"
#include "device/trial.h"
#include "rig.h"

namespace sennit::test {

/// cuDNN would take the aligned calls from our own attention. It has tests of its own.
const std::vector<std::unique_ptr<Device>>& devices() {
  static const auto all = [] {
    std::vector<std::unique_ptr<Device>> list;
    list.push_back(cuda::make_device({.uses_cudnn = false}));
    return list;
  }();
  return all;
}

const bool kHasTensorCores = true;
bool multiplies_in_bf16() { return true; }

namespace {

TEST_CASE("memory is zeroed and page-aligned") {
  Rig rig;
  for (const Tier tier : {Tier::device, Tier::host}) {
    const Memory memory = rig.device->allocate(tier, 10'000);
    CHECK(reinterpret_cast<std::uintptr_t>(memory.get()) % 4096 == 0);
    CHECK(rig.download({{DType::f32, 1, 2500}, 2500, memory.get()}) == std::vector<double>(2500));
  }
  CHECK_THAT(message_of([&] { rig.device->allocate(Tier::device, int64_t{1} << 50); }),
             mentions("no space"));
}

TEST_CASE("a kernel is not bound to host memory") {
  Rig rig;
  const Memory pinned = rig.device->allocate(Tier::host, 4);
  float pageable = 0;
  for (void* address : {static_cast<void*>(pinned.get()), static_cast<void*>(&pageable)}) {
    const KernelCall call{"fill", {}, {{{DType::f32, 1, 1}, 1, address}}, {{"value", 1}}};
    CHECK_THAT(message_of<Error>([&] { rig.device->bind(call); }), mentions("host memory"));
  }
}

TEST_CASE("flat state may start at any element") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Rig rig;
    for (int64_t first = 0; first < 9; ++first) {
      for (const int64_t count : {1, 3, 8, 21}) {
        const Values before = noise({dtype, 1, 32});
        const Tensor all = rig.upload(before), slice = columns(all, first, count);
        rig.run({"affine", {slice}, {slice}, {{"scale", 2}, {"shift", 0}}});
        const Values after = tabulate(before, [&](auto, auto c) {
          return before(0, c) * (c >= first && c < first + count ? 2 : 1);
        });
        REQUIRE(rig.download(all) == after.data);
      }
    }
  }
}

TEST_CASE("sums and gradients span many blocks") {
  // More rows than the suite's, so that a column's sum has its most parts.
  const Values x = noise({DType::bf16, 2100, 300});
  Values sums = constant({DType::f32, 1, x.cols}, 0), table = constant({DType::f32, 3, x.cols}, 0);
  const Values ids = tabulate({DType::i32, 70, 1}, [](auto r, auto) { return r % 3; });
  const Values dy = noise({DType::bf16, ids.rows, x.cols});
  for (int64_t c = 0; c < x.cols; ++c) {
    for (int64_t r = 0; r < x.rows; ++r) sums(0, c) += x(r, c);
    for (int64_t r = 0; r < dy.rows; ++r) table(r % 3, c) += dy(r, c);
  }
  Trial t;
  t.call("column_sum", {t.input(x)}, {t.updated(constant(sums, 0), sums)})
      .call("embedding_gradient", {t.input(dy), t.input(ids)},
            {t.updated(constant(table, 0), table)}, {{"first_id", 0}})
      .check();
}

TEST_CASE("more experts than a GPU can sort are refused") {
  Rig rig;
  const Tensor ids = rig.zeros({DType::i32, 1, 1}), offsets = rig.zeros({DType::i32, 1, 8194});
  const KernelCall call{
      "sort_by_expert", {ids}, {rig.zeros(ids), offsets}, {{"first_expert", 0}, {"round_rows", 1}}};
  CHECK_THAT(message_of([&] { rig.device->bind(call); }),
             mentions("at most 8192 experts on each rank"));
}

TEST_CASE("kernels and host code are timed one by one") {
  Rig rig;
  std::vector<std::unique_ptr<Operation>> operations;
  const Tensor y = rig.zeros({DType::f32, 1, 1});
  operations.push_back(rig.device->bind({"fill", {}, {y}, {{"value", 1}}}));
  operations.push_back(std::make_unique<HostOperation>(
      [] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }));
  const std::vector<double> seconds = rig.device->time(operations, *rig.stream);
  REQUIRE(seconds.size() == 2);
  CHECK(seconds[0] > 0);
  CHECK(seconds[1] >= 0.019);
  CHECK(rig.download(y) == std::vector<double>{1});
}

TEST_CASE("host code that blocks holds up its own stream, and no other") {
  Rig rig;
  const Memory pinned = rig.device->allocate(Tier::host, 8),
               far = rig.device->allocate(Tier::device, 4);
  auto* words = reinterpret_cast<std::int32_t*>(pinned.get());
  std::promise<void> gate;
  const std::function<void()> write = [&] {
    gate.get_future().wait();
    words[0] = 7;
  };
  const auto other = rig.device->make_stream();
  const auto copied = rig.device->make_event();
  std::atomic<bool> ran = false;
  const std::function<void()> note = [&] { ran = true; };
  other->call(note);  // first, since a GPU may run streams in the order of their calls
  rig.stream->call(write);
  rig.stream->copy(far.get(), &words[0], 4);
  rig.stream->copy(&words[1], far.get(), 4);
  rig.stream->record(*copied);
  other->synchronize();
  CHECK(ran);
  CHECK_FALSE(copied->reached());
  gate.set_value();
  copied->synchronize();
  CHECK(words[1] == 7);
}

TEST_CASE("a failure of host code reaches whoever waits, and stops what follows") {
  bool ran = false;
  const std::function<void()> throws = [] { fail("the disk is full"); },
                              later = [&] { ran = true; };
  Rig rig;
  const auto other = rig.device->make_stream();
  rig.stream->call(throws);
  rig.stream->call(later);
  CHECK(message_of<Error>([&] { rig.stream->synchronize(); }) == "the disk is full");
  CHECK(message_of<Error>([&] { other->synchronize(); }) == "the disk is full");
  CHECK_FALSE(ran);
}

}  // namespace
}  // namespace sennit::test

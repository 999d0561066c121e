// What only the CPU back end has, and the CPU devices that the kernel suite runs on.
#include <hwy/targets.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <future>
#include <numeric>
#include <thread>

#include "catch.h"
#include "core/arithmetic.h"
#include "device/cpu/blas/blas.h"
#include "device/cpu/host.h"
#include "device/cpu/kernel.h"
#include "trial.h"

namespace sennit::test {

/// Each SIMD target that this processor has, on three threads, and the best on one thread too.
const std::vector<std::unique_ptr<Device>>& devices() {
  static const auto all = [] {
    std::vector<std::unique_ptr<Device>> list;
    list.push_back(cpu::make_device({.threads = 1}));
    const int64_t supported = hwy::SupportedTargets();
    for (const int64_t disabled : {0LL, HWY_AVX3, HWY_AVX3 | HWY_AVX2 | HWY_NEON}) {
      hwy::SetSupportedTargetsForTest(supported & ~disabled);
      auto device = cpu::make_device({.threads = 3});
      if (device->description() != list.back()->description()) list.push_back(std::move(device));
    }
    hwy::SetSupportedTargetsForTest(0);
    return list;
  }();
  return all;
}

const bool kHasTensorCores = false;
bool multiplies_in_bf16() { return cpu::blas::has_bf16_instructions(); }

namespace {

using Work = std::function<void()>;

/// Holds a stream until it is opened.
class Gate {
 public:
  void open() { opened_.set_value(); }

 private:
  std::promise<void> opened_;

 public:
  const Work pass = [opened = opened_.get_future().share()] { opened.wait(); };
};

TEST_CASE("the kernel suite reaches the baseline target") {
  CHECK_THAT(devices().back()->description(), mentions("baseline"));
}

TEST_CASE("a stream keeps its order, however far ahead the host is") {
  std::vector<int> from(1000), to(1000);
  std::iota(from.begin(), from.end(), 0);
  Gate gate;
  int latest = -1;
  const auto stream = cpu::make_device({})->make_stream();
  for (int i = 0; i < 1000; ++i) {
    if (i == 100) stream->call(gate.pass);
    stream->copy(&latest, &from[i], sizeof latest);
    stream->copy(&to[i], &latest, sizeof latest);
  }
  gate.open();
  stream->synchronize();
  CHECK(to == from);
}

TEST_CASE("an event stands for its latest record") {
  const auto device = cpu::make_device({});
  Gate first, second;
  const auto producer = device->make_stream(), consumer = device->make_stream();
  auto event = device->make_event();
  CHECK(event->reached());
  event->synchronize();
  consumer->wait(*event);
  consumer->synchronize();

  const int sent = 5;
  int passed = 0, received = 0;
  producer->call(first.pass);
  producer->copy(&passed, &sent, sizeof sent);
  producer->record(*event);
  consumer->wait(*event);
  consumer->copy(&received, &passed, sizeof sent);
  producer->call(second.pass);
  producer->record(*event);  // too late for the wait
  CHECK_FALSE(event->reached());

  first.open();
  consumer->synchronize();
  CHECK(received == sent);
  CHECK_FALSE(event->reached());

  consumer->wait(*event);
  SECTION("and may be waited for") {
    second.open();
    event->synchronize();
    CHECK(event->reached());
  }
  SECTION("and may be destroyed while a stream waits") {
    event.reset();
    second.open();
    consumer->synchronize();
  }
}

TEST_CASE("operations are timed one by one") {
  const auto device = cpu::make_device({});
  std::vector<std::unique_ptr<Operation>> operations;
  for (const int milliseconds : {0, 20}) {
    operations.push_back(std::make_unique<HostOperation>(
        [=] { std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds)); }));
  }
  const std::vector<double> seconds = device->time(operations, *device->make_stream());
  REQUIRE(seconds.size() == 2);
  CHECK(seconds[0] >= 0);
  CHECK(seconds[1] >= 0.02);
}

TEST_CASE("streams take turns through two events") {
  const auto device = cpu::make_device({});
  std::int64_t count = 0, faults = 0;
  const Work even = [&] { faults += count++ % 2; }, odd = [&] { faults += 1 - count++ % 2; };
  const auto a = device->make_stream(), b = device->make_stream();
  const auto a_done = device->make_event(), b_done = device->make_event();
  for (int i = 0; i < 2000; ++i) {
    a->wait(*b_done);
    a->call(even);
    a->record(*a_done);
    b->wait(*a_done);
    b->call(odd);
    b->record(*b_done);
  }
  b_done->synchronize();
  CHECK(count == 4000);
  CHECK(faults == 0);
}

TEST_CASE("a stream finishes its work before it is destroyed") {
  int runs = 0;
  const Work work = [&] { ++runs; };
  auto stream = cpu::make_device({})->make_stream();
  for (int i = 0; i < 100; ++i) stream->call(work);
  stream.reset();
  CHECK(runs == 100);
}

TEST_CASE("the first failure stops every stream, and stays") {
  const auto device = cpu::make_device({});
  Gate gate;
  std::atomic<int> runs = 0;
  const Work count = [&] { ++runs; }, first = [] { refuse("first"); },
             second = [] { fail("second"); };
  const auto failing = device->make_stream(), waiting = device->make_stream();
  const auto event = device->make_event();
  for (const Work* work : {&gate.pass, &first, &second, &count}) failing->call(*work);
  failing->record(*event);
  waiting->wait(*event);
  waiting->call(count);
  gate.open();

  CHECK(message_of([&] { waiting->synchronize(); }) == "first");
  CHECK(message_of([&] { event->synchronize(); }) == "first");
  CHECK(message_of([&] { device->make_event()->reached(); }) == "first");
  failing->call(count);
  CHECK(message_of([&] { failing->synchronize(); }) == "first");
  CHECK(runs == 0);
  cpu::make_device({})->make_stream()->synchronize();  // other devices are unharmed
}

TEST_CASE("a stream that is blocked in host code hides no failure, and can be destroyed") {
  static Gate entered, never;  // the blocked thread outlives the test
  static const Work block = [] {
    entered.open();
    never.pass();
  };
  const Work failure = [] { fail("lost"); };
  const auto device = cpu::make_device({});
  auto blocked = device->make_stream(), failing = device->make_stream();
  blocked->call(block);
  failing->call(entered.pass);
  failing->call(failure);
  CHECK(message_of<Error>([&] { blocked->synchronize(); }) == "lost");
  blocked.reset();
  never.open();
}

TEST_CASE("a position outside the rotary table fails the stream") {
  const auto device = cpu::make_device({});
  float x[2] = {}, table[2] = {};
  std::int32_t position = 1;
  const Tensor row{{DType::f32, 1, 2}, 2, x};
  const auto rotary = device->bind({"rotary",
                                    {row, {{DType::i32, 1, 1}, 1, &position}, {row, 2, table}},
                                    {row},
                                    {{"inverse", false}}});
  const auto stream = device->make_stream();
  rotary->enqueue(*stream);
  CHECK_THAT(message_of<Error>([&] { stream->synchronize(); }), mentions("position 1"));
}

TEST_CASE("a failure on any thread of a pool reaches the caller") {
  const cpu::ThreadPool pool(3, true);
  const auto last_fails = [](Range range, int /*part*/) {
    if (range.end == 3) fail("third");
  };
  CHECK(message_of<Error>([&] { pool.split(3, 3, last_fails); }) == "third");
}

TEST_CASE("every compute thread flushes denormals") {
  std::vector<float> x(1 << 18, 1e-30F);
  const Tensor row{{DType::f32, 1, std::ssize(x)}, std::ssize(x), x.data()};
  const auto device = cpu::make_device({.threads = 4});
  const auto shrink = device->bind({"affine", {row}, {row}, {{"scale", 1e-10}, {"shift", 0}}});
  const Work start_threads_early = [] {
    std::atomic<int> started = 0;
#pragma omp parallel num_threads(4)
    ++started;
  };
  const auto stream = device->make_stream();
  stream->call(start_threads_early);
  shrink->enqueue(*stream);
  stream->synchronize();
  CHECK(std::count(x.begin(), x.end(), 0.0F) == std::ssize(x));
}

TEST_CASE("memory is page-aligned and zeroed") {
  const auto device = cpu::make_device({});
  for (const int64_t bytes : {int64_t{0}, int64_t{1}, 3 * kMiB + 1}) {
    const Memory memory = device->allocate(Tier::host, bytes);
    REQUIRE(memory != nullptr);
    CHECK(reinterpret_cast<std::uintptr_t>(memory.get()) % sysconf(_SC_PAGESIZE) == 0);
    CHECK(std::count(memory.get(), memory.get() + bytes, std::byte{0}) == bytes);
  }
  CHECK_THAT(message_of<Error>([&] { device->allocate(Tier::device, int64_t{1} << 60); }),
             mentions("cannot allocate"));
  const int64_t share = cpu::make_device({.local_ranks = 1000})->available(Tier::device);
  CHECK(share > 0);
  CHECK(share < device->available(Tier::device) / 100);
}

/// Stands in for /proc and /sys.
struct FakeRoot {
  FakeRoot() { write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 1 kB\nMemAvailable: 8000 kB\n"); }
  ~FakeRoot() { std::filesystem::remove_all(path); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((path / name).parent_path());
    std::ofstream(path / name) << text;
  }

  std::filesystem::path path =
      std::filesystem::temp_directory_path() / fmt::format("sennit-host-{}", getpid());
};

TEST_CASE("control groups limit memory and CPUs") {
  const FakeRoot root;
  CHECK(cpu::available_memory(root.path) == 8000 * kKiB);
  CHECK(cpu::cpus_within_quota(8, root.path) == 8);

  SECTION("version 2, at any level") {
    root.write("proc/self/cgroup", "0::/job/step\n");
    root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
    root.write("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
    root.write("sys/fs/cgroup/job/memory.max", "5000\n");
    root.write("sys/fs/cgroup/job/memory.current", "3000\n");
    root.write("sys/fs/cgroup/job/memory.stat", "anon 1800\ninactive_file 1000\nactive_file 200\n");
    root.write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  }
  SECTION("version 1, in a container that sees its own group as the root") {
    root.write("proc/self/cgroup", "5:cpuset:/a\n4:memory:/box\n2:cpu,cpuacct:/box\n0::/\n");
    root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
    root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
    root.write("sys/fs/cgroup/memory/memory.stat", "inactive_file 7\ntotal_inactive_file 1200\n");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
    root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  }
  CHECK(cpu::available_memory(root.path) == 3200);
  CHECK(cpu::cpus_within_quota(8, root.path) == 3);
  CHECK(cpu::cpus_within_quota(2, root.path) == 2);
}

TEST_CASE("threads are this rank's share of its CPU mask") {
  const cpu::Cpus unbound{{0, 1, 2, 3, 4, 5, 6, 7}, 8}, socket{{4, 5, 6, 7}, 8};
  CHECK(cpu::plan_threads({}, unbound).threads == 8);
  CHECK(cpu::plan_threads({.local_ranks = 3}, unbound).threads == 2);
  CHECK(cpu::plan_threads({.local_ranks = 16}, unbound).threads == 1);
  CHECK(cpu::plan_threads({.local_ranks = 2}, socket).threads == 4);
  CHECK(cpu::plan_threads({.local_ranks = 4}, socket).threads == 2);
  CHECK(cpu::plan_threads({.local_ranks = 2}, {{3}, 8}).threads == 1);

  CHECK(cpu::plan_threads({4, 2}, socket).warning.empty());
  CHECK(cpu::plan_threads({1, 16}, unbound).warning.empty());
  const cpu::ThreadPlan crowded = cpu::plan_threads({6, 2}, {{0, 1, 2, 5, 7}, 16});
  CHECK(crowded.threads == 6);
  CHECK_THAT(crowded.warning, mentions("CPU mask 0-2,5,7"));
  CHECK_THAT(cpu::plan_threads({8, 2}, unbound).warning, mentions("only 4"));
}

TEST_CASE("the description warns of too many threads") {
  const int threads = static_cast<int>(cpu::find_cpus().mask.size()) + 1;
  const std::string description = cpu::make_device({.threads = threads})->description();
  CHECK_THAT(description, mentions(fmt::format("{} threads", threads)) && mentions("CPU mask"));
  CHECK_THAT(cpu::make_device({})->description(), !mentions("warning"));
}

}  // namespace
}  // namespace sennit::test

TEST_CASE("each stream has a workspace of its own") {
  using namespace sennit;
  static std::vector<const float*> seen;
  const auto note_workspace = [](cpu::Binding& call) -> cpu::Work {
    call.reserve(1);
    return [](const cpu::Context& context) { seen.push_back(context.workspace()); };
  };
  cpu::register_kernel({"note_workspace", note_workspace, note_workspace});
  const std::unique_ptr<Device> device = cpu::make_device({.threads = 1});
  const std::unique_ptr<Stream> stream = device->make_stream();
  for (const char* name : {"compute", "side", "compute"}) {
    const auto kernel = device->bind({.name = "note_workspace", .stream = name});
    kernel->enqueue(*stream);
    stream->synchronize();
  }
  CHECK(seen[0] != seen[1]);
  CHECK(seen[0] == seen[2]);
}

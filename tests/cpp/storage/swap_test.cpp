#include "storage/swap.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <future>

#include "catch.h"
#include "storage/mutation.h"
#include "storage/scratch.h"

namespace sennit {
namespace {

constexpr std::int64_t kBytes = 20 * kMiB + 100;  // more than one queue of stripes

/// Opens a swap on a thread to which the kernel refuses one system call, as a container's may.
Swap open_swap(const std::vector<std::string>& directories, long refused = -1) {
  const auto open = [&] {
    std::array<sock_filter, 4> steps = {{
        {BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
        {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, static_cast<std::uint32_t>(refused)},
        {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ERRNO | EPERM},
        {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW},
    }};
    const sock_fprog filter{steps.size(), steps.data()};
    if (refused >= 0 && (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
                         ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) != 0)) {
      cannot("filter", "system calls");
    }
    return Swap(directories, kBytes);
  };
  return std::async(std::launch::async, open).get();
}

void fill(std::span<std::byte> bytes, std::uint64_t seed) {
  const random::Key key = random::fold(0, seed);
  for (std::size_t at = 0; at < bytes.size(); at += sizeof key) {
    const std::uint64_t word = key * (at + 1);
    std::memcpy(&bytes[at], &word, std::min(sizeof word, bytes.size() - at));
  }
}

bool equal(Bytes a, Bytes b) { return std::memcmp(a.data(), b.data(), a.size()) == 0; }

TEST_CASE("a swap keeps any bytes at any offset, by each method and over any drives") {
  const long refused = GENERATE(-1, SYS_io_uring_setup, SYS_fcntl);
  const testing::Scratch scratch;
  std::vector directories{scratch / "a/b", scratch / "c", scratch / "c"};
  directories.resize(GENERATE(1, 3));
  Swap swap = open_swap(directories, refused);
  if (refused == SYS_io_uring_setup) CHECK_THAT(swap.method(), mentions("threads with"));
  if (refused == SYS_fcntl) CHECK_THAT(swap.method(), mentions("threads with ordinary I/O"));
  CHECK(list_directory(scratch / "a/b").empty());

  Swap::Port port(swap);
  PageBuffer memory;
  const std::span<std::byte> buffer = memory.take(kBytes + kDirectAlignment);
  std::vector<std::byte> expected(kBytes);
  std::uint64_t draws = 0;
  const auto among = [&](std::initializer_list<std::int64_t> choices) {
    return choices.begin()[random::fold(1, draws++) % choices.size()];
  };
  for (int round = 0; round < 200; ++round) {
    const std::int64_t offset =
        among({0, 4096, 3 * kMiB, Swap::kStripeBytes - 4096}) + among({0, 0, 1, 4092});
    const std::int64_t size =
        round == 100 ? kBytes - offset : among({0, 4, 4092, 4096, 4100, kMiB, kMiB + 4});
    const std::span<std::byte> bytes = buffer.subspan(among({0, 0, 4}), size);
    CAPTURE(round, offset, size);
    if (round % 2 == 0) {
      fill(bytes, round);
      port.write(offset, bytes);
      std::ranges::copy(bytes, expected.begin() + offset);
    } else {
      port.read(offset, bytes);
      REQUIRE(equal(bytes, std::span(expected).subspan(offset)));
    }
  }
  port.read(0, buffer.first(kBytes));
  CHECK(equal(expected, buffer));
}

TEST_CASE("a swap finishes short writes, and names its directory when it cannot") {
  const testing::Scratch scratch;
  Swap swap = open_swap({scratch.path()}, GENERATE(-1, SYS_fcntl));
  Swap::Port port(swap);
  PageBuffer written, read;
  const std::span<std::byte> bytes = written.take(2 * kMiB), back = read.take(2 * kMiB);
  fill(bytes, 1);
  const auto write_with = [&](const InterceptMutations::Hook& hook) {
    const InterceptMutations intercept(hook);
    port.write(0, bytes);
  };
  write_with([](Mutation& write) {
    write.bytes = std::min<std::size_t>(write.bytes, 25 * kDirectAlignment);
    return 0;
  });
  port.read(0, back);
  CHECK(equal(bytes, back));

  const std::string file = "the swap file in " + scratch.path();
  CHECK_THAT(message_of<FileError>([&] { write_with([](Mutation&) { return EIO; }); }),
             mentions("cannot write " + file) && mentions("Input/output error"));
  const auto stuck = [](Mutation& write) { return static_cast<int>(write.bytes = 0); };
  CHECK_THAT(message_of<FileError>([&] { write_with(stuck); }), mentions("cannot write " + file));
  CHECK_THAT(message_of<FileError>([&] { port.read(2 * kBytes, back); }),
             mentions("cannot read " + file));
}

}  // namespace
}  // namespace sennit

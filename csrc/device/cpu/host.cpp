#include "device/cpu/host.h"

#include <malloc.h>
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <optional>
#include <system_error>
#include <thread>

#include "core/arithmetic.h"
#include "core/text.h"

namespace sennit::cpu {
namespace {

constexpr std::int64_t kHugePage = 2 * kMiB;

/// The number that follows the word `key` in a file, or that starts it.
std::optional<std::int64_t> read_number(const std::string& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// The folders of this process's control group and of those above it, in cgroup v1 and v2.
std::vector<std::string> control_groups(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);) {
    const bool unified = controllers.empty();
    if (!unified && !matches(fmt::format("*,{},*", controller), fmt::format(",{},", controllers))) {
      continue;
    }
    path += '/';
    for (auto end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
      folders.push_back(fmt::format("{}/sys/fs/cgroup/{}{}", root, unified ? "" : controller,
                                    path.substr(0, end + 1)));
    }
  }
  return folders;
}

/// Space for 16,384 CPUs, where one `cpu_set_t` has 1,024.
using CpuSet = std::array<cpu_set_t, 16>;

std::vector<int> affinity() {
  CpuSet set{};
  if (sched_getaffinity(0, sizeof set, set.data()) != 0) {
    fail("cannot read the CPU mask: {}", std::generic_category().message(errno));
  }
  std::vector<int> cpus;
  for (int cpu = 0; cpu < 8 * sizeof set; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof set, set.data())) cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace

Memory map_pages(std::int64_t bytes) {
  expect(bytes >= 0, "a size is not negative");
  // Only aligned spans get huge pages, so map one more than is needed and start at its boundary.
  const bool huge = bytes >= kHugePage;
  const std::int64_t mapped = checked_add(bytes, huge ? kHugePage : 1);
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) {
    fail("cannot allocate {} of memory: {}", format_bytes(bytes),
         std::generic_category().message(errno));
  }
  auto* start = static_cast<std::byte*>(base);
  if (huge) {
    start += -reinterpret_cast<std::uintptr_t>(base) % kHugePage;
    madvise(start, bytes, MADV_HUGEPAGE);  // advice, which a kernel without huge pages declines
  }
  return {start, [base, mapped](std::byte*) { munmap(base, mapped); }};
}

std::int64_t available_memory(const std::string& root) {
  const auto kib = read_number(root + "/proc/meminfo", "MemAvailable:");
  if (!kib) fail("cannot read MemAvailable from /proc/meminfo");
  std::int64_t bytes = *kib * kKiB;

  struct Files {
    const char *limit, *usage, *active_cache, *inactive_cache;
  };
  constexpr Files kVersions[] = {{"memory.limit_in_bytes", "memory.usage_in_bytes",
                                  "total_active_file", "total_inactive_file"},
                                 {"memory.max", "memory.current", "active_file", "inactive_file"}};
  for (const std::string& group : control_groups(root, "memory")) {
    for (const Files& files : kVersions) {
      const auto limit = read_number(group + files.limit);
      if (!limit) continue;
      // Usage counts the page cache, which gives way on demand.
      const auto held = read_number(group + files.usage).value_or(0) -
                        read_number(group + "memory.stat", files.active_cache).value_or(0) -
                        read_number(group + "memory.stat", files.inactive_cache).value_or(0);
      bytes = std::min(bytes, *limit - std::clamp<std::int64_t>(held, 0, *limit));
    }
  }
  return bytes;
}

std::int64_t resident_memory() {
#ifdef __GLIBC__
  ::malloc_trim(0);  // or what compiling has freed would count too
#endif
  const auto kib = read_number("/proc/self/status", "VmRSS:");
  if (!kib) fail("cannot read VmRSS from /proc/self/status");
  return *kib * kKiB;
}

int cpus_within_quota(int cpus, const std::string& root) {
  for (const std::string& group : control_groups(root, "cpu")) {
    std::int64_t quota = read_number(group + "cpu.cfs_quota_us").value_or(0);
    std::int64_t period = read_number(group + "cpu.cfs_period_us").value_or(0);
    std::ifstream(group + "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) {
      cpus = static_cast<int>(std::min<std::int64_t>(cpus, ceil_div(quota, period)));
    }
  }
  return cpus;
}

Cpus find_cpus() {
  Cpus cpus{.mask = affinity()};
  // A thread that asks for every CPU gets those of the job, however its own rank is bound.
  int job = static_cast<int>(cpus.mask.size());
  std::thread([&job] {
    CpuSet set;
    std::memset(set.data(), 0xff, sizeof set);
    if (sched_setaffinity(0, sizeof set, set.data()) == 0 &&
        sched_getaffinity(0, sizeof set, set.data()) == 0) {
      job = CPU_COUNT_S(sizeof set, set.data());
    }
  }).join();
  cpus.host = cpus_within_quota(job);
  return cpus;
}

ThreadPlan plan_threads(const Options& options, const Cpus& cpus) {
  expect(options.threads >= 0 && options.local_ranks > 0, "thread and rank counts are positive");
  // Bound ranks are limited by their masks, and unbound ranks by each other.
  const int share =
      std::max(1, std::min(static_cast<int>(cpus.mask.size()), cpus.host / options.local_ranks));
  if (options.threads == 0) return {.threads = share};
  if (options.threads <= share) return {.threads = options.threads};
  return {.threads = options.threads,
          .warning = fmt::format("this rank has CPUs for only {} (CPU mask {}, {} on this host); "
                                 "ask for fewer threads, or give each rank more cores",
                                 share, format_runs(cpus.mask),
                                 options.local_ranks == 1
                                     ? "the only rank"
                                     : fmt::format("one of {} ranks", options.local_ranks))};
}

}  // namespace sennit::cpu

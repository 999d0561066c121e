#include "runtime/reporting/tracing.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <limits>
#include <map>
#include <utility>

#include "comm/alone.h"
#include "comm/exchange.h"
#include "core/notice.h"
#include "planner/trace.h"
#include "storage/file.h"
#include "storage/mutation.h"

namespace sennit {
namespace {

/// About 150 MB of JSON, which a browser can still open.
constexpr std::int64_t kMostSpans = 1'000'000;

std::int64_t nanoseconds_now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// What to add to this rank's clock to get rank 0's. Rank 0 reads its own between a question and
/// the answer, which bounds the difference from both sides.
std::int64_t clock_offset(World& world, const std::vector<int>& ranks) {
  constexpr int kRoundTrips = 8;
  std::int64_t least = std::numeric_limits<std::int64_t>::min();
  std::int64_t most = std::numeric_limits<std::int64_t>::max();
  for (const int rank : ranks) {
    for (int trip = 0; trip < kRoundTrips && rank != 0; ++trip) {
      if (world.rank() == 0) {
        world.receive(rank);
        world.send(pack_value(nanoseconds_now()), rank);
      } else if (world.rank() == rank) {
        const std::int64_t asked = nanoseconds_now();
        world.send("?", 0);
        const auto theirs = unpack_value<std::int64_t>(world.receive(0));
        least = std::max(least, theirs - nanoseconds_now());
        most = std::min(most, theirs - asked);
      }
    }
  }
  const bool same_clock = least <= 0 && 0 <= most;
  return same_clock ? 0 : least + (most - least) / 2;
}

/// All ranks, or as many whole pipelines as fit in a file.
std::vector<int> ranks_to_keep(const Engine& engine) {
  std::array<std::int64_t, 1> spans = {std::ssize(engine.program().instructions)};
  engine.world.sum(spans);
  const Mesh& mesh = engine.layout().mesh;
  const int pipelines = mesh.size(kStageAxes);
  const std::int64_t kept = std::max<std::int64_t>(kMostSpans * pipelines / spans[0], 1);
  std::vector<int> ranks;
  for (int rank = 0; rank < mesh.size(); ++rank) {
    if (rank % pipelines < kept) ranks.push_back(rank);
  }
  return ranks;
}

/// An instruction's stream, its time in nanoseconds, what it is part of, and its name. The origin
/// has no line, which would point into its own rank's memory.
using RankSpan = std::tuple<int, Range, Origin, std::string>;
/// The streams' names, and the spans.
using RankTrace = std::pair<std::vector<std::string>, std::vector<RankSpan>>;

/// Counts time from the first span of all. A rank that is left out has no streams.
std::string merge(const std::vector<std::string>& packed) {
  std::vector<TraceSpan> spans;
  std::map<int, std::vector<std::string>> streams;
  for (int rank = 0; rank < std::ssize(packed); ++rank) {
    const auto [names, own] = unpack_value<RankTrace>(packed[rank]);
    if (!names.empty()) streams[rank] = names;
    for (const auto& [stream, time, origin, name] : own) {
      spans.push_back({rank, stream, static_cast<double>(time.begin), static_cast<double>(time.end),
                       name, origin});
    }
  }
  const double start = std::ranges::min(spans, {}, &TraceSpan::begin).begin;
  for (TraceSpan& span : spans) {
    span.begin = (span.begin - start) / 1e9;
    span.end = (span.end - start) / 1e9;
  }
  return trace_json(spans, streams);
}

}  // namespace

class Tracer::TimedOperation final : public Operation {
 public:
  explicit TimedOperation(std::unique_ptr<Operation> operation) : timed(std::move(operation)) {}

  void enqueue(Stream& stream) override {
    stream.call(note_begin_);
    timed->enqueue(stream);
    stream.call(note_end_);
  }

  std::unique_ptr<Operation> timed;
  Range time;  ///< all zero unless it has run

 private:
  const std::function<void()> note_begin_ = [this] { time.begin = nanoseconds_now(); };
  const std::function<void()> note_end_ = [this] { time.end = nanoseconds_now(); };
};

Tracer::Tracer(Engine& engine, const Config& config, const std::string& run_dir)
    : engine_(engine), config_(config), folder_(run_dir + "/traces") {}

bool Tracer::traces(std::int64_t step) const {
  return std::ranges::count(config_.debug.trace_steps, step) > 0 && !config_.data.skips(step);
}

void Tracer::begin(std::int64_t step) {
  if (!traces(step) || !wrappers_.empty()) return;
  for (int i = 0; i < std::ssize(engine_.program().instructions); ++i) {
    std::unique_ptr<Operation>& operation = engine_.executor().operation(i);
    auto wrapper = std::make_unique<TimedOperation>(std::move(operation));
    wrappers_.push_back(wrapper.get());
    operation = std::move(wrapper);
  }
}

/// Returns a packed `RankTrace`, and takes the wrappers off.
std::string Tracer::take_spans(std::int64_t clock_offset) {
  const Program& program = engine_.program();
  RankTrace trace;
  auto& [streams, spans] = trace;
  for (const Channel& channel : program.streams) streams.push_back(channel.name);
  for (int i = 0; i < std::ssize(wrappers_); ++i) {
    const Instruction& instruction = program.instructions[i];
    if (const Range time = wrappers_[i]->time; time.end != 0) {
      Origin origin = instruction.origin;
      origin.line = {};
      spans.emplace_back(instruction.stream,
                         Range{time.begin + clock_offset, time.end + clock_offset}, origin,
                         name_of(instruction));
    }
    engine_.executor().operation(i) = std::move(wrappers_[i]->timed);
  }
  wrappers_.clear();
  return pack_value(trace);
}

void Tracer::end(std::int64_t step, const std::string& about) {
  if (!traces(step)) return;
  World& world = engine_.world;
  or_end_job(world, [&] { engine_.executor().drain(); });
  const std::vector<int> kept = ranks_to_keep(engine_);
  const std::string own = take_spans(clock_offset(world, kept));
  const std::vector<std::string> texts =
      world.gather(std::ranges::binary_search(kept, world.rank()) ? own : "");
  together(world, [&] {
    if (world.rank() != 0) return;
    const std::string trace = merge(texts);
    try {
      make_directories(folder_);
      Replacement file(fmt::format("{}/step-{:08}.json", folder_, step));
      file.append(bytes_of(fmt::format("{{\"otherData\": {},\n", about)));
      file.append(bytes_of(trace).subspan(1));  // the rest of its object
      file.commit();
    } catch (const FileError& error) {
      if (!may_pass(error.code())) throw;
      return notify("warning: step {} has no trace: {}", step, error.what());
    }
    if (std::ssize(kept) == world.size()) return;
    notify("for its size, the trace of step {} has {} of the {} ranks", step, kept.size(),
           world.size());
  });
}

}  // namespace sennit

#include "checkpoint/fixture.h"

#include <algorithm>
#include <barrier>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "checkpoint/resume.h"
#include "core/random.h"
#include "storage/boxes.h"

namespace sennit::testing {
namespace {

struct Meeting {
  explicit Meeting(int ranks) : barrier(ranks), texts(ranks) {}

  std::barrier<> barrier;
  Strings texts;

  std::mutex mutex;  ///< guards the rest
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<std::string>> messages;  ///< by sender and receiver
  std::map<int, std::deque<Note>> notes;                            ///< by receiver
  std::deque<std::unique_ptr<Meeting>> channels;
};

class ThreadWorld final : public World {
 public:
  ThreadWorld(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(meeting_.texts.size()); }
  int local_rank() const override { return rank(); }
  int local_size() const override { return size(); }
  std::string host(int) const override { return host_name(); }
  std::unique_ptr<Communicator> connect(std::span<const int>) override { fail("no teams here"); }
  [[noreturn]] void abort(int) override { std::abort(); }

  void sum(std::span<std::int64_t> values) override {
    for (std::int64_t& value : values) {
      const Strings terms = share(std::to_string(value));
      value = 0;
      for (const std::string& term : terms) value += std::stoll(term);
    }
  }
  Strings gather(const std::string& text) override {
    const Strings texts = share(text);
    return rank_ == 0 ? texts : Strings();
  }
  std::string broadcast(const std::string& text, int root) override { return share(text)[root]; }

  std::string exchange(std::string_view bytes, int to, int from) override {
    std::unique_lock lock(meeting_.mutex);
    if (to != kNobody) meeting_.messages[{rank_, to}].emplace_back(bytes);
    meeting_.changed.notify_all();
    if (from == kNobody) return {};
    std::deque<std::string>& queue = meeting_.messages[{from, rank_}];
    meeting_.changed.wait(lock, [&] { return !queue.empty(); });
    return take_first(queue);
  }
  void post(std::string text, int to) override {
    const std::lock_guard lock(meeting_.mutex);
    meeting_.notes[to].push_back({rank_, std::move(text)});
  }
  std::optional<Note> collect() override {
    const std::lock_guard lock(meeting_.mutex);
    if (meeting_.notes[rank_].empty()) return std::nullopt;
    return take_first(meeting_.notes[rank_]);
  }
  std::unique_ptr<World> open_channel() override {
    const std::lock_guard lock(meeting_.mutex);
    auto& channels = meeting_.channels;
    if (channels.size() == opened_) channels.push_back(std::make_unique<Meeting>(size()));
    return std::make_unique<ThreadWorld>(*channels[opened_++], rank_);
  }

 private:
  template <class T>
  static T take_first(std::deque<T>& queue) {
    T first = std::move(queue.front());
    queue.pop_front();
    return first;
  }

  Strings share(const std::string& text) {
    meeting_.texts[rank_] = text;
    meeting_.barrier.arrive_and_wait();
    Strings texts = meeting_.texts;
    meeting_.barrier.arrive_and_wait();
    return texts;
  }

  Meeting& meeting_;
  int rank_;
  std::size_t opened_ = 0;
};

void fill(const RunRecord& record, const Piece& piece, std::int64_t first,
          std::span<float> values) {
  const random::Key key = random::fold(random::fold(record.tokens, piece.parameter), piece.slot);
  const auto& [rows, cols] = piece.box;
  for (std::int64_t i = first; i < first + std::ssize(values); ++i) {
    const random::Key row = random::fold(key, rows.begin + i / cols.size());
    values[i - first] = static_cast<float>(random::fold(row, cols.begin + i % cols.size()) >> 40);
  }
}

}  // namespace

Strings on_ranks(int ranks, const std::function<void(World&)>& work) {
  Meeting meeting(ranks);
  Strings thrown(ranks);
  const auto run = [&](int rank) {
    try {
      ThreadWorld world(meeting, rank);
      work(world);
    } catch (const Refusal& refusal) {
      thrown[rank] = fmt::format("refused: {}", refusal.what());
    } catch (const Error& error) {
      thrown[rank] = fmt::format("failed: {}", error.what());
    }
  };
  std::vector<std::thread> threads;
  for (int rank = 1; rank < ranks; ++rank) threads.emplace_back(run, rank);
  run(0);
  for (std::thread& thread : threads) thread.join();
  return thrown;
}

RunRecord record_at(std::int64_t step) {
  return {.step = step,
          .updates = step / 2,
          .skipped_in_a_row = 1,
          .tokens = 1000 * step,
          .sources = {{"data/caf\xc3\xa9", 0xfedcba9876543210U, 16, 8 * step}},
          .precision = "bf16",
          .config = "run:\n  dir: \"a\\b\"\n",
          .model = R"({"family": "llama"})",
          .tokenizer = "null",
          .attachments = {{"tokenizer.model", std::string("\0\xff{", 3)}},
          .shapes = {{"blocks.0.up", {7, 5}}, {"norm", {5}}, {"frozen", {2, 3}}}};
}

std::vector<Piece> pieces_of(const RunRecord& record, Cut cut, int rank) {
  std::vector<Piece> pieces;
  for (const auto& [name, shape] : record.shapes) {
    const Box whole = whole_box(shape);
    const Box box{part_of(whole.rows.end, cut.rows, rank / cut.cols),
                  part_of(whole.cols.end, cut.cols, rank % cut.cols)};
    pieces.push_back({name, std::string(kWeightSlot), box});
    if (name != "frozen") pieces.push_back({name, "moment", box});
  }
  return pieces;
}

FetchPiece fetch_from(const RunRecord& record, const std::vector<Piece>& pieces) {
  return [&](std::size_t index, std::int64_t first, std::span<float> values) {
    fill(record, pieces.at(index), first, values);
  };
}

void check_values(const Checkpoint& checkpoint, const std::vector<Piece>& pieces) {
  for (const Piece& piece : pieces) {
    std::vector<float> values(piece.box.size(), -1), expected(piece.box.size());
    checkpoint.read(piece, values);
    fill(checkpoint.record(), piece, 0, expected);
    if (values != expected) fail("wrong values in {} {}", piece.parameter, format_box(piece.box));
  }
}

void feed(const Saver::Sink& sink, const std::vector<Piece>& pieces, const FetchPiece& fetch) {
  std::vector<float> values;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    values.resize(values.size() + pieces[i].box.size());
    fetch(i, 0, std::span(values).last(pieces[i].box.size()));
  }
  const Bytes all = std::as_bytes(std::span(values));
  for (int part = 0; part < 2 && !all.empty(); ++part) {
    const Range bytes = part_of(std::ssize(all), 2, part);
    sink(all.subspan(bytes.begin, bytes.size()));
  }
}

void save_checkpoint(World& world, const std::string& run_dir, const RunRecord& record,
                     const std::vector<Piece>& pieces, const FetchPiece& fetch,
                     Retention retention) {
  const SavePolicy policy{.retention = retention};
  const Nodes nodes(world, "node");
  Saver saver(world, {run_dir}, nodes, policy, Catalog(world, record.shapes, pieces), record.step);
  feed(saver.begin(record, policy.levels, [] {}), pieces, fetch);
  saver.wait(Level::shared);
}

Strings try_save(const std::string& run_dir, const RunRecord& record, Cut cut,
                 std::optional<int> keep) {
  return on_ranks(cut.ranks(), [&](World& world) {
    const std::vector<Piece> pieces = pieces_of(record, cut, world.rank());
    save_checkpoint(world, run_dir, record, pieces, fetch_from(record, pieces), {keep});
  });
}

void save(const std::string& run_dir, const RunRecord& record, Cut cut, std::optional<int> keep) {
  for (const std::string& thrown : try_save(run_dir, record, cut, keep)) {
    if (!thrown.empty()) fail("{}", thrown);
  }
}

Resumed resume(const std::string& run_dir, Cut cut) {
  return resume([&](int) { return Places{run_dir}; }, cut);
}

Resumed resume(const std::function<Places(int rank)>& places_of, Cut cut) {
  std::vector<Resumed> ranks(cut.ranks());
  const Strings thrown = on_ranks(cut.ranks(), [&](World& world) {
    Resumed& own = ranks[world.rank()];
    RunRecord loaded;
    const auto load = [&](const Checkpoint& checkpoint) {
      loaded = checkpoint.record();
      check_values(checkpoint, pieces_of(loaded, cut, world.rank()));
    };
    const auto warn = [&](const std::string& warning) { own.warnings.push_back(warning); };
    const Places places = places_of(world.rank());
    const std::vector<Piece> wanted = pieces_of(record_at(0), cut, world.rank());
    const auto found =
        resume_checkpoint(world, places, Nodes(world, places.node), {wanted, load, warn});
    if (!found) return;
    own.record = loaded;
    own.place = found->place;
  });
  const auto step_of = [](const Resumed& rank) { return rank.record ? rank.record->step : -1; };
  for (int rank = 1; rank < cut.ranks(); ++rank) {
    expect(step_of(ranks[rank]) == step_of(ranks[0]) && thrown[rank] == thrown[0] &&
               ranks[rank].warnings == ranks[0].warnings,
           "all ranks end a resume alike");
  }
  ranks[0].thrown = thrown[0];
  return ranks[0];
}

}  // namespace sennit::testing

#include "checkpoint/commit.h"

#include <utility>

#include "checkpoint/file_transfer.h"
#include "checkpoint/manifest.h"
#include "comm/exchange.h"
#include "storage/checksum.h"
#include "storage/file.h"
#include "storage/mutation.h"

namespace sennit {
namespace {

constexpr const char* kIndexName = "index.bin";

std::string shard_name(int rank) { return fmt::format("{}{:05}.safetensors", kShardPrefix, rank); }

bool is_lasting(const std::exception& failure) {
  const auto* error = dynamic_cast<const FileError*>(&failure);
  if (error != nullptr) return !may_pass(error->code());
  return dynamic_cast<const FailedSave*>(&failure) == nullptr;  // of the level that this one copies
}

/// One save of one step to one level.
class Commit {
 public:
  Commit(World& world, const Destination& to, const Catalog& catalog, const RunRecord& record)
      : world_(world),
        to_(to),
        catalog_(catalog),
        record_(record),
        directory_(step_directory(to.run_dir, record.step)) {}

  std::string run(const WriteShard& write_shard, const std::function<void()>& prepare) {
    try {
      commit(write_shard, prepare);
    } catch (const Error& error) {
      world_.sum({&lasting_failures_, 1});
      if (lasting_failures_ == 0) throw FailedSave(error.what());
      throw;
    }
    // Only now that every node has this step may any node give up the one before it.
    return retire();
  }

 private:
  void commit(const WriteShard& write_shard, const std::function<void()>& prepare) {
    on_leaders([&] {
      if (is_on_nodes()) claim_level(to_.places, to_.level);
      BestEffort attempt;
      remove_uncommitted_steps(to_.run_dir, attempt);  // they may hold the space that we need
      prefix_ = begin_step(directory_);
    });
    prefix_ = world_.broadcast(prefix_, 0);

    std::string manifest;
    try {
      std::vector<ShardEntry> shards = write_shards(write_shard);
      replicate();
      on_all([&] {
        prepare();
        if (world_.rank() == 0) manifest = describe(std::move(shards));
        if (to_.leads) write_rest();
      });
    } catch (const Error&) {
      // This gives back the space. The others wait, since the first rank to leave may end the job.
      on_leaders([&] { BestEffort()([&] { remove_save(directory_, prefix_); }); });
      throw;
    }
    if (is_on_nodes()) manifest = world_.broadcast(manifest, 0);

    // Nothing is removed after a failure here: a rename that reports one may have happened.
    on_leaders([&] { replace_file(manifest_path(directory_), bytes_of(manifest)); });
  }

  bool is_on_nodes() const { return to_.level != Level::shared; }
  std::string path(const std::string& name) const { return fmt::format("{}/{}", directory_, name); }
  std::string index_file() const { return prefix_ + kIndexName; }
  std::string shard_file(int rank) const { return prefix_ + shard_name(rank); }
  std::string attachment_file(const std::string& name) const {
    if (!is_plain_name(name)) fail("cannot save an attachment named \"{}\"", name);
    return fmt::format("{}attached-{}", prefix_, name);
  }

  void on_all(const std::function<void()>& work) {
    together(world_, [&] {
      try {
        work();
      } catch (const std::exception& failure) {
        if (is_lasting(failure)) ++lasting_failures_;
        throw;
      }
    });
  }

  void on_leaders(const std::function<void()>& work) {
    on_all([&] {
      if (to_.leads) work();
    });
  }

  /// Returns every shard's entry on the first rank.
  std::vector<ShardEntry> write_shards(const WriteShard& write_shard) {
    FileExtent table;
    on_all([&] {
      if (catalog_.has_shard[world_.rank()]) table = write_shard(path(shard_file(world_.rank())));
    });
    const std::vector<FileExtent> tables = gather_values(world_, table);
    std::vector<ShardEntry> shards;
    for (int rank = 0; rank < std::ssize(tables); ++rank) {
      if (catalog_.has_shard[rank]) shards.push_back({shard_file(rank), tables[rank]});
    }
    return shards;
  }

  void replicate() {
    if (to_.level != Level::local) return;
    std::vector<FileTransfer> transfers;
    for (const auto& [from, to] : to_.replicas) {
      if (catalog_.has_shard[from]) transfers.push_back({from, to, shard_file(from)});
    }
    const std::exception_ptr failure = transfer_files(world_, transfers, directory_, directory_);
    on_all([&] {
      if (failure) std::rethrow_exception(failure);
    });
  }

  std::string describe(std::vector<ShardEntry> shards) const {
    Manifest manifest{record_, {}, std::move(shards), index_file(), catalog_.index.pages};
    manifest.record.shapes = catalog_.shapes;
    for (const auto& [name, contents] : record_.attachments) {
      manifest.attachments[name] = {attachment_file(name),
                                    {0, std::ssize(contents), checksum(bytes_of(contents))}};
    }
    return encode_manifest(manifest);
  }

  /// All that the manifest names beside the shards.
  void write_rest() const {
    if (!link_index()) write_file(path(index_file()), bytes_of(catalog_.index.contents));
    for (const auto& [name, contents] : record_.attachments) {
      write_file(path(attachment_file(name)), bytes_of(contents));
    }
    if (to_.retention.is_milestone(record_.step)) mark_milestone(directory_);
    sync_directory(directory_);
    set_aside_newer_steps(to_.run_dir, record_.step);
  }

  /// The index grows with the job and is the same at each of its steps, so a node writes it once.
  bool link_index() const {
    if (!is_on_nodes()) return false;
    const std::vector<std::int64_t> earlier = committed_steps(to_.run_dir);
    return !earlier.empty() && BestEffort()([&] {
      const std::string from = step_directory(to_.run_dir, earlier.front());
      make_hard_link(fmt::format("{}/{}", from, kIndexName), path(index_file()));
    });
  }

  std::string retire() {
    BestEffort attempt;
    std::vector<std::string> withdrawn;
    on_leaders([&] {
      if (!prefix_.empty()) attempt([&] { remove_other_saves(directory_, prefix_); });
      withdrawn = withdraw_old_steps(to_.run_dir, to_.retention, attempt);
    });
    if (!is_on_nodes()) remove_own_shards(withdrawn);
    on_leaders([&] {
      remove_uncommitted_steps(to_.run_dir, attempt);
      if (is_on_nodes()) attempt([&] { remove_other_jobs(); });
    });
    const std::optional<FileError>& failure = attempt.failure();
    return failure ? failure->what() : "";
  }

  /// So that rank 0 has not a file to remove for every rank. It still takes any that are left.
  void remove_own_shards(const std::vector<std::string>& directories) {
    const std::vector<std::string> withdrawn = broadcast_value(world_, directories);
    if (withdrawn.empty()) return;
    on_all([&] {
      if (world_.rank() == 0) return;
      for (const std::string& directory : withdrawn) {
        BestEffort()([&] { remove_path(directory + '/' + shard_name(world_.rank())); });
      }
    });
  }

  void remove_other_jobs() const {
    for (const std::string& name : to_.places.jobs(to_.level)) {
      const std::string job = fmt::format("{}/{}", to_.places.fenced(to_.level), name);
      if (job != to_.run_dir) remove_job(job);
    }
  }

  World& world_;
  const Destination& to_;
  const Catalog& catalog_;
  const RunRecord& record_;
  std::string directory_, prefix_;
  std::int64_t lasting_failures_ = 0;
};

}  // namespace

Catalog::Catalog(World& world, ParameterShapes shapes_, std::span<const Piece> pieces,
                 const ParameterShapes& left_out)
    : shapes(std::move(shapes_)), has_shard(world.size()) {
  std::string list;
  together(world, [&] {
    layout = lay_out_shard(pieces);
    list = list_pieces(pieces, layout.offsets);
  });
  has_shard[world.rank()] = list.empty() ? 0 : 1;
  world.sum(has_shard);
  together(world, [&, lists = world.gather(list)] {
    if (world.rank() == 0) index = build_index(shapes, lists);
  });
  for (const auto& [name, dims] : left_out) {
    shapes[name] = dims;
    index.pages[name] = {};
  }
}

std::vector<std::pair<int, int>> plan_replicas(const Nodes& nodes, int replicas) {
  std::vector<std::pair<int, int>> pairs;
  for (int distance = 1; distance <= replicas && distance < nodes.count(); ++distance) {
    // Half of the nodes send while the others receive, and then they change places.
    for (const int turn : {0, 1}) {
      for (int node = 0; node < nodes.count(); ++node) {
        if (node / distance % 2 != turn) continue;
        const std::vector<int>& senders = nodes.ranks_of(node);
        const std::vector<int>& partners = nodes.ranks_of((node + distance) % nodes.count());
        for (std::size_t i = 0; i < senders.size(); ++i) {
          pairs.emplace_back(senders[i], partners[i % partners.size()]);
        }
      }
    }
  }
  return pairs;
}

std::string commit_step(World& world, const Destination& to, const Catalog& catalog,
                        const RunRecord& record, const WriteShard& write_shard,
                        const std::function<void()>& prepare) {
  expect(record.step >= 0, "a step is not negative");
  return Commit(world, to, catalog, record).run(write_shard, prepare);
}

}  // namespace sennit

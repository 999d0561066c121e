#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "checkpoint/manifest.h"
#include "checkpoint/piece_index.h"
#include "checkpoint/shard.h"
#include "checkpoint/steps.h"
#include "checkpoint/verified_read.h"
#include "storage/boxes.h"

namespace sennit {
namespace {

constexpr std::int64_t kValueBytes = sizeof(float);
constexpr std::int64_t kCachedPages = 256;

Manifest read_manifest(const std::string& directory, std::int64_t step) {
  const std::string path = manifest_path(directory);
  Manifest manifest = decode_manifest(read_stored(open_stored(path)), path);
  if (manifest.record.step != step) {
    damaged(path, fmt::format("it is the manifest of step {}", manifest.record.step));
  }
  for (const auto& [name, entry] : manifest.attachments) {
    const File file = open_stored(fmt::format("{}/{}", directory, entry.file));
    manifest.record.attachments[name] = read_verified(file, entry.extent);
  }
  return manifest;
}

}  // namespace

struct Checkpoint::Contents {
  Contents(const std::string& directory, std::int64_t step)
      : path(directory),
        manifest(read_manifest(directory, step)),
        index(open_stored(fmt::format("{}/{}", directory, manifest.index_file))),
        shards(directory, manifest.shards) {}

  /// The stored pieces that make up `box`.
  std::vector<IndexEntry> locate(const std::vector<IndexPage>& slot, const Box& box) const {
    std::vector<IndexEntry> found;
    for (const IndexPage& page : slot) {
      if (intersect(page.bounds, box).empty()) continue;
      const std::vector<IndexEntry>& entries = pages.get(&page, 1, [&] {
        return decode_page(read_verified(index, page.extent), page.bounds,
                           std::ssize(manifest.shards), index.path());
      });
      std::copy_if(entries.begin(), entries.end(), std::back_inserter(found),
                   [&](const IndexEntry& entry) { return !intersect(entry.box, box).empty(); });
    }
    if (const auto fault = find_coverage_fault(found, box)) damaged(index.path(), *fault);
    return found;
  }

  std::string path;
  Manifest manifest;
  File index;

  mutable std::mutex mutex;  ///< guards the two caches
  mutable RecentlyUsed<const IndexPage*, std::vector<IndexEntry>> pages{kCachedPages};
  mutable ShardReader shards;
};

RunName parse_run_name(const std::string& run) {
  const std::size_t at = run.rfind('@');
  std::optional<std::int64_t> step;
  // A directory's own name may end like DIR@STEP.
  if (at != std::string::npos && !path_exists(run)) step = parse_step(run.substr(at + 1));
  return {step ? run.substr(0, at) : run, step};
}

Checkpoint Checkpoint::open(const std::string& run) {
  const auto [run_dir, step] = parse_run_name(run);
  const std::vector<std::int64_t> steps = committed_steps(run_dir);
  if (steps.empty()) {
    refuse("{} {}; name the run.dir of a run that has saved, or DIR@STEP", run_dir,
           path_exists(run_dir) ? "holds no checkpoint" : "does not exist");
  }
  if (step && std::find(steps.begin(), steps.end(), *step) == steps.end()) {
    std::string others;
    for (const std::int64_t other : steps) others += fmt::format(", {}", other);
    refuse("{} holds no checkpoint of step {}; choose from {}", run_dir, *step, others.substr(2));
  }
  return open(run_dir, step.value_or(steps.front()));
}

Checkpoint Checkpoint::open(const std::string& run_dir, std::int64_t step) {
  Checkpoint checkpoint;
  checkpoint.contents_ = std::make_shared<Contents>(step_directory(run_dir, step), step);
  return checkpoint;
}

const std::string& Checkpoint::path() const { return contents_->path; }

const RunRecord& Checkpoint::record() const { return contents_->manifest.record; }

bool Checkpoint::has(std::string_view parameter, std::string_view slot) const {
  const ParameterPages& pages = contents_->manifest.pages;
  const auto found = pages.find(parameter);
  return found != pages.end() && found->second.contains(slot);
}

bool Checkpoint::names_base() const {
  return std::ranges::any_of(contents_->manifest.pages,
                             [](const auto& parameter) { return parameter.second.empty(); });
}

void Checkpoint::read(const Piece& piece, std::span<float> values) const {
  if (!has(piece.parameter, piece.slot)) {
    refuse("{} holds no {} of {}; is it a checkpoint of another model?", path(), piece.slot,
           piece.parameter);
  }
  const Box whole = whole_box(record().shapes.at(piece.parameter));
  if (!lies_within(piece.box, whole)) {
    refuse("cannot read {} of {} from {}, where it spans {}", format_box(piece.box),
           piece.parameter, path(), format_box(whole));
  }
  expect(std::ssize(values) == piece.box.size(), "the values fill the box");

  const std::scoped_lock lock(contents_->mutex);
  ShardReader& shards = contents_->shards;
  const auto& slot = contents_->manifest.pages.at(piece.parameter).at(piece.slot);
  for (const IndexEntry& entry : contents_->locate(slot, piece.box)) {
    shards.require(entry.shard, entry.offset, entry.box.size() * kValueBytes);
    for_each_run(entry.box, piece.box, [&](std::int64_t from, std::int64_t to, std::int64_t count) {
      shards.read(entry.shard, entry.offset + from * kValueBytes,
                  std::as_writable_bytes(values.subspan(to, count)));
    });
  }
}

std::vector<std::string> Checkpoint::shards() const {
  std::vector<std::string> names;
  for (const ShardEntry& shard : contents_->manifest.shards) names.push_back(shard.file);
  return names;
}

std::vector<std::string> Checkpoint::shards_of(const Piece& piece) const {
  // `read` refuses a piece that is not of this checkpoint.
  if (!has(piece.parameter, piece.slot) ||
      !lies_within(piece.box, whole_box(record().shapes.at(piece.parameter)))) {
    return {};
  }
  const std::scoped_lock lock(contents_->mutex);
  const Manifest& manifest = contents_->manifest;
  std::vector<std::string> names;
  for (const IndexEntry& entry :
       contents_->locate(manifest.pages.at(piece.parameter).at(piece.slot), piece.box)) {
    names.push_back(manifest.shards[entry.shard].file);
  }
  return names;
}

void Checkpoint::verify_index() const {
  const std::scoped_lock lock(contents_->mutex);
  for (const auto& [parameter, slots] : contents_->manifest.pages) {
    for (const auto& [slot, pages] : slots) {
      contents_->locate(pages, whole_box(record().shapes.at(parameter)));
    }
  }
}

void Checkpoint::verify_shard(const std::string& directory, const std::string& name) const {
  const std::vector<ShardEntry>& all = contents_->manifest.shards;
  const auto shard = std::ranges::find(all, name, &ShardEntry::file);
  expect(shard != all.end(), "the shard is one of the checkpoint's");
  ShardReader(directory, all).verify(shard - all.begin());
}

}  // namespace sennit

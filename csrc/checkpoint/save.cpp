#include <cstring>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "checkpoint/manifest.h"
#include "checkpoint/piece_index.h"
#include "checkpoint/shard.h"
#include "checkpoint/steps.h"
#include "comm/world.h"
#include "storage/checksum.h"
#include "storage/file.h"

namespace sennit {
namespace {

void on_first_rank(World& world, const std::function<void()>& work) {
  together(world, [&] {
    if (world.rank() == 0) work();
  });
}

/// The files of one save of one step.
struct SaveFiles {
  std::string directory, prefix;

  std::string path(const std::string& name) const { return fmt::format("{}/{}", directory, name); }
  std::string index() const { return prefix + "index.bin"; }
  std::string shard(int rank) const {
    return fmt::format("{}rank-{:05}.safetensors", prefix, rank);
  }
  std::string attachment(const std::string& name) const {
    if (!is_plain_name(name)) fail("cannot save an attachment named \"{}\"", name);
    return fmt::format("{}attached-{}", prefix, name);
  }
};

/// Returns every shard's entry on the first rank.
std::vector<ShardEntry> write_shards(World& world, const SaveFiles& files,
                                     const std::function<std::optional<Extent>()>& write_own) {
  std::string message;
  together(world, [&] {
    if (const auto table = write_own()) {
      message.assign(reinterpret_cast<const char*>(&*table), sizeof *table);
    }
  });
  const std::vector<std::string> messages = world.gather(message);
  std::vector<ShardEntry> shards;
  for (int rank = 0; rank < std::ssize(messages); ++rank) {
    if (messages[rank].empty()) continue;
    shards.push_back({files.shard(rank)});
    std::memcpy(&shards.back().table, messages[rank].data(), sizeof(Extent));
  }
  return shards;
}

/// Writes all that the manifest names beside the shards, and returns the manifest's text.
std::string write_rest(const SaveFiles& files, const RunRecord& record, PieceIndex index,
                       std::vector<ShardEntry> shards) {
  Manifest manifest{record, {}, std::move(shards), files.index(), std::move(index.pages)};
  write_file(files.path(manifest.index_file), bytes_of(index.contents));
  for (const auto& [name, contents] : record.attachments) {
    const AttachmentEntry entry{files.attachment(name),
                                {0, std::ssize(contents), checksum(bytes_of(contents))}};
    write_file(files.path(entry.file), bytes_of(contents));
    manifest.attachments[name] = entry;
  }
  sync_directory(files.directory);
  return encode_manifest(manifest);
}

/// Gives back the space of a save that failed.
void abandon(const SaveFiles& files) {
  try {
    remove_save(files.directory, files.prefix);
  } catch (const FileError&) {
    // The first failure is the one to report, and the next save removes what is left.
    return;
  }
}

}  // namespace

void save_checkpoint(World& world, const std::string& run_dir, const RunRecord& record,
                     std::span<const Piece> pieces, const FetchPiece& fetch,
                     std::optional<int> keep) {
  ShardLayout layout;
  std::string list;
  together(world, [&] {
    expect(record.step >= 0, "a step is not negative");
    expect(!keep || *keep > 0, "at least one checkpoint is kept");
    layout = lay_out_shard(pieces);
    list = list_pieces(pieces, layout.offsets);
  });

  SaveFiles files{step_directory(run_dir, record.step)};
  PieceIndex index;
  on_first_rank(world, [&, lists = world.gather(list)] {
    index = build_index(record, lists);
    remove_old_steps(run_dir, std::nullopt);  // a crash's leftovers may hold the space we need
    files.prefix = begin_step(files.directory);
  });
  files.prefix = world.broadcast(files.prefix, 0);

  std::string manifest;
  try {
    std::vector<ShardEntry> shards = write_shards(world, files, [&]() -> std::optional<Extent> {
      if (list.empty()) return std::nullopt;
      return write_shard(files.path(files.shard(world.rank())), pieces, layout, fetch);
    });
    on_first_rank(world, [&] {
      manifest = write_rest(files, record, std::move(index), std::move(shards));
      set_aside_newer_steps(run_dir, record.step);
    });
  } catch (const Error&) {
    // The others wait, since the first rank to leave may end the job.
    on_first_rank(world, [&] { abandon(files); });
    throw;
  }

  // Nothing is abandoned from here on: a rename that reports failure may have happened.
  on_first_rank(world, [&] {
    Replacement file(manifest_path(files.directory));
    file.append(bytes_of(manifest));
    file.commit();
    remove_other_saves(files.directory, files.prefix);
    remove_old_steps(run_dir, keep);
  });
}

}  // namespace sennit

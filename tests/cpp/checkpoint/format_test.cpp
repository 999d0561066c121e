#include <sys/resource.h>

#include <algorithm>
#include <tuple>

#include "catch.h"
#include "checkpoint/fixture.h"
#include "checkpoint/manifest.h"
#include "checkpoint/piece_index.h"
#include "checkpoint/steps.h"
#include "core/arithmetic.h"
#include "storage/checksum.h"
#include "storage/safetensors.h"
#include "storage/scratch.h"

namespace sennit::testing {
namespace {

constexpr std::size_t kSealBytes = 31;

std::string sealed(const std::string& rest) {
  return fmt::format(R"({{"checksum":"{:016x}",{})", checksum(bytes_of(rest)), rest);
}

void check_all(const Checkpoint& checkpoint) {
  check_values(checkpoint, pieces_of(checkpoint.record(), {}, 0));
}

std::int64_t open_descriptors() { return std::ssize(list_directory("/proc/self/fd")); }

void check_record(const RunRecord& got, const RunRecord& saved) {
  const auto fields = [](const RunRecord& r) {
    const SourcePosition& source = r.sources.at(0);
    return std::tie(r.step, r.updates, r.skipped_in_a_row, r.tokens, r.precision, r.config, r.model,
                    r.tokenizer, r.attachments, r.shapes, source.path, source.fingerprint,
                    source.seq_len, source.samples);
  };
  CHECK((fields(got) == fields(saved)));
}

TEST_CASE("any cut loads what any other saved") {
  const auto cuts = {Cut{1, 1}, Cut{3, 1}, Cut{1, 2}, Cut{2, 3}, Cut{9, 1}};
  for (const Cut writers : cuts) {
    const Scratch scratch;
    save(scratch / "new/run", record_at(5), writers);
    for (const Cut readers : cuts) {
      const Resumed resumed = resume(scratch / "new/run", readers);
      REQUIRE(resumed.thrown.empty());
      check_record(resumed.record.value_or(RunRecord()), record_at(5));
    }
  }
}

TEST_CASE("the checkpoint kept from format version 1 loads") {
  const Checkpoint checkpoint = Checkpoint::open(SENNIT_VERSION_1_RUN);
  check_record(checkpoint.record(), record_at(5));
  check_all(checkpoint);
}

TEST_CASE("each rank with pieces writes one plain safetensors file") {
  const Scratch scratch;
  save(scratch.path(), record_at(5), {9, 1});
  const Checkpoint checkpoint = Checkpoint::open(scratch.path());
  CHECK(checkpoint.path() == scratch / "checkpoints/step-00000005");
  CHECK(path_exists(checkpoint.path() + "/rank-00006.safetensors"));
  CHECK(!path_exists(checkpoint.path() + "/rank-00007.safetensors"));

  std::vector<float> direct(5), indexed(5);
  SafetensorsFile(checkpoint.path() + "/rank-00002.safetensors")
      .read("blocks.0.up/moment[2:3, 0:5]", {{0, 1}, {0, 5}}, direct);
  checkpoint.read({"blocks.0.up", "moment", {{2, 3}, {0, 5}}}, indexed);
  CHECK(direct == indexed);
}

TEST_CASE("a long piece lies in its page of the file as in memory") {
  const Scratch scratch;
  RunRecord record = record_at(1);
  record.shapes = {{"a", {3}}, {"b", {401, 999}}, {"c", {7, 5}}, {"d", {200'001}}};
  std::vector<Piece> pieces = pieces_of(record, {}, 0);
  std::int64_t address = 0;
  for (Piece& piece : pieces) piece.address = address += 2500;
  const ShardLayout layout = lay_out_shard(pieces);
  CHECK(layout.gaps.size() == 4);
  for (const int i : {2, 3, 6, 7}) CHECK((layout.offsets[i] - 2500L * (i + 1)) % 4096 == 0);

  // The shared level's file is a copy of the local one's.
  World& world = solitary_world();
  Places places{scratch / "run"};
  places.local_dir = scratch / "local";
  const SavePolicy policy{{Level::local, Level::shared}};
  Saver saver(world, places, Nodes(world, places.node), policy,
              Catalog(world, record.shapes, pieces), 0);
  feed(saver.begin(record, policy.levels, [] {}), pieces, fetch_from(record, pieces));
  for (const Level level : policy.levels) saver.wait(level);
  const Checkpoint checkpoint = Checkpoint::open(scratch / "run");
  check_all(checkpoint);
  CHECK(SafetensorsFile(checkpoint.path() + "/rank-00000.safetensors").tensors().size() == 13);
}

TEST_CASE("a reader of a large piece verifies only what it touches, once") {
  const Scratch scratch;
  RunRecord record = record_at(1);
  record.shapes = {{"frozen", {1500, 1001}}};
  const std::vector<Piece> pieces = pieces_of(record, {}, 0);
  save_checkpoint(solitary_world(), scratch.path(), record, pieces, fetch_from(record, pieces), {});
  check_all(Checkpoint::open(scratch.path()));

  const auto box = [](Range rows, Range cols) {
    return std::vector<Piece>{{"frozen", "weight", {rows, cols}}};
  };
  const Checkpoint warm = Checkpoint::open(scratch.path());
  check_values(warm, box({0, 1500}, {0, 10}));
  flip_bit(warm.path() + "/rank-00000.safetensors", 5 * kMiB);
  // Were a range read again, the damage would show.
  for (std::int64_t col = 10; col < 1001; ++col)
    check_values(warm, box({1300, 1320}, {col, col + 1}));

  const Checkpoint cold = Checkpoint::open(scratch.path());
  check_values(cold, box({3, 1000}, {0, 1001}));
  CHECK_THROWS_AS(check_values(cold, box({1499, 1500}, {0, 1})), Damage);
}

TEST_CASE(
    "a reader of many files and pieces leaves half the descriptors, and reads only its pages") {
  const Scratch scratch;
  constexpr int kRanks = 50;
  RunRecord record = record_at(1);
  record.shapes = {{"frozen", {1000, 2}}};
  const Strings thrown = on_ranks(kRanks, [&](World& world) {
    std::vector<Piece> pieces;
    for (std::int64_t row = world.rank(); row < 1000; row += kRanks) {
      pieces.push_back({"frozen", "weight", {{row, row + 1}, {0, 2}}});
    }
    save_checkpoint(world, scratch.path(), record, pieces, fetch_from(record, pieces), {});
  });
  REQUIRE(thrown == Strings(kRanks));

  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_NOFILE, &usual) == 0);
  const rlimit low{64, usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &low) == 0);
  const std::int64_t before = open_descriptors();
  const Checkpoint checkpoint = Checkpoint::open(scratch.path());
  REQUIRE(::setrlimit(RLIMIT_NOFILE, &usual) == 0);
  check_all(checkpoint);
  CHECK(open_descriptors() - before <= 33);

  flip_bit(checkpoint.path() + "/index.bin", 0);
  remove_path(checkpoint.path() + "/rank-00000.safetensors");
  check_values(Checkpoint::open(scratch.path()), {{"frozen", "weight", {{901, 950}, {0, 2}}}});
}

TEST_CASE("a flipped bit in any byte of any file is found, and the file named") {
  const Scratch scratch;
  save(scratch.path(), record_at(5), {2, 1});
  const std::string directory = step_directory(scratch.path(), 5);
  for (const std::string& name : list_directory(directory)) {
    const std::string path = fmt::format("{}/{}", directory, name);
    const std::int64_t size = File::open(path).size();
    for (std::int64_t byte = 0; byte < size; ++byte) {
      CAPTURE(name, byte);
      flip_bit(path, byte, static_cast<int>(byte % 8));
      REQUIRE_THAT(message_of<Damage>([&] { check_all(Checkpoint::open(scratch.path())); }),
                   mentions(path));
      flip_bit(path, byte, static_cast<int>(byte % 8));
    }
  }
  check_all(Checkpoint::open(scratch.path()));
}

TEST_CASE("a file that is cut short, or is another step's, is damage") {
  const Scratch scratch;
  RunRecord other = record_at(4);
  other.attachments["tokenizer.model"] = "new";
  save(scratch.path(), other, {1, 2});
  save(scratch.path(), record_at(5), {2, 1});
  for (const std::string& name : list_directory(step_directory(scratch.path(), 5))) {
    const auto path = [&](int step) {
      return fmt::format("{}/{}", step_directory(scratch.path(), step), name);
    };
    const std::string whole = contents_of(path(5));
    for (const auto& wrong :
         {std::string(), whole.substr(0, whole.size() - 1), contents_of(path(4))}) {
      put(path(5), wrong);
      CHECK_THAT(message_of<Damage>([&] { check_all(Checkpoint::open(scratch.path())); }),
                 mentions(path(5)));
    }
    put(path(5), whole);
  }
}

TEST_CASE("a newer format is refused as such, and a resume does not pass over it") {
  const Scratch scratch;
  save(scratch.path(), record_at(1));
  save(scratch.path(), record_at(2));
  put(manifest_path(step_directory(scratch.path(), 2)),
      sealed(R"("format":"sennit-checkpoint","version":3})"));
  const Resumed resumed = resume(scratch.path(), {2, 1});
  CHECK_THAT(resumed.thrown, mentions("refused: ") && mentions("version 3") && mentions("upgrade"));
  CHECK(resumed.warnings.empty());
}

TEST_CASE("a manifest cannot name a file outside its directory") {
  Manifest manifest{.record = record_at(1), .index_file = "../index.bin"};
  CHECK_THROWS_AS(decode_manifest(encode_manifest(manifest), "m"), Damage);
  manifest.index_file = "index.bin";
  CHECK_NOTHROW(decode_manifest(encode_manifest(manifest), "m"));
  manifest.attachments["../x"] = {"attached-x", {}};
  CHECK_THROWS_AS(decode_manifest(encode_manifest(manifest), "m"), Damage);
}

TEST_CASE("the coverage check agrees with counting") {
  int exact = 0;
  for (std::uint64_t seed = 0; seed < 20000; ++seed) {
    std::uint64_t draws = 0;
    const auto range = [&] {
      const auto a = static_cast<std::int64_t>(random::fold(seed, draws++) % 3);
      const auto b = static_cast<std::int64_t>(random::fold(seed, draws++) % 3);
      return Range{std::min(a, b), std::max(a, b)};
    };
    std::vector<IndexEntry> entries(seed % 6);
    for (IndexEntry& entry : entries) entry.box = {range(), range()};
    bool once = true;
    for (int cell = 0; cell < 4; ++cell) {
      const Box element{{cell / 2, cell / 2 + 1}, {cell % 2, cell % 2 + 1}};
      const auto holds = [&](const IndexEntry& e) { return !intersect(e.box, element).empty(); };
      once = once && std::count_if(entries.begin(), entries.end(), holds) == 1;
    }
    exact += once ? 1 : 0;
    REQUIRE(find_coverage_fault(entries, {{0, 2}, {0, 2}}).has_value() != once);
  }
  CHECK(exact > 100);
}

// Checksums would stop every mutation at the door, so these are made to match.
TEST_CASE("mutated manifests, index pages and tables are refused or read, and never crash") {
  const Scratch scratch;
  const RunRecord record = record_at(5);
  save(scratch.path(), record, {2, 1});
  const std::string directory = step_directory(scratch.path(), 5), path = manifest_path(directory);
  const std::string text = contents_of(path);

  const auto mutate_extent = [&](const std::string& name, FileExtent& extent, int seed) {
    std::string contents = contents_of(fmt::format("{}/{}", directory, name));
    const std::string part = mutated(contents.substr(extent.offset, extent.bytes), seed);
    put(directory + "/mutant", contents.replace(extent.offset, extent.bytes, part));
    extent = {extent.offset, std::ssize(part), checksum(bytes_of(part))};
    return "mutant";
  };
  int accepted = 0, refused = 0;
  for (int seed = 0; seed < 6000; ++seed) {
    CAPTURE(seed);
    Manifest manifest = decode_manifest(text, path);
    if (seed % 4 == 0) {
      FileExtent& page = manifest.pages["blocks.0.up"]["weight"].at(0).extent;
      manifest.index_file = mutate_extent(manifest.index_file, page, seed);
    } else if (seed % 4 == 1) {
      ShardEntry& shard = manifest.shards.at(1);
      shard.file = mutate_extent(shard.file, shard.table, seed);
    }
    put(path,
        seed % 4 < 2 ? encode_manifest(manifest) : sealed(mutated(text.substr(kSealBytes), seed)));
    try {
      const Checkpoint checkpoint = Checkpoint::open(scratch.path());
      for (const Piece& piece : pieces_of(record, {}, 0)) {
        std::vector<float> values(piece.box.size());
        checkpoint.read(piece, values);
      }
      ++accepted;
    } catch (const Refusal& refusal) {
      REQUIRE_THAT(refusal.what(), mentions(directory));
      ++refused;
    }
  }
  CHECK(accepted > 50);
  CHECK(refused > 3000);
}

}  // namespace
}  // namespace sennit::testing

#include "checkpoint/shard.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/verified_read.h"
#include "core/arithmetic.h"
#include "core/dtype.h"
#include "storage/boxes.h"
#include "storage/checksum.h"
#include "storage/safetensors_header.h"

namespace sennit {
namespace {

constexpr std::int64_t kRangeBytes = 2 * kMiB;
constexpr std::int64_t kOpenFiles = 32, kCacheBytes = 40 * kMiB;
constexpr std::int64_t kCacheOverhead = 256;  // bytes of bookkeeping for each cached range

std::vector<RangeChecksum> read_table(const File& file, const Extent& extent) {
  const std::string bytes = read_verified(file, extent);
  if (file.size() != extent.offset + extent.bytes) damaged(file.path(), "bytes follow its table");
  if (bytes.empty() || bytes.size() % sizeof(RangeChecksum) != 0) {
    damaged(file.path(), "its table does not hold whole rows");
  }
  std::vector<RangeChecksum> table(bytes.size() / sizeof(RangeChecksum));
  std::memcpy(table.data(), bytes.data(), bytes.size());

  std::int64_t end = 0;
  for (const RangeChecksum& range : table) {
    if (range.end <= end) damaged(file.path(), "its ranges are out of order");
    end = range.end;
  }
  if (end != extent.offset) damaged(file.path(), "its ranges do not end at its table");
  // The index makes parsing the header needless, but other tools rely on it.
  read_verified(file, {0, table.front().end, table.front().checksum});
  return table;
}

}  // namespace

ShardLayout lay_out_shard(std::span<const Piece> pieces) {
  std::vector<StoredTensor> tensors;
  std::vector<std::int64_t> ends = {0};  // counted from the first value
  for (const Piece& piece : pieces) {
    if (piece.box.empty()) continue;
    tensors.push_back({fmt::format("{}/{}{}", piece.parameter, piece.slot, format_box(piece.box)),
                       "F32",
                       {piece.box.rows.size(), piece.box.cols.size()}});
    const std::int64_t end = ends.back() + piece.box.size() * size_of(DType::f32);
    while (ends.back() < end) ends.push_back(std::min(end, round_up(ends.back() + 1, kRangeBytes)));
  }
  tensors.push_back({"checksums", "U8", {std::ssize(ends), sizeof(RangeChecksum)}});

  ShardLayout layout{lay_out_safetensors(tensors, {})};
  for (const std::int64_t end : ends) layout.ends.push_back(std::ssize(layout.header) + end);
  auto tensor = tensors.begin();
  for (const Piece& piece : pieces) {
    layout.offsets.push_back(tensor->bytes.begin);
    if (!piece.box.empty()) ++tensor;
  }
  return layout;
}

ShardWriter::ShardWriter(const std::string& path, const ShardLayout& layout)
    : layout_(layout), file_(File::create_direct(path)) {
  table_.reserve(layout.ends.size());
  append(bytes_of(layout.header));
}

void ShardWriter::append(Bytes values) {
  expect(position_ + std::ssize(values) <= layout_.ends.back(), "the values fit their shard");
  // Hashed first, while they are still in the cache.
  std::int64_t at = position_;
  for (Bytes rest = values; !rest.empty();) {
    const std::int64_t end = layout_.ends[table_.size()];
    const Bytes part = rest.first(std::min(std::ssize(rest), end - at));
    range_.add(part);
    at += std::ssize(part);
    rest = rest.subspan(part.size());
    if (at == end) table_.push_back({end, range_.take()});
  }
  file_.write(position_, values);
  position_ = at;
}

Extent ShardWriter::finish() {
  expect(is_full(), "a shard has all its values");
  const Bytes rows = std::as_bytes(std::span(table_));
  file_.write(position_, rows);
  file_.finish();
  return {position_, std::ssize(rows), checksum(rows)};
}

ShardReader::ShardReader(std::string directory, std::span<const ShardEntry> shards)
    : directory_(std::move(directory)), shards_(shards), files_(kOpenFiles), ranges_(kCacheBytes) {}

void ShardReader::require(std::int64_t shard, std::int64_t offset, std::int64_t bytes) {
  const std::vector<RangeChecksum>& ranges = table(shard);
  if (offset < ranges.front().end || bytes > ranges.back().end - offset) {
    damaged(path_of(shard), fmt::format("it has no piece of {} bytes at {}", bytes, offset));
  }
}

void ShardReader::read(std::int64_t shard, std::int64_t offset, std::span<std::byte> bytes) {
  const std::vector<RangeChecksum>& ranges = table(shard);
  auto range = std::partition_point(ranges.begin(), ranges.end(),
                                    [&](const RangeChecksum& row) { return row.end <= offset; });
  for (; !bytes.empty(); ++range) {
    const std::int64_t begin = std::prev(range)->end;
    const Extent extent{begin, range->end - begin, range->checksum};
    const std::int64_t count = std::min(std::ssize(bytes), range->end - offset);
    if (count == extent.bytes) {
      // No neighbouring box will want a range that this one takes whole.
      read_verified(file(shard), extent, bytes.first(count));
    } else {
      const std::string& cached = ranges_.get({shard, begin}, extent.bytes + kCacheOverhead,
                                              [&] { return read_verified(file(shard), extent); });
      std::memcpy(bytes.data(), cached.data() + (offset - begin), count);
    }
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void ShardReader::verify(std::int64_t shard) {
  const std::vector<RangeChecksum>& ranges = table(shard);
  for (std::size_t i = 1; i < ranges.size(); ++i) {
    const std::int64_t begin = ranges[i - 1].end;
    read_verified(file(shard), {begin, ranges[i].end - begin, ranges[i].checksum});
  }
}

std::string ShardReader::path_of(std::int64_t shard) const {
  return fmt::format("{}/{}", directory_, shards_[shard].file);
}

const File& ShardReader::file(std::int64_t shard) {
  return files_.get(shard, 1, [&] { return open_stored(path_of(shard)); });
}

const std::vector<RangeChecksum>& ShardReader::table(std::int64_t shard) {
  std::vector<RangeChecksum>& table = tables_[shard];
  if (table.empty()) table = read_table(file(shard), shards_[shard].table);
  return table;
}

}  // namespace sennit

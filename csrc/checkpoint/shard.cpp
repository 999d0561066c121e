#include "checkpoint/shard.h"

#include <algorithm>
#include <cstring>

#include "checkpoint/verified_read.h"
#include "core/arithmetic.h"
#include "storage/boxes.h"
#include "storage/checksum.h"
#include "storage/safetensors_header.h"

namespace sennit {
namespace {

constexpr std::int64_t kRangeValues = 2 * kMiB / sizeof(float);
constexpr std::int64_t kOpenFiles = 32, kCacheBytes = 64 * kMiB;
constexpr std::int64_t kCacheOverhead = 256;  // bytes of bookkeeping for each cached range

std::int64_t values_in(const Piece& piece) { return piece.box.empty() ? 0 : piece.box.size(); }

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
  std::int64_t ranges = 1;
  for (const Piece& piece : pieces) {
    if (piece.box.empty()) continue;
    tensors.push_back({fmt::format("{}/{}{}", piece.parameter, piece.slot, format_box(piece.box)),
                       "F32",
                       {piece.box.rows.size(), piece.box.cols.size()}});
    ranges += ceil_div(values_in(piece), kRangeValues);
  }
  tensors.push_back({"checksums", "U8", {ranges, sizeof(RangeChecksum)}});

  ShardLayout layout{lay_out_safetensors(tensors, {})};
  auto tensor = tensors.begin();
  for (const Piece& piece : pieces) {
    layout.offsets.push_back(tensor->bytes.begin);
    if (!piece.box.empty()) ++tensor;
  }
  return layout;
}

Extent write_shard(const std::string& path, std::span<const Piece> pieces,
                   const ShardLayout& layout, const FetchPiece& fetch) {
  File file = File::create(path);
  std::vector<RangeChecksum> table;
  std::int64_t end = 0;
  const auto append_range = [&](Bytes bytes) {
    file.write(end, bytes);
    end += std::ssize(bytes);
    table.push_back({end, checksum(bytes)});
  };

  append_range(bytes_of(layout.header));
  std::vector<float> buffer;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const std::int64_t size = values_in(pieces[i]);
    for (std::int64_t first = 0; first < size; first += kRangeValues) {
      buffer.resize(std::min(kRangeValues, size - first));
      fetch(i, first, buffer);
      append_range(std::as_bytes(std::span(buffer)));
    }
  }
  const Bytes rows = std::as_bytes(std::span(table));
  file.write(end, rows);
  file.finish();
  return {end, std::ssize(rows), checksum(rows)};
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

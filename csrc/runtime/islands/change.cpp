#include "runtime/islands/change.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "checkpoint/verified_read.h"
#include "comm/exchange.h"
#include "comm/trees.h"
#include "core/arithmetic.h"
#include "core/dtype.h"
#include "storage/boxes.h"
#include "storage/checksum.h"

namespace sennit {
namespace {

constexpr std::int64_t kBlock = 128;
constexpr float kLargestCode = 127;
constexpr std::int64_t kMostPieceElements = kMiB;

using Listing = std::vector<std::pair<std::string, std::vector<ChangeReader::StoredPiece>>>;
using ChangeIndex =
    std::tuple<Compression, std::vector<std::pair<std::string, std::vector<float>>>, Listing>;
static_assert(sizeof(ChangeReader::StoredPiece) == 64);

std::string file_of(const std::string& change, std::int64_t rank) {
  return fmt::format("{}/rank-{:05}.bin", change, rank);
}

std::string index_of(const std::string& change) { return change + "/index.bin"; }

/// Calls `visit(first value, count)`. Blocks are of the logical rows, so that layouts share them.
template <class Visit>
void for_each_block(const Box& box, const Visit& visit) {
  for (std::int64_t first = 0; first < box.size();) {
    const std::int64_t column = box.cols.begin + first % box.cols.size();
    const std::int64_t count = std::min(round_up(column + 1, kBlock), box.cols.end) - column;
    visit(first, count);
    first += count;
  }
}

std::string with_checksum(const std::string& bytes) {
  return pack_value(checksum(bytes_of(bytes))) + bytes;
}

std::string read_index(const std::string& path) {
  const std::string all = read_stored(open_stored(path));
  std::string contents = all.substr(std::min(all.size(), sizeof(std::uint64_t)));
  if (with_checksum(contents) != all) damaged(path, "it fails its checksum");
  return contents;
}

}  // namespace

std::int64_t encoded_bytes(const Box& box, Compression compression) {
  if (compression == Compression::none) return box.size() * size_of(DType::f32);
  const std::int64_t blocks = ceil_div(box.cols.end, kBlock) - box.cols.begin / kBlock;
  return box.size() + box.rows.size() * blocks * size_of(DType::bf16);
}

std::string encode_values(const Box& box, std::span<const float> values, Compression compression) {
  if (compression == Compression::none) {
    return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
  }
  std::string bytes;
  bytes.reserve(encoded_bytes(box, compression));
  for_each_block(box, [&](std::int64_t first, std::int64_t count) {
    const std::span<const float> block = values.subspan(first, count);
    float largest = 0;
    for (const float value : block) largest = std::max(largest, std::abs(value));
    const BFloat16 stored = narrow(largest / kLargestCode);
    const float scale = widen(stored) > 0 ? widen(stored) : 1;
    wire::append(bytes, stored);
    for (const float value : block) {
      const float code = std::clamp(std::rint(value / scale), -kLargestCode, kLargestCode);
      bytes += static_cast<char>(static_cast<std::int8_t>(code));
    }
  });
  return bytes;
}

std::vector<float> decode_values(const Box& box, std::string_view bytes, Compression compression) {
  expect(std::ssize(bytes) == encoded_bytes(box, compression), "a piece has all its values");
  std::vector<float> values(box.size());
  if (compression == Compression::none) {
    wire::take_bytes(bytes, values.data(), std::span(values).size_bytes());
    return values;
  }
  for_each_block(box, [&](std::int64_t first, std::int64_t count) {
    BFloat16 scale{};
    wire::take(bytes, scale);
    for (std::int64_t i = 0; i < count; ++i) {
      values[first + i] = widen(scale) * static_cast<float>(static_cast<std::int8_t>(bytes[i]));
    }
    bytes.remove_prefix(count);
  });
  return values;
}

void ChangeWriter::add(const std::string& parameter, const Box& box,
                       std::span<const float> values) {
  // A reader takes whole pieces, so they are kept small.
  cut_into_boxes(box, {0, box.size()}, kMostPieceElements, [&](const Box& part, std::int64_t at) {
    pieces_.push_back(
        {parameter, part, encode_values(part, values.subspan(at, part.size()), compression_)});
  });
}

std::int64_t ChangeWriter::write(World& world, const std::string& path, const std::string& header,
                                 const RouterBiases& biases) {
  together(world, [&] {
    if (world.rank() == 0) make_directories(path);
  });
  Listing own;
  std::int64_t size = 0;
  together(world, [&] {
    File file = File::create(file_of(path, world.rank()));
    for (const auto& [parameter, box, bytes] : std::exchange(pieces_, {})) {
      if (own.empty() || own.back().first != parameter) own.push_back({parameter, {}});
      const FileExtent extent{size, std::ssize(bytes), checksum(bytes_of(bytes))};
      own.back().second.push_back({box, world.rank(), extent});
      file.write(size, bytes_of(bytes));
      size += extent.bytes;
    }
    file.finish();
  });
  together(world, [&, listings = gather_values(world, own)] {
    if (world.rank() != 0) return;
    Listing all;
    for (const Listing& each : listings) all.insert(all.end(), each.begin(), each.end());
    const std::string index =
        with_checksum(pack_value(ChangeIndex(compression_, {biases.begin(), biases.end()}, all)));
    write_file(index_of(path), bytes_of(index));
    write_file(header_path(path), bytes_of(header));
    sync_directory(path);
    size += std::ssize(index) + std::ssize(header);
  });
  world.sum({&size, 1});
  return size;
}

std::string header_path(const std::string& change) { return change + "/change.json"; }

ChangeReader::ChangeReader(World& world, std::string path) : path_(std::move(path)) {
  const std::string index = on_first_rank(world, [&] { return read_index(index_of(path_)); });
  if (world.rank() == 0) bytes_read_ = std::ssize(index);
  const auto [compression, biases, listing] = unpack_value<ChangeIndex>(index);
  compression_ = compression;
  biases_.insert(biases.begin(), biases.end());
  for (const auto& [parameter, pieces] : listing) {
    std::vector<StoredPiece>& all = pieces_[parameter];
    all.insert(all.end(), pieces.begin(), pieces.end());
  }
}

void ChangeReader::read(const Piece& piece, std::span<float> values) {
  std::int64_t found = 0;
  for (const StoredPiece& stored : pieces_[piece.parameter]) {
    if (intersect(stored.box, piece.box).empty()) continue;
    if (last_ != &stored) {
      const File file = open_stored(file_of(path_, stored.rank));
      last_values_ = decode_values(stored.box, read_verified(file, stored.extent), compression_);
      last_ = &stored;
      bytes_read_ += stored.extent.bytes;
    }
    for_each_run(stored.box, piece.box,
                 [&](std::int64_t from, std::int64_t to, std::int64_t count) {
                   std::copy_n(&last_values_[from], count, &values[to]);
                   found += count;
                 });
  }
  if (found != piece.box.size()) {
    damaged(index_of(path_),
            fmt::format("it lacks part of {}{}", piece.parameter, format_box(piece.box)));
  }
}

}  // namespace sennit

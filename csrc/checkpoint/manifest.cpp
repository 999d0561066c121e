#include "checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "checkpoint/verified_read.h"
#include "core/arithmetic.h"
#include "storage/boxes.h"
#include "storage/checksum.h"
#include "storage/file.h"
#include "storage/json.h"

namespace sennit {
namespace {

using json::JsonValue;

constexpr std::string_view kFormatName = "sennit-checkpoint";

std::string hex(std::uint64_t value) { return fmt::format("{:016x}", value); }

/// What a manifest of any version starts with, given all that follows.
std::string seal_for(std::string_view rest) {
  return fmt::format(R"({{"checksum":"{}",)", hex(checksum(bytes_of(rest))));
}
constexpr std::size_t kSealBytes = 31;

JsonValue encode(const FileExtent& extent) {
  JsonValue value;
  value["offset"] = extent.offset;
  value["bytes"] = extent.bytes;
  value["checksum"] = hex(extent.checksum);
  return value;
}

JsonValue encode(const IndexPage& page) {
  JsonValue value = encode(page.extent);
  value["rows"] = std::vector{page.bounds.rows.begin, page.bounds.rows.end};
  value["cols"] = std::vector{page.bounds.cols.begin, page.bounds.cols.end};
  return value;
}

JsonValue encode(const std::string& file, const FileExtent& extent) {
  JsonValue value = encode(extent);
  value["file"] = file;
  return value;
}

JsonValue encode(const RunRecord& record) {
  JsonValue root;
  root["step"] = record.step;
  root["updates"] = record.updates;
  root["skipped_in_a_row"] = record.skipped_in_a_row;
  root["tokens"] = record.tokens;
  root["precision"] = record.precision;
  root["config"] = record.config;
  root["model"] = record.model;
  root["tokenizer"] = record.tokenizer;
  JsonValue& sources = root["sources"] = JsonValue::array();
  for (const SourcePosition& source : record.sources) {
    JsonValue& entry = sources.emplace_back();
    entry["path"] = source.path;
    entry["fingerprint"] = hex(source.fingerprint);
    entry["seq_len"] = source.seq_len;
    entry["samples"] = source.samples;
  }
  for (const auto& [name, router] : record.routers) {
    root["routers"][name] = {{"shares", router.shares}, {"bias", router.bias}};
  }
  return root;
}

std::uint64_t decode_hex(const JsonValue& parent, const char* key) {
  const std::string& text = json::text(parent, key);
  std::uint64_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value, 16);
  if (hex(value) != text) refuse("\"{}\" is not 16 hexadecimal digits", key);
  return value;
}

std::string decode_file(const JsonValue& parent, const char* key = "file") {
  const std::string& name = json::text(parent, key);
  if (!is_plain_name(name)) refuse("\"{}\" is not the name of a file beside it", name);
  return name;
}

FileExtent decode_extent(const JsonValue& value) {
  const FileExtent extent{json::count(value, "offset"), json::count(value, "bytes"),
                          decode_hex(value, "checksum")};
  checked_add(extent.offset, extent.bytes);
  return extent;
}

Range decode_range(const JsonValue& parent, const char* key) {
  const std::vector<std::int64_t> ends = json::counts(parent, key);
  if (ends.size() != 2) refuse("\"{}\" is not a range", key);
  return {ends[0], ends[1]};
}

RouterState decode_router(const JsonValue& entry) {
  RouterState router{json::floats(entry, "shares"), json::floats(entry, "bias")};
  if (!router.bias.empty() && router.bias.size() != router.shares.size()) {
    refuse("a router has {} shares, but {} biases", router.shares.size(), router.bias.size());
  }
  return router;
}

RunRecord decode_record(const JsonValue& root) {
  RunRecord record;
  record.step = json::count(root, "step");
  record.updates = json::count(root, "updates");
  record.skipped_in_a_row = json::count(root, "skipped_in_a_row");
  record.tokens = json::count(root, "tokens");
  record.precision = json::text(root, "precision");
  record.config = json::text(root, "config");
  record.model = json::text(root, "model");
  record.tokenizer = json::text(root, "tokenizer");
  for (const JsonValue& entry : json::array(root, "sources")) {
    const std::int64_t seq_len = json::count(entry, "seq_len");
    if (seq_len > std::numeric_limits<int>::max()) refuse("\"seq_len\" is {}", seq_len);
    record.sources.push_back({json::text(entry, "path"), decode_hex(entry, "fingerprint"),
                              static_cast<int>(seq_len), json::count(entry, "samples")});
  }
  if (!root.contains("routers")) return record;
  for (const auto& [name, entry] : json::object(root, "routers")) {
    record.routers[name] = decode_router(entry);
  }
  return record;
}

void decode_parameter(const std::string& name, const JsonValue& entry, std::int64_t version,
                      Manifest& manifest) {
  const auto& shape = manifest.record.shapes[name] = json::counts(entry, "shape");
  if (shape.size() != 1 && shape.size() != 2) refuse("{} has {} dimensions", name, shape.size());
  const Box whole = whole_box(shape);
  checked_multiply(checked_multiply(whole.rows.size(), whole.cols.size()), sizeof(float));

  SlotPages& slots = manifest.pages[name];
  for (const auto& [slot, description] : json::object(entry, "slots")) {
    std::vector<IndexPage>& pages = slots[slot];
    for (const JsonValue& page : json::array(description, "pages")) {
      const Box bounds{decode_range(page, "rows"), decode_range(page, "cols")};
      if (!lies_within(bounds, whole)) refuse("a page of {} lies outside it", name);
      pages.push_back({bounds, decode_extent(page)});
    }
  }
  const bool is_left_out = slots.empty() && version >= 2;
  if (!slots.contains(kWeightSlot) && !is_left_out) refuse("{} has no {} slot", name, kWeightSlot);
}

Manifest decode_contents(const JsonValue& root, std::int64_t version) {
  Manifest manifest{.record = decode_record(root), .index_file = decode_file(root, "index")};
  for (const auto& [name, entry] : json::object(root, "attachments")) {
    // Callers write attachments out under these names.
    if (!is_plain_name(name)) refuse("\"{}\" cannot be the name of an attachment", name);
    manifest.attachments[name] = {decode_file(entry), decode_extent(entry)};
  }
  for (const JsonValue& entry : json::array(root, "shards")) {
    manifest.shards.push_back({decode_file(entry), decode_extent(entry)});
  }
  for (const auto& [name, entry] : json::object(root, "parameters")) {
    decode_parameter(name, entry, version, manifest);
  }
  return manifest;
}

}  // namespace

std::string encode_manifest(const Manifest& manifest) {
  JsonValue root = encode(manifest.record);
  root["format"] = kFormatName;
  const auto has_no_slots = [](const auto& parameter) { return parameter.second.empty(); };
  root["version"] = std::ranges::any_of(manifest.pages, has_no_slots) ? 2 : 1;
  root["index"] = manifest.index_file;
  JsonValue& attachments = root["attachments"] = JsonValue::object();
  for (const auto& [name, entry] : manifest.attachments) {
    attachments[name] = encode(entry.file, entry.extent);
  }
  JsonValue& shards = root["shards"] = JsonValue::array();
  for (const ShardEntry& shard : manifest.shards) shards.push_back(encode(shard.file, shard.table));
  JsonValue& parameters = root["parameters"] = JsonValue::object();
  for (const auto& [name, slots] : manifest.pages) {
    JsonValue& parameter = parameters[name];
    parameter["shape"] = manifest.record.shapes.at(name);
    parameter["slots"] = JsonValue::object();
    for (const auto& [slot, pages] : slots) {
      JsonValue& list = parameter["slots"][slot]["pages"] = JsonValue::array();
      for (const IndexPage& page : pages) list.push_back(encode(page));
    }
  }
  // A path that is not UTF-8 must not cost a run its checkpoint; the fingerprint identifies data.
  const std::string rest =
      root.dump(-1, ' ', false, JsonValue::error_handler_t::replace).substr(1) + '\n';
  return seal_for(rest) + rest;
}

Manifest decode_manifest(std::string_view text, const std::string& path) {
  // The checksum comes first, so that a flipped bit in the version is not taken for a new format.
  if (text.size() < kSealBytes || !text.starts_with(seal_for(text.substr(kSealBytes)))) {
    damaged(path, "it does not match its checksum");
  }
  std::int64_t version = 0;
  try {
    const JsonValue root = json::parse(text);
    if (json::text(root, "format") != kFormatName) refuse("it is not a Sennit manifest");
    version = json::count(root, "version");
    if (version == 0) refuse("there is no format version 0");
    if (version <= kFormatVersion) return decode_contents(root, version);
  } catch (const Refusal& problem) {
    damaged(path, problem.what());
  }
  refuse("{} is of checkpoint format version {}, and this Sennit reads up to {}; upgrade Sennit",
         path, version, kFormatVersion);
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.size() <= 255 &&
         name.find('/') == std::string_view::npos && name.find('\0') == std::string_view::npos;
}

}  // namespace sennit
